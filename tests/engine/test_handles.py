"""A handle opens the session in which it was printed, up to the index where it was printed."""

import re

import pytest

from ctxladder import InputError
from tests.support.conversations import (
    SYSTEM_MESSAGE,
    generate_history,
    generate_prose,
    make_assistant,
    make_tool_step,
    make_user,
    replay_history,
)
from tests.support.provider import assert_valid, count_tokens, extract_text


def find_handles(messages):
    return re.findall(r"handle=(\w+)", extract_text(messages))


def test_checkpoint_handle_survives_restart(ladder):
    sent = replay_history(ladder(handles=True).session("a"), generate_history(20))[-1]
    [handle] = find_handles(sent)
    assert f"handle={handle}</archive-link>" in sent[1]["content"]
    restarted = ladder(handles=True)
    assert restarted.session("a").prepare(generate_history(20)) == sent
    assert restarted.session("a").prepare(sent) == sent
    assert "report_0_0" in ladder().open_handle(f" handle={handle.upper()}.").read("#3")


def test_stub_and_recall_note_have_handle_before_first_checkpoint(ladder):
    instance = ladder(handles=True, window=16_000)
    output = f"{generate_prose(9000)}\nThe zeppelin docks at pier 41.\n{generate_prose(9000, 1)}"
    messages = [SYSTEM_MESSAGE, make_user("Run it."), *make_tool_step(output)]
    session = instance.session("a")
    [handle] = find_handles(session.prepare(messages))
    assert "pier 41" in instance.open_handle(handle).search("zeppelin")

    session = ladder(handles=True, window=16_000, mode="absolute").session("a")
    sent = session.prepare(
        [*messages, make_assistant("Done."), make_user("Where does the zeppelin dock?")]
    )
    assert sent[-1]["content"].startswith("<recalled>")
    [handle] = find_handles(sent[-1])
    assert "pier 41" in instance.open_handle(handle).search("zeppelin")


def test_many_stubs_with_handles_fit_window(ladder):
    steps = [make_tool_step(generate_prose(600, n), call_id=f"c{n}") for n in range(40)]
    calls = make_assistant(None) | {"tool_calls": [call["tool_calls"][0] for call, _ in steps]}
    messages = [SYSTEM_MESSAGE, make_user("Run all."), calls, *(result for _, result in steps)]
    sent = ladder(handles=True).session("a").prepare(messages)
    assert_valid(sent)
    assert len(find_handles(sent)) == 40
    assert count_tokens(sent) < 7000


@pytest.mark.parametrize("is_output_resent", [False, True])
def test_fork_handle_excludes_later_parent_and_sibling_messages(ladder, is_output_resent):
    instance, shared_prefix = ladder(handles=True), generate_history(20)
    sent = replay_history(instance.session("parent"), shared_prefix)[-1]
    handles_by_session = {}
    for seed, name in enumerate(("parent", "left", "right"), 1):
        prefix = sent if is_output_resent else shared_prefix
        messages = [*prefix, make_assistant("Done."), make_user(f"The password is {name}_only_42.")]
        session = instance.session(name, parent=None if name == "parent" else "parent")
        first_request = session.prepare(messages)
        last_request = session.prepare(messages + generate_history(20, seed=seed)[2:])
        handles_by_session[name] = find_handles([sent, first_request, last_request])
    for name, handles in handles_by_session.items():
        archives = [instance.open_handle(handle) for handle in handles]
        search_results = [
            archive.search("_only_42", exact=True) + archive.search("password")
            for archive in archives
        ]
        assert set(re.findall(r"(\w+)_only_42", "".join(search_results))) == {name}
        with pytest.raises(InputError, match="there is no"):
            archives[0].read(f"#{len(shared_prefix) + 1}")


def test_foreign_or_malformed_handle_is_rejected(ladder, tmp_path):
    first_ladder = ladder(handles=True)
    second_ladder = ladder(handles=True, archive_directory=str(tmp_path / "b"))
    first_ladder.session("a").prepare(generate_history(20))
    [handle] = find_handles(second_ladder.session("a").prepare(generate_history(20)))
    for invalid_handle in (handle, "a", "", "0" * 24):
        with pytest.raises(InputError, match="no conversation has this handle"):
            first_ladder.open_handle(invalid_handle)


def test_forgetting_session_invalidates_handle(ladder):
    instance = ladder(handles=True)
    [handle] = find_handles(instance.session("a").prepare(generate_history(20)))
    instance.session("a").forget()
    with pytest.raises(InputError, match="no conversation has this handle"):
        instance.open_handle(handle)


def test_handles_require_option_and_archive_recall(ladder):
    assert find_handles(ladder(handles=True).session("a").prepare(generate_history(20)))
    assert not find_handles(ladder().session("b").prepare(generate_history(20)))
    unarchived = ladder(handles=True, archive_recall=False)
    assert not find_handles(unarchived.session("c").prepare(generate_history(20)))
