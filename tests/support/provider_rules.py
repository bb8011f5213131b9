"""Request rules that only some providers have, independent of the product's code."""

from itertools import pairwise


def find_objects(value, *types):
    """Return every object nested in `value` whose `type` is one of `types`, in order."""
    if isinstance(value, list):
        return [match for item in value for match in find_objects(item, *types)]
    if not isinstance(value, dict):
        return []
    matches = [value] if value.get("type") in types else []
    return matches + find_objects(list(value.values()), *types)


def assert_alternating(messages):
    """Gemma's and Mistral's templates. Tool calls and their results do not count as turns."""
    roles = [message["role"] for message in messages]
    assert ("tool", "user") not in pairwise(roles), "Unexpected role 'user' after role 'tool'"
    turn_roles = [
        message["role"]
        for message in messages
        if message["role"] in ("user", "assistant") and not message.get("tool_calls")
    ]
    assert all(role == ("user", "assistant")[n % 2] for n, role in enumerate(turn_roles)), (
        "Conversation roles must alternate"
    )


def assert_system_placement(messages):
    """Anthropic: a system message with content follows a user message, and precedes none."""
    roles = [m["role"] for m in messages if m["role"] != "system" or m.get("content")]
    assert roles[0] != "system", "a system message cannot be first"
    assert not {("assistant", "system"), ("system", "user")} & set(pairwise(roles)), (
        "misplaced system message"
    )


def assert_turn_starts_with_thinking(messages):
    """Anthropic, with a thinking budget: the first reply of the current turn has thinking."""
    start = max(
        index
        for index, message in enumerate(messages)
        if message["role"] == "user" and not find_objects(message, "tool_result")
    )
    first_replies = messages[start + 1 : start + 2]
    assert all(find_objects(reply, "thinking") for reply in first_replies), "expected thinking"


def assert_citations_resolve(messages):
    titles = [document.get("title") for document in find_objects(messages, "document")]
    for citation in find_objects(messages, "char_location"):
        index = citation["document_index"]
        assert titles[index : index + 1] == [citation["document_title"]], "invalid document index"


def assert_codex_rules(call):
    """The reported rules of the back end that Codex uses with a ChatGPT login."""
    assert call.body.get("parallel_tool_calls") is False, "parallel_tool_calls must be false"
    assert call.body.get("stream") is True, "Stream must be set to true"
    assert "max_output_tokens" not in call.body, "Unsupported parameter: max_output_tokens"
