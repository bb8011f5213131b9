from datetime import UTC, datetime

import pytest
from genai_prices import Usage, calc_price

from ctxladder import Ladder, SettingsError
from ctxladder.core.prices import Rates
from ctxladder.formats.models import get_list_prices, resolve_prices


@pytest.mark.parametrize("model", ["deepseek-flash", "gpt-6.2-sol", "claude-sonnet-5-5", "gpt-4"])
@pytest.mark.parametrize("prompt_tokens", [5000, 272_000, 272_001, 900_000])
def test_request_cost_matches_genai_prices(model, prompt_tokens):
    cached_tokens = prompt_tokens // 2
    usage = Usage(
        input_tokens=prompt_tokens,
        cache_read_tokens=cached_tokens,
        cache_write_tokens=prompt_tokens - cached_tokens,
        output_tokens=700,
    )
    peak_time = datetime.now(UTC).replace(hour=2)
    expected = calc_price(usage, model, genai_request_timestamp=peak_time).total_price
    assert get_list_prices(model).compute_cost(prompt_tokens, cached_tokens, 700) == pytest.approx(
        float(expected)
    )


def test_price_lookup_strips_provider_and_rejects_unknown_models():
    assert get_list_prices("openai/gpt-4o") == get_list_prices("gpt-4o")
    assert [get_list_prices(name) for name in ("", "my-own-model", "deepseek-r1:8b")] == [None] * 3


def test_cache_lifetime_comes_from_table_or_setting():
    models = "claude-sonnet-5-5", "gpt-6-luna", "deepseek-flash"
    assert [get_list_prices(model).cache_lifetime_seconds for model in models] == [
        300,
        1800,
        86_400,
    ]
    settings = Ladder(cache_lifetime_seconds=3600).settings
    assert resolve_prices(settings, "claude-sonnet-5-5").cache_lifetime_seconds == 3600


@pytest.mark.parametrize(
    "setting_value",
    [
        "input=2 cached=0 output=8",
        " Output: $8, Input: $2.00, cached: 0; ",
        "input＝2，cached＝0，output＝8",
    ],
)
def test_prices_setting_overrides_table(setting_value):
    settings = Ladder(prices=setting_value).settings
    for model in ("gpt-6-luna", "my-own-model"):
        assert resolve_prices(settings, model).steps == (Rates(2, 0, 2, 8),)


def test_prices_setting_accepts_long_context_step():
    settings = Ladder(prices="input=1 output=4; above=200k input=2 output=6").settings
    costs = [
        resolve_prices(settings, "").compute_cost(prompt_tokens)
        for prompt_tokens in (200_000, 500_000)
    ]
    assert costs == [0.2, 1.0]


@pytest.mark.parametrize(
    "setting_value",
    [
        "0.3",
        "input=1",
        "input=-1 output=2",
        "input=0,3 output=1,2",
        "input=1 input=2 output=2",
        "input=1k output=2",
        "input=1 output=2 colour=3",
        "above=1k input=1 output=2",
        "input=1 output=2; input=2 output=3",
    ],
)
def test_invalid_prices_error_includes_example(setting_value):
    with pytest.raises(SettingsError, match=r"^prices must be .* as in 'input=0\.30"):
        Ladder(prices=setting_value)
