"""Archive faults: a kill, a full disk, damage, a read-only directory, and many writers."""

import itertools
import os
import random
import resource
import shutil
import signal
import sqlite3
import tempfile
from collections import Counter
from contextlib import closing
from functools import cache
from pathlib import Path

from ctxladder import ArchiveError, InputError, Ladder
from tests.integration.drills.processes import Child
from tests.support.conversations import generate_history, list_requests, replay_history
from tests.support.provider import assert_valid, count_tokens

WINDOW = 3000
MESSAGES = generate_history(14, word_count=200)
HISTORIES = list_requests(MESSAGES)
NOBODY_USER_ID = 65534


def open_ladder(directory):
    return Ladder(window=WINDOW, archive_directory=directory)


@cache
def run_without_faults():
    """Return the requests, the steps that compact, and the bytes of the archive."""
    with tempfile.TemporaryDirectory() as directory:
        with open_ladder(directory) as ladder:
            session = ladder.session("s")
            steps = [(session.prepare(history), session.last.sleep) for history in HISTORIES]
            session.recall("report_0_3")
        data = Path(directory, "archive.sqlite3").read_bytes()
    return (
        [outgoing for outgoing, _ in steps],
        [index for index, (_, report) in enumerate(steps) if report],
        data,
    )


def assert_intact(directory):
    with closing(sqlite3.connect(Path(directory, "archive.sqlite3"))) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert connection.execute("PRAGMA journal_mode").fetchall() == [("wal",)]


def kill_process(seed, directory):
    """A third of the kills come before any SQL statement, a third before one of a step that
    compacts, and a third from a timer, which can fire inside a write."""
    generator, (expected, compaction_steps, _) = random.Random(seed), run_without_faults()
    step, statement, seconds = generator.choice(compaction_steps), None, None
    if seed % 3 == 0:
        step, statement = 0, int(400 ** generator.random())
    elif seed % 3 == 1:
        statement = generator.randint(1, 25)
    else:
        seconds = generator.uniform(0.0001, 0.008)
    child = Child(_run_until_killed, directory, step, statement, seconds)
    returned_count = len(child.results())
    assert child.process.exitcode in (-signal.SIGKILL, -signal.SIGALRM)
    with open_ladder(directory) as ladder:
        session = ladder.session("s")
        if returned_count:
            archived = HISTORIES[returned_count - 1][1:]
            assert session.export()[: len(archived)] == archived
        for index in range(returned_count, len(HISTORIES)):
            own_output = (
                index and expected[index - 1] + HISTORIES[index][len(HISTORIES[index - 1]) :]
            )
            assert (
                session.prepare(
                    generator.choice([own_output or HISTORIES[index], HISTORIES[index]])
                )
                == expected[index]
            )
        assert session.export() == MESSAGES[1:]
        assert "report_0_3" in session.recall("report_0_3")
    assert_intact(directory)
    return Counter(kills=1, in_a_compaction=returned_count in compaction_steps)


