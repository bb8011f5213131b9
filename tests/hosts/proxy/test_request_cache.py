"""Incremental parsing and hashing give the same results as processing the whole request."""

import json
from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctxladder.core.errors import InputError
from ctxladder.core.messages import hash_prefix
from ctxladder.formats.api_formats import API_FORMATS_BY_PATH
from ctxladder.formats.chat import read_message
from ctxladder.hosts.proxy import request_cache
from ctxladder.hosts.proxy.request_cache import BodyLayout, build_hash_chain, parse_request
from tests.support.conversations import generate_history, make_assistant, make_user

CHAT, RESPONSES = API_FORMATS_BY_PATH["/chat/completions"], API_FORMATS_BY_PATH["/responses"]
MARKED_BLOCK = {"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}
MESSAGES = [
    make_user("a"),
    make_user('é"],' * 9),
    make_user("\ud83d"),
    make_user("\u083d"),
    make_user([MARKED_BLOCK]),
]
MESSAGES += [make_assistant("b"), make_assistant("c" * 70), {"role": "system", "content": "s"}]
INVALID_ITEMS = [{"input": [1]}, {"messages": []}, None, 1, 12, True, float("nan")]
API_FORMATS = st.sampled_from([CHAT, RESPONSES])


def generate_histories(items):
    lists = st.lists(st.sampled_from(items), min_size=1, max_size=8)
    edits = st.lists(st.tuples(st.integers(0, 7), lists), min_size=1, max_size=6)

    def apply_edit(history, edit):
        return history[: max(0, len(history) - edit[0])] + edit[1]

    return edits.map(lambda drawn: list(accumulate(drawn, apply_edit, initial=[]))[1:])


def parse_and_hash(api_format, body, cache, **dump_options):
    data = json.dumps(body, **dump_options).encode()
    parsed = parse_request(data, api_format, [chain.layout for chain in cache])
    return parsed, build_hash_chain(parsed, b"", cache)


@pytest.fixture(autouse=True, scope="module")
def small_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(request_cache, "BLOCK_BYTES", 16)
        yield


@settings(max_examples=300)
@given(
    generate_histories(MESSAGES + INVALID_ITEMS),
    st.sampled_from([None, 1]),
    st.sampled_from(["", "inner", "twice"]),
)
def test_cached_layouts_do_not_change_the_parsed_body(histories, indent, decoy):
    cache = []
    for history in histories:
        decoy_fields = {
            "inner": {"metadata": {"messages": history}},
            "twice": {"twice": histories[0]},
        }
        body = decoy_fields.get(decoy, {}) | {"messages": history, "seed": len(history)}
        data = json.dumps(body, indent=indent).encode().replace(b'"twice"', b'"messages"')
        parsed = parse_request(data, CHAT, cache)
        cache.append(parsed.layout)
        actual = parsed.fields | {"messages": [*parsed.system_messages, *parsed.iterate_items(0)]}
        assert json.dumps(actual) == json.dumps(json.loads(data))


@settings(max_examples=300)
@given(generate_histories(MESSAGES), st.data())
def test_cached_chains_do_not_change_the_hash_chain(histories, data):
    cache = []
    for history in histories:
        api_format, system_items = (
            data.draw(API_FORMATS),
            data.draw(st.lists(st.just(MESSAGES[-1]), max_size=1)),
        )
        parsed, chain = parse_and_hash(
            api_format, {api_format.history_field: system_items + history}, cache
        )
        expected_messages = [
            message for message, _ in api_format.iter_messages(system_items + history)
        ][len(parsed.system_messages) :]
        chat_messages = [read_message(message, "") for message in expected_messages]
        assert chain.prefix_hashes == list(accumulate(chat_messages, hash_prefix, initial=b""))[1:]
        assert chain.cache_markers == {
            index: m.cache_marker for index, m in enumerate(chat_messages) if m.cache_marker
        }
        assert list(chain.reply_indexes) == [
            index for index, m in enumerate(chat_messages) if m.role == "assistant"
        ]
        start = data.draw(st.integers(0, len(expected_messages)))
        cache.append(chain.resize_tail(start, parsed))
        assert cache[-1].tail_messages == expected_messages[start:]


@pytest.mark.parametrize("varying_fields", [{}, {"system": "It is {} o'clock."}])
@pytest.mark.parametrize("indent", [None, 2])
def test_cached_messages_are_not_decoded_again(varying_fields, indent, monkeypatch):
    conversation, cache, decoded_items = (
        [make_user("unpaired surrogate: \ud83d"), *generate_history(30)],
        [],
        [],
    )
    iterate_item_bytes = BodyLayout.iterate_item_bytes

    def record_items(*arguments):
        for item in iterate_item_bytes(*arguments):
            decoded_items.append(item)
            yield item

    monkeypatch.setattr(BodyLayout, "iterate_item_bytes", record_items)
    for history in (
        conversation[:40],
        conversation[:42],
        [*conversation[:41], make_user("An edit.")],
    ):
        fields = {name: text.format(len(cache)) for name, text in varying_fields.items()}
        decoded_items.clear()
        parsed, chain = parse_and_hash(CHAT, fields | {"messages": history}, cache, indent=indent)
        cache.append(chain.resize_tail(36, parsed))
        assert 0 < len(decoded_items) <= (40 if len(cache) == 1 else 4)


def test_truncated_body_is_rejected_despite_a_cached_prefix():
    data = json.dumps({"messages": generate_history(3)}).encode()
    with pytest.raises(InputError, match="not JSON"):
        parse_request(data[:-1], CHAT, [parse_request(data, CHAT, []).layout])
