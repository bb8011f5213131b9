"""The loss report."""

import re

from tests.support.conversations import (
    collect_compactions,
    generate_history,
    generate_prose,
    list_requests,
    make_assistant,
    make_tool_step,
    make_user,
    replay_history,
)
from tests.support.provider import extract_text


def test_loss_report_lists_names_that_left_the_view(ladder):
    listing = "\n".join(
        f"pkg/mod_{a}{b}.py defines load_{a}{b}" for a in "abcdefghijkl" for b in "abcdefghijkl"
    )
    notes = "Goal: audit\nProgress: some\n- see ghost_file.py"
    session = ladder(summarizer=lambda _: notes).session("s")
    compactions = collect_compactions(
        session, [make_user("List them."), *make_tool_step(listing), *generate_history(25)[2:]]
    )
    report = ladder().session("s").inspect()
    assert [loss.sleep for loss in report] == compactions
    assert {loss.rejected_lines for loss in report if loss.sleep.author == "model"} == {
        ("see ghost_file.py",)
    }
    lost_names = {
        name: reference for loss in report for name, reference in (loss.files | loss.names).items()
    }
    missing = {
        name
        for name in listing.replace("pkg/", "").split()
        if name not in session.last.checkpoint.text
    }
    assert len(missing) > 100
    assert {lost_names.get(name) for name in missing - {"defines"}} == {"#3"}


def summarize_and_drop(messages):
    """Note the first report after the checkpoint, and drop the note before the previous one."""
    numbers = re.findall(r"\[(\d+)\] open", extract_text(messages))
    report_name = re.search(r"report_\d+_\d+(?=\n)", extract_text(messages[2:]))[0]
    return f"Goal: audit\nProgress: some\ndrop: {''.join(numbers[-2:-1])}\nopen: see {report_name}."


def test_loss_report_lists_dropped_notes(ladder):
    session = ladder(summarizer=summarize_and_drop).session("s")
    replay_history(session, generate_history(40), wait=True)
    first, second, third, *_ = session.inspect()
    assert (first.dropped_lines, second.dropped_lines) == ((), ())
    assert third.dropped_lines == ("[1] open: see report_0_0.",)


def test_report_is_independent_of_batch_size_and_start(ladder, monkeypatch):
    session = ladder(summarizer=summarize_and_drop).session("s")
    replay_history(session, generate_history(60), wait=True)
    replay_history(session, [*generate_history(50), *generate_history(10, seed=1)[1:]], wait=True)
    report, originals = session.inspect(), session.export(all_branches=True)
    assert originals == [*generate_history(60)[1:], *generate_history(10, seed=1)[1:]]
    mentions = [
        (int(reference[1:]), loss.sleep) for loss in report for reference in loss.names.values()
    ]
    assert any(reference < sleep.folded[0] - 7 for reference, sleep in mentions)
    monkeypatch.setattr("ctxladder.archive.branch.READ_BATCH_SIZE", 3)
    monkeypatch.setattr("ctxladder.core.report.MENTION_BATCH_SIZE", 7)
    assert (
        [session.inspect_compaction(loss.sleep.time) for loss in report]
        == session.inspect()
        == report
    )
    assert session.export(all_branches=True) == originals
    assert session.inspect_compaction(0) is None


def test_line_numbers_are_not_lost_names(ladder):
    output = "\n".join(f"{n}-    total_{n} = 0" for n in range(1300, 1900))
    session = ladder().session("s")
    replay_history(
        session, [*generate_history(1), *make_tool_step(output), *generate_history(20)[2:]]
    )
    lost_names = {name for loss in session.inspect() for name in loss.names}
    assert any(name.startswith("total_") for name in lost_names)
    assert not any(name.isdecimal() for name in lost_names)


def test_checkpoint_references_are_not_lost_names(ladder):
    numbers = make_tool_step(" ".join(map(str, [*range(5001, 5020), *range(1001, 1300)])))
    opening = [make_user("Begin."), *numbers, *(make_assistant("Yes."), make_user("Go on.")) * 500]
    session, visible_numbers = ladder().session("s"), set()
    for history in list_requests(opening + generate_history(40)[1:])[501:]:
        session.prepare(history)
        visible_numbers.update(re.findall(r"(?<!#)\b1\d{3}\b", session.last.checkpoint.text))
    _, *later = session.inspect()
    assert len({str(loss.sleep.folded[1]) for loss in later} - visible_numbers) > 3
    assert {
        name for loss in later for name in loss.names if name.startswith("1")
    } <= visible_numbers


def test_file_is_lost_with_its_text_although_its_name_remains(ladder):
    paths = [*(f"src/part_{n}.py" for n in range(10)), "api/index.ts", "web/index.ts"]
    history = [make_user(f"Review {' '.join(paths)}.")]
    for number, path in enumerate(paths):
        history += make_tool_step(generate_prose(500, number), "read", path=path)
    session = ladder().session("s")
    replay_history(session, [*history, *generate_history(15)[2:]])
    assert "part_0.py" in session.last.checkpoint.text
    report = session.inspect()
    files = {name: reference for loss in report for name, reference in loss.files.items()}
    assert [files[f"part_{n}.py"] for n in range(10)] == [f"#{2 * n + 3}" for n in range(10)]
    assert {"#23", "#25"} <= {each for loss in report for each in loss.files.values()}
    assert [session.inspect_compaction(loss.sleep.time) for loss in report] == report
