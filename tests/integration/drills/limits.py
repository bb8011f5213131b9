"""Input that exceeds the documented limits, read with memory and CPU time limits."""

import gzip
import resource
import time
from pathlib import Path

import zstandard

from ctxladder import InputError
from ctxladder.formats.files import MAX_FILE_BYTES, read_document
from ctxladder.replay.recording import read_recording
from tests.formats import test_logs
from tests.integration.drills.processes import Child

MAX_MEMORY_BYTES, MAX_CPU_SECONDS = 2**28, 10
_CHUNK = b" " * 2**22
_CHUNK_COUNT = 8 * MAX_FILE_BYTES // len(_CHUNK)


def _write_sparse_file(path):
    with path.open("wb") as file:
        file.truncate(8 * MAX_FILE_BYTES)


def _make_nested_call(depth):
    record = test_logs.encode_jsonl(
        [test_logs.make_claude_record("1", None, test_logs.make_tool_use("a"), "m")]
    )
    return record.replace(b'"ls"', b"[" * depth + b"]" * depth)


def _make_nested_field(depth):
    return b'[{"role": "user", "content": "Hi", "x": %b}]' % (b"[" * depth + b"]" * depth)


OVERSIZED_FILE_WRITERS = {
    "4 GiB": _write_sparse_file,
    "4 GiB in gzip": lambda path: path.write_bytes(gzip.compress(_CHUNK) * _CHUNK_COUNT),
    "4 GiB in zstd": lambda path: path.write_bytes(zstandard.compress(_CHUNK) * _CHUNK_COUNT),
    "101 levels": lambda path: path.write_bytes(_make_nested_field(101)),
    "a million levels": lambda path: path.write_bytes(_make_nested_field(10**6)),
    "a million levels in a log": lambda path: path.write_bytes(_make_nested_call(10**6)),
}


def read_oversized_file(name, directory):
    """Return the error message, and the CPU seconds used."""
    OVERSIZED_FILE_WRITERS[name](Path(directory, "input"))
    [outcome] = Child(_read_with_resource_limits, str(Path(directory, "input"))).results()
    return outcome


def _read_with_resource_limits(path):
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS, MAX_CPU_SECONDS))
    start_time = time.process_time()
    try:
        read_recording(read_document(path).body)
    except InputError as error:
        yield str(error), time.process_time() - start_time
