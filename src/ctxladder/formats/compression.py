"""Detection and decompression of gzip and zstd data."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from ctxladder.core.errors import InputError

MAGIC_BYTES_BY_ENCODING = {"gzip": b"\x1f\x8b", "zstd": b"\x28\xb5\x2f\xfd"}


def detect_compression(data: bytes) -> str | None:
    """Return "gzip" or "zstd" according to the magic bytes of `data`, or None."""
    return next(
        (
            encoding
            for encoding, magic_bytes in MAGIC_BYTES_BY_ENCODING.items()
            if data.startswith(magic_bytes)
        ),
        None,
    )


@contextmanager
def open_decompressed(data: bytes, encoding: str) -> Iterator[BinaryIO | gzip.GzipFile]:
    """Yield the decompressed `data` as a stream, so that the caller can enforce a size limit.

    Raises `InputError` if `data` is corrupt.
    """
    import zstandard  # slow to import

    try:
        if encoding == "gzip":
            yield gzip.GzipFile(fileobj=io.BytesIO(data))
        else:
            yield zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True)
    except (OSError, EOFError, zlib.error, zstandard.ZstdError) as error:
        raise InputError(str(error)) from None
