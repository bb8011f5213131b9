"""Model prices and request costs, and parsing of the prices and counts in settings."""

import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from math import floor, log10


def parse_count(text: str) -> int:
    """Parse an integer written as 32000, 32,000, 32k or 1.5m, or raise ValueError."""
    match = re.fullmatch(r"(\d+|\d{1,3}(?:[,_]\d{3})+)|(\d+(?:\.\d+)?)([km])", text.lower())
    if not match:
        raise ValueError(f"{text!r} is not a count such as 32000, 32k or 1m")
    if match[1]:
        return int(match[1].replace(",", ""))
    return int(Fraction(match[2]) * (1000 if match[3] == "k" else 1_000_000))


TOKENS_PER_RATE_UNIT = 1_000_000
DEFAULT_CACHE_LIFETIME_SECONDS = 86_400  # used if the provider documents none
PRICES_EXAMPLE = "input=0.30 cached=0.006 output=1.20"
_RATE_PAIR = re.compile(
    r"(above|input|cached|write|output)\s*[=:]\s*\$?(\d{1,3}(?:,\d{3})+|\d*\.?\d+[km]?)[\s,]*"
)


@dataclass(frozen=True)
class Rates:
    """Dollars per million tokens, for a request of more than `above_tokens` prompt tokens.

    `cache_write` is the rate for uncached input that is written to the cache. It equals `uncached`
    if the provider has no surcharge for that.
    """

    uncached: float
    cached: float
    cache_write: float
    output: float
    above_tokens: int = 0


@dataclass(frozen=True)
class CacheOptions:
    """The prompt cache that a request selects.

    Attributes:
        ttl_seconds: The longest `ttl` on the request or its blocks, or 0.
        is_in_memory: Whether OpenAI's `prompt_cache_retention` is `in_memory`.
    """

    ttl_seconds: int = 0
    is_in_memory: bool = False


DEFAULT_CACHE_OPTIONS = CacheOptions()


@dataclass(frozen=True)
class Prices:
    """A model's prices.

    Attributes:
        steps: Rates by ascending threshold, from 0. One step's rates apply to the whole request.
        cache_lifetime_seconds: How long an unused prefix stays cached.
    """

    steps: tuple[Rates, ...]
    cache_lifetime_seconds: float = DEFAULT_CACHE_LIFETIME_SECONDS

    def get_rates(self, prompt_tokens: float) -> Rates:
        """Return the rates that apply to a request of `prompt_tokens`."""
        applicable_rates = (
            rates for rates in reversed(self.steps) if prompt_tokens > rates.above_tokens
        )
        return next(applicable_rates, self.steps[0])

    def compute_cost(
        self, prompt_tokens: float, cached_tokens: float = 0, output_tokens: float = 0
    ) -> float:
        """Return one request's cost in dollars. Uncached input is billed as a cache write."""
        rates = self.get_rates(prompt_tokens)
        hit_tokens = min(cached_tokens, prompt_tokens)
        prompt_cost = hit_tokens * rates.cached + (prompt_tokens - hit_tokens) * rates.cache_write
        return (prompt_cost + output_tokens * rates.output) / TOKENS_PER_RATE_UNIT


def format_dollars(amount: float) -> str:
    """Format `amount` with two decimals, or with two significant digits if it is below $0.10."""
    decimal_count = 1 - floor(log10(amount)) if 0 < amount < 0.1 else 2
    return f"${amount:,.{decimal_count}f}"


def format_prices_setting(prices: Prices) -> str:
    """Return `prices` in the syntax of the `prices` setting."""
    return "; ".join(map(_format_price_step, prices.steps))


def _format_price_step(rates: Rates) -> str:
    write = {} if rates.cache_write == rates.uncached else {"write": rates.cache_write}
    above = {"above": rates.above_tokens} if rates.above_tokens else {}
    pairs = {
        **above,
        "input": rates.uncached,
        "cached": rates.cached,
        **write,
        "output": rates.output,
    }
    return " ".join(f"{name}={Decimal(str(rate)).normalize():f}" for name, rate in pairs.items())


def parse_rates(text: str) -> tuple[Rates, ...]:
    """Parse the `prices` setting into price steps, or raise ValueError.

    Semicolons separate steps. Each step after the first states its threshold as `above=N`.
    """
    segments = unicodedata.normalize("NFKC", text).lower().split(";")
    steps = tuple(_parse_price_step(segment.strip()) for segment in segments if segment.strip())
    thresholds = [step.above_tokens for step in steps]
    if thresholds != sorted(set(thresholds)) or any(thresholds[:1]):
        raise ValueError(f"price thresholds must start at 0 and increase, not {thresholds}")
    return steps


def _parse_price_step(text: str) -> Rates:
    pairs = _RATE_PAIR.findall(text)
    values = dict(pairs)
    has_duplicates = len(values) < len(pairs)
    if _RATE_PAIR.sub("", text) or has_duplicates or not {"input", "output"} <= values.keys():
        raise ValueError(f"{text!r} is not a price step such as {PRICES_EXAMPLE!r}")
    default = values["input"]
    rates = default, values.get("cached", default), values.get("write", default), values["output"]
    uncached, cached, cache_write, output = map(float, rates)
    return Rates(uncached, cached, cache_write, output, parse_count(values.get("above", "0")))