def _run_until_killed(directory, step, statement, seconds):
    connect, statement_counter, is_armed = sqlite3.connect, itertools.count(1), False

    def kill_at_statement(_):
        if is_armed and next(statement_counter) == statement:
            signal.raise_signal(signal.SIGKILL)

    def connect_with_trace(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(kill_at_statement)
        return connection

    sqlite3.connect = connect_with_trace
    session = open_ladder(directory).session("s")
    for index, history in enumerate(HISTORIES):
        if index == step:
            is_armed = True
            signal.setitimer(signal.ITIMER_REAL, seconds or 0)
        session.prepare(history)
        yield index
    signal.raise_signal(signal.SIGKILL)


def fill_disk(seed, directory):
    """No file may grow past a random size, as if the disk ended there. Then space is freed."""
    max_bytes = random.Random(seed).randrange(0, 900_000)
    *steps, last = Child(_run_with_size_limit, directory, max_bytes).results()
    with open_ladder(directory) as ladder:
        assert ladder.session("s").export() == MESSAGES[1:]
    for outgoing in filter(None, [*steps, last]):
        assert_valid(outgoing)
        assert count_tokens(outgoing) <= WINDOW
    assert_intact(directory)
    return Counter(disks=1, refused=steps.count(None))


def _run_with_size_limit(directory, max_bytes):
    session, limits = open_ladder(directory).session("s"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    for history in HISTORIES:
        outgoing, error_text = _try_call(session.prepare, history)
        assert outgoing or "space" in error_text, error_text
        if outgoing and (cut := session.last.view.cut):
            assert session.export()[:cut] == history[1 : cut + 1]
        yield outgoing
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    yield session.prepare(MESSAGES)


def _try_call(function, *arguments):
    try:
        return function(*arguments), ""
    except (ArchiveError, InputError) as error:
        return None, str(error)


def damage_file(seed, directory):
    """Every answer is right, or an error that says what to do; and doing that works."""
    path, longer_history = (
        Path(directory, "archive", "archive.sqlite3"),
        generate_history(18, word_count=200),
    )
    path.parent.mkdir()
    path.write_bytes(_corrupt_bytes(bytearray(run_without_faults()[2]), random.Random(seed)))
    with open_ladder(path.parent) as ladder:
        session = ladder.session("s")
        outcomes = [
            _try_call(session.export),
            _try_call(
                session.prepare, run_without_faults()[0][-1] + longer_history[len(MESSAGES) :]
            ),
            _try_call(session.prepare, longer_history),
            _try_call(session.recall, "report_0_3"),
            _try_call(session.inspect),
            _try_call(ladder.sessions),
        ]
        assert outcomes[0][0] in (None, MESSAGES[1:])
        for outgoing in filter(None, (outcomes[1][0], outcomes[2][0])):
            assert_valid(outgoing)
            assert count_tokens(outgoing) <= WINDOW
        error_texts = [error_text for _, error_text in outcomes if error_text]
        assert all(";" in error_text or "no session" in error_text for error_text in error_texts), (
            error_texts
        )
        path.parent.rename(Path(directory, "aside"))
        assert count_tokens(session.prepare(longer_history)) <= WINDOW
    with open_ladder(path.parent) as ladder:
        assert ladder.session("s").export() == longer_history[1:]
    return Counter(files=1, detected=bool(error_texts))


def _corrupt_bytes(data, generator):
    used_offsets = [
        offset for offset in generator.choices(range(len(data)), k=2000) if data[offset]
    ]
    page = used_offsets[0] // 4096 * 4096
    match generator.randrange(5):
        case 0:
            del data[used_offsets[0] :]
        case 1:
            data[page : page + 4096] = bytes(4096)
        case 2:
            data[used_offsets[0] : used_offsets[0] + 512] = generator.randbytes(512)
        case _:
            for offset in used_offsets[: generator.choice([1, 5, 40])]:
                data[offset] ^= 1 << generator.randrange(8)
    return data


def use_read_only():
    """It can be read, takes nothing out of the context, and works again once it is writable."""
    directory = Path(tempfile.mkdtemp())  # which an unprivileged user can reach
    try:
        Child(_run_read_only, directory, run_without_faults()[2]).results()
    finally:
        directory.chmod(0o700)
        shutil.rmtree(directory)
    return Counter(archives=1)


def _run_read_only(directory, data):
    path, longer_history = directory / "archive.sqlite3", generate_history(30, word_count=200)
    with open_ladder(
        directory / "loading"
    ) as ladder:  # an unprivileged user may not read the library
        replay_history(ladder.session("s"), MESSAGES)
    shutil.rmtree(directory / "loading")
    if os.getuid() == 0:  # root ignores file modes
        os.chown(directory, NOBODY_USER_ID, NOBODY_USER_ID)
        os.setuid(NOBODY_USER_ID)
    path.write_bytes(data)
    path.chmod(0o400)
    directory.chmod(0o500)
    session = open_ladder(directory).session("s")
    assert session.export() == MESSAGES[1:]
    assert "report_0_3" in session.recall("report_0_3")
    assert (
        session.prepare(longer_history[: len(MESSAGES) + 2])[-1]
        == longer_history[len(MESSAGES) + 1]
    )
    assert "writable" in session.last.notices[0]
    assert "writable" in _try_call(session.prepare, longer_history)[1]
    directory.chmod(0o700)
    path.chmod(0o600)
    assert count_tokens(session.prepare(longer_history)) <= WINDOW
    assert session.export() == longer_history[1:]
    yield


def share_archive(seed, directory, step_count=14):
    """Eight processes start on a new archive. Each has a session, and all have one in common.
    Meanwhile they create and forget others."""
    seeds = range(8 * seed + 1, 8 * seed + 9)
    children = [Child(_run_writer, directory, writer_seed, step_count) for writer_seed in seeds]
    requests = sum(len(child.results()) for child in children)
    with open_ladder(directory) as ladder:
        assert len(ladder.sessions()) == 9
        for writer_seed in seeds:
            assert (
                ladder.session(f"s{writer_seed}").export()
                == generate_history(step_count, 200, writer_seed)[1:]
            )
        assert (
            ladder.session("common").export(all_branches=True)
            == generate_history(step_count, 200)[1:]
        )
    assert_intact(directory)
    return Counter(rounds=1, requests=requests)


def _run_writer(directory, seed, step_count):
    ladder = open_ladder(directory)
    history_pairs = zip(
        list_requests(generate_history(step_count, 200, seed)),
        list_requests(generate_history(step_count, 200)),
        strict=True,
    )
    for index, histories in enumerate(history_pairs):
        for name, history in zip((f"s{seed}", "common"), histories, strict=True):
            session = ladder.session(name)
            assert_valid(session.prepare(history))
            assert not session.last.notices, session.last.notices
            assert session.last.tokens <= WINDOW
            yield index
        if index == seed % step_count:
            ladder.session(f"gone{seed}").remember(generate_history(2, seed=seed))
            ladder.session(f"gone{seed}").forget()
    assert f"report_{seed}_1" in ladder.session(f"s{seed}").recall(f"report_{seed}_1")
