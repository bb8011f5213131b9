"""Difficult requests, each based on a bug reported against another compactor."""

import copy

import pytest

from tests.support.conversations import DATA_DIRECTORY, load_data
from tests.support.provider import assert_valid, count_tokens, extract_text

CASE_FILES = sorted(path.name for path in (DATA_DIRECTORY / "cases").iterdir())


def generate_summary(messages, max_tokens):
    return "Goal: keep the warehouse running\nProgress: some\n" + "- it was noted\n" * max_tokens


@pytest.mark.parametrize("summarizer", [None, generate_summary], ids=["extracted", "summarized"])
@pytest.mark.parametrize("mode", ["ladder", "ratio"])
@pytest.mark.parametrize("name", CASE_FILES)
def test_case_fits_window_retains_text_and_survives_restart(ladder, name, mode, summarizer):
    case = load_data(f"cases/{name}")
    request, settings = case["request"], {"window": case["window"], "mode": mode}
    settings |= {"context_ratio_percent": 95}
    original_request = copy.deepcopy(request)
    session = ladder(summarizer=summarizer, **settings).session("case")

    outgoing = session.prepare_request(request, wait=True)

    assert request == original_request
    assert_valid(outgoing)
    assert count_tokens(outgoing) + outgoing["max_tokens"] <= case["window"]
    outgoing_text, archived_text = extract_text(outgoing), extract_text(session.export())
    assert [text for text in case["must_keep"] if text not in outgoing_text] == []
    assert [text for text in case["must_find"] if text not in archived_text] == []
    assert session.export() == [
        message for message in request["messages"] if message["role"] != "system"
    ]
    for resent_body in (outgoing, request):
        restarted = ladder(summarizer=summarizer, **settings).session("case")
        assert restarted.prepare_request(resent_body, wait=True) == outgoing
