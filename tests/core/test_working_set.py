"""The working set states only what successful tool calls establish."""

import pytest

from ctxladder.core.extraction.state import ExtractionState
from ctxladder.core.extraction.working_set import MAX_FILE_COUNT
from ctxladder.core.localization import PromptFormatter
from ctxladder.formats.chat import read_message
from tests.support.conversations import make_tool_step

WRITE_STEP = make_tool_step("ok", "write", path="/shop/src/cart.py", content="TIMEOUT = 30")
TODOS = [{"id": str(n), "content": f"Task {n}", "status": "pending"} for n in range(3)]


def render_working_set(*steps):
    log = [read_message(message, "message") for step in steps for message in step]
    state = ExtractionState()
    state.read_up_to(log, len(log))
    return state.working_set.render(100_000, PromptFormatter())


def test_file_text_is_never_shown():
    text = render_working_set(
        make_tool_step("TIMEOUT = 30", "read_file", path="limits.py"),
        make_tool_step("Saved.", "replace_in_file", path="limits.py", diff="TIMEOUT = 60"),
    )
    assert "- edited: limits.py" in text
    assert "TIMEOUT" not in text


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"command": "cd /shop && git rm src/cart.py"}, "deleted: /shop/src/cart.py"),
        ({"command": "rm -rf /shop/src"}, "deleted: /shop/src"),
        ({"command": "mv src/cart.py lib/", "cwd": "/shop"}, "cart.py → /shop/lib/cart.py"),
        ({"input": "*** Begin Patch\n*** Delete File: src/cart.py\n"}, "deleted: /shop/src/cart"),
        ({"command": "git checkout -- src/cart.py"}, "git checkout"),
    ],
)
def test_deleted_moved_or_reverted_file_is_not_listed_as_written(arguments, expected):
    text = render_working_set(WRITE_STEP, make_tool_step("", **arguments))
    assert expected in text
    assert "written" not in text


def test_recreated_file_is_not_listed_as_deleted():
    step = make_tool_step("", command="rm main.py && mv new.py main.py")
    assert "deleted" not in render_working_set(step)


@pytest.mark.parametrize(
    ("result", "tool"),
    [("3 hits", "search_in_file"), ("Permission denied", "write"), ('{"error": "x"}', "write")],
)
def test_search_or_failed_write_changes_no_file(result, tool):
    assert not render_working_set(make_tool_step(result, tool, path="cart.py", text="total"))


@pytest.mark.parametrize(
    "path", ["src/cart.py", "c:/Shop/src/Cart.py", "/c/shop/src/cart.py", r".\src\cart.py"]
)
def test_windows_path_variants_resolve_to_one_file(path):
    paths = r"C:\shop\src\cart.py", path
    text = render_working_set(*(make_tool_step("ok", "edit", path=each) for each in paths))
    assert text.lower().count("cart.py") == 1


def test_file_count_is_bounded():
    steps = (make_tool_step("ok", "edit", path=f"{n}.py") for n in range(MAX_FILE_COUNT + 5))
    assert render_working_set(*steps).count(".py") == MAX_FILE_COUNT


def test_todo_list_reflects_merge_and_clear():
    create = make_tool_step("Saved.", "todo_write", todos=TODOS)
    update = [{"id": "0", "status": "completed"}]
    merge = make_tool_step("Saved.", "todo_write", merge=True, todos=update)
    assert "- [completed] Task 0\n- [pending] Task 1" in render_working_set(create, merge)
    assert not render_working_set(create, make_tool_step("Saved.", "todo_write", todos=[]))


def test_todo_list_reflects_task_tools():
    assert "- [in_progress] Backfill" in render_working_set(
        make_tool_step("Task #4 created", "TaskCreate", subject="Backfill"),
        make_tool_step("Updated", "TaskUpdate", taskId="4", status="in_progress"),
    )


def test_background_command_shows_its_final_outcome():
    text = render_working_set(
        make_tool_step("Process running with session ID 7\nOutput:\nstarting", cmd="make test"),
        make_tool_step("Process exited with code 0\nOutput:\n9 passed", "poll", session_id=7),
    )
    assert "- make test\n  ok (#4): 9 passed" in text


def test_outcome_is_marked_after_a_file_change():
    text = render_working_set(make_tool_step("3 passed", command="pytest"), WRITE_STEP)
    assert "before later file changes: 3 passed" in text


@pytest.mark.parametrize(
    ("command", "result"),
    [
        ("rm /shop/src/cart.py && pytest", "Exit code 1\n1 failed"),
        ("test -f lock && rm /shop/src/cart.py || true", ""),
        ("if [ -f lock ]; then\n  rm /shop/src/cart.py\nfi", ""),
        ("find . -name 'cart.*' -delete", ""),
        ("git stash", "Saved working directory"),
        ("git clean -fd", ""),
    ],
)
def test_file_in_an_unknown_state_is_not_listed(command, result):
    assert "Files" not in render_working_set(WRITE_STEP, make_tool_step(result, command=command))


@pytest.mark.parametrize(
    "commands",
    [
        ["git stash", "pytest", "git stash pop"],
        ["git stash list"],
        ["git commit -m 'Explain why git stash and git reset --hard are unsafe'"],
        ["find . -name '*.pyc' -delete"],
        ["make # rm /shop/src/cart.py"],
        ["python - <<'END'\nrm /shop/src/cart.py\nEND"],
    ],
)
def test_unaffected_file_stays_listed(commands):
    steps = [make_tool_step("", command=command) for command in commands]
    assert "- written: /shop/src/cart.py\n" in render_working_set(WRITE_STEP, *steps)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("rm old.py # no longer needed", ["- deleted: old.py"]),
        ("rm old.py 2> errors.log", ["- deleted: old.py"]),
        ("sed -i 's/a.b/c.d/' app.ini", ["- edited: app.ini"]),
        ("cat >> notes.md <<END\nrm a.py\nEND", ["- edited: notes.md"]),
        (
            f"cat <<'END' > new.py\n{'x = 1 ' * 2000}\nEND\nrm old.py",
            ["- deleted: old.py", "- written: new.py"],
        ),
    ],
    ids=["comment", "redirection", "sed", "append", "here-document"],
)
def test_shell_command_lists_exactly_its_changes(command, expected):
    text = render_working_set(
        make_tool_step("3 passed", command="pytest"), make_tool_step("", command=command)
    )
    assert text.partition("changed:\n")[2].partition("\nLatest")[0].splitlines() == expected
    assert "before later file changes: 3 passed" in text
