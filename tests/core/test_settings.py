import pytest

from ctxladder import Ladder, SettingsError


@pytest.mark.parametrize(
    ("name", "value", "expected_error"),
    [
        ("mode", "fast", "one of ladder, absolute, ratio, economy"),
        ("newest_fraction", 0, "above 0 up to 0.95"),
        ("newest_fraction", float("nan"), "above 0 up to 0.95"),
        ("newest_fraction", "1/0", "above 0 up to 0.95"),
        ("context_ratio_percent", 96, "from 5 up to 95"),
        ("context_limit", -1, "from 0"),
        ("max_rounds", 11, "from 1 up to 10"),
        ("max_rounds", True, "a whole number"),
        ("tier_count", 1.5, "a whole number from 1 up to 12"),
        ("min_tier_tokens", 49, "from 50"),
        ("max_summary_tokens", 255, "from 256"),
        ("recall_max_bytes", 511, "from 512 up to 32768"),
        ("window", "32 thousand", "a whole number"),
        ("auto", "maybe", "true or false"),
        ("retainTokens", 5, "not a setting; try retain_tokens"),
        ("summarizer", "gpt-4o", "callable"),
    ],
)
def test_invalid_value_error_names_setting_and_range(name, value, expected_error):
    with pytest.raises(SettingsError, match=f"^{name} .*{expected_error}"):
        Ladder(**{name: value})


@pytest.mark.parametrize(
    ("setting_value", "expected_tokens"),
    [("32k", 32_000), ("1M", 10**6), ("1.5m", 1_500_000), (" 8,192 ", 8192)],
)
def test_token_count_accepts_suffixes_and_separators(setting_value, expected_tokens):
    assert Ladder(window=setting_value).settings.window == expected_tokens


def test_limit_or_ratio_selects_mode():
    assert Ladder(context_limit=9000).settings.mode == "absolute"
    assert Ladder(context_ratio_percent=50).settings.mode == "ratio"
    assert Ladder(context_limit=9000, mode="ladder").settings.mode == "ladder"
    with pytest.raises(SettingsError, match="mode must be given"):
        Ladder(context_limit=9000, context_ratio_percent=50)


def test_arguments_override_environment_variables(monkeypatch):
    monkeypatch.setenv("CTXLADDER_CONTEXT_RATIO_PERCENT", "50%")
    monkeypatch.setenv("CTXLADDER_AUTO", "off")
    assert (Ladder().settings.mode, Ladder().settings.auto) == ("ratio", False)
    assert Ladder(context_limit=9000).settings.mode == "absolute"


def test_percent_sign_is_rejected_for_a_token_count():
    with pytest.raises(SettingsError, match="must be a whole number"):
        Ladder(context_limit="60%")
