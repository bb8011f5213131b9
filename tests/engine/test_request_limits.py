"""Recovery from limits on the number of images and on the size of the body."""

import base64
import json
import random

import pytest

from tests.support.conversations import generate_history, make_anthropic_step, make_user
from tests.support.provider import assert_valid
from tests.support.provider_rules import find_objects
from tests.support.upstream import SUMMARY, MockResponse

SIZE_ERROR = "<html><h1>413 Request Entity Too Large</h1></html>"


def generate_screenshots(step_count, byte_count=30):
    history = [make_user("Check each page.")]
    for n in range(step_count):
        data = base64.b64encode(random.Random(n).randbytes(byte_count)).decode()
        image = {"type": "image", "source": {"type": "base64", "data": data}}
        history += make_anthropic_step([image], f"c{n}")
    return history


def send_with_recovery(session, history, find_error):
    """Return the accepted messages, and the number of rejected requests."""
    rejection_count = 0
    while error := find_error(sent := session.prepare(history)):
        assert session.recover(error)
        rejection_count += 1
    assert_valid(sent)
    return sent, rejection_count


@pytest.mark.parametrize("error", ["too many images and documents: 21 + 0 > 20", "Too many images"])
def test_image_limit_is_learned_once_and_edits_are_rare(ladder, error):
    def find_error(messages):
        return len(find_objects(messages, "image")) > 20 and error

    history, previous, rejection_count, edit_count = generate_screenshots(45), [], 0, 0
    for stop in range(3, len(history) + 1, 2):
        session = ladder(window=1_000_000).session("a")
        sent, new_count = send_with_recovery(session, history[:stop], find_error)
        assert sent[-1] == history[stop - 1]
        rejection_count += new_count
        edit_count += sent[: len(previous)] != previous
        previous = sent
    assert rejection_count == 1
    assert edit_count <= 5
    assert session.last.budget.limit_tokens == 1_000_000


@pytest.mark.parametrize("window", [0, 1_000_000])
@pytest.mark.parametrize("history", [generate_screenshots(16, 9000), generate_history(70)])
def test_byte_limit_shrinks_the_request_but_not_the_window(ladder, history, window):
    session = ladder(window=window).session("a")
    sent, _ = send_with_recovery(
        session, history, lambda messages: len(json.dumps(messages)) > 60_000 and SIZE_ERROR
    )
    assert sent[-1] == history[-1]
    assert session.last.calculator.window_tokens == window


def test_proxy_recovers_from_status_413_with_any_body(proxy, provider):
    provider.script = lambda call: len(call.data) > 60_000 and MockResponse(413, b"")
    response = proxy(window=1_000_000, model_summaries=False).post_chat(generate_history(50))
    assert response.status_code == 200


def generate_computer_items(step_count):
    items = [make_user("Check each page.")]
    for n in range(step_count):
        action = {"type": "click", "button": "left", "x": n, "y": n}
        screenshot = {"type": "computer_screenshot", "image_url": f"https://shop.example/{n}.png"}
        items += [
            {"type": "computer_call", "call_id": f"c{n}", "action": action},
            {"type": "computer_call_output", "call_id": f"c{n}", "output": screenshot},
        ]
    return items


@pytest.mark.parametrize("first_stop", [3, 61])
@pytest.mark.parametrize("summarizer", [None, lambda messages: SUMMARY])
def test_computer_screenshots_are_compacted_for_image_limit(ladder, summarizer, first_stop):
    session = ladder(window=1_000_000, summarizer=summarizer).session("a")
    items, rejection_count = generate_computer_items(40), 0
    for stop in range(first_stop, len(items) + 1, 2):
        while len(find_objects(sent := session.prepare(items[:stop]), "computer_screenshot")) > 10:
            assert session.recover("Too many images in request. Max is 10.")
            rejection_count += 1
        assert sent[-2:] == items[stop - 2 : stop]
    assert rejection_count == 1
    assert ("the model wrote this tier" in session.last.checkpoint.text) == bool(summarizer)


def test_forgotten_computer_step_stays_valid(ladder):
    session, items = ladder().session("a"), generate_computer_items(1)
    session.prepare(items)
    session.forget("#2-#3")
    _, call, result = session.prepare(items)
    assert call["action"]["button"] == "left"
    assert result["output"]["image_url"].startswith("data:image/png;base64,")
