"""Context windows of prefixed model ids, and prices under a request's cache options."""

import pytest

from ctxladder import Ladder
from ctxladder.formats.models import get_context_window, resolve_prices
from ctxladder.formats.request import read_cache_options

HOUR_MARKER = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}


def resolve_request_prices(model, fields, **settings):
    return resolve_prices(Ladder(**settings).settings, model, read_cache_options(fields, []))


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", 200_000),
        ("bedrock/eu.anthropic.claude-haiku-4-5-20251001-v1:0", 200_000),
        ("us.amazon.nova-pro-v1:0", 300_000),
        ("anthropic:claude-sonnet-4-5", 200_000),
        ("google/gemini-2.5-pro", 1_048_576),
        ("models/gemini-3-pro-preview", 1_048_576),
        ("openrouter/openai/gpt-5:nitro", 272_000),
        ("ollama/qwen3:8b", 0),
        ("ollama_chat/deepseek-r1", 0),
        ("ft:gpt-4o-mini-2024-07-18:acme::a1", 128_000),
        ("team/own-model", 0),
    ],
)
def test_prefixed_model_id_has_a_window(model, expected):
    assert get_context_window(model) == expected


@pytest.mark.parametrize(
    "model", ["claude-sonnet-5-5", "us.anthropic.claude-haiku-4-5-20251001-v1:0"]
)
@pytest.mark.parametrize(("fields", "factor"), [({}, 1.25), (HOUR_MARKER, 2)])
def test_cache_write_rate_depends_on_the_ttl(model, fields, factor):
    rates = resolve_request_prices(model, fields).steps[0]
    assert rates.cache_write == pytest.approx(factor * rates.uncached)


def test_in_memory_cache_lasts_minutes():
    fields = {"prompt_cache_retention": "in_memory"}
    assert resolve_request_prices("gpt-5.1", {}).cache_lifetime_seconds == 86_400
    assert resolve_request_prices("gpt-5.1", fields).cache_lifetime_seconds == 600
    overridden = resolve_request_prices("gpt-5.1", fields, cache_lifetime_seconds=90)
    assert overridden.cache_lifetime_seconds == 90


def test_prices_setting_overrides_the_one_hour_rate():
    prices = resolve_request_prices("claude-sonnet-5-5", HOUR_MARKER, prices="input=1 output=2")
    assert prices.steps[0].cache_write == 1
