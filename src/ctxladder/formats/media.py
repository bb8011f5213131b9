"""Token estimates for images, documents, audio and video, by the providers' formulas.

The parsing libraries are imported on first use: they are slow to import, and most conversations
have no media.
"""

import binascii
import io
import logging
import math
import re
from contextlib import suppress

from ctxladder.core.tokens import estimate_tokens

ANTHROPIC_MAX_IMAGE_TOKENS = 4784
DSH_MIN_IMAGE_TOKENS = 256
OPENAI_MAX_IMAGE_TOKENS = 2500  # one per 32-pixel patch; larger images are scaled down
OPENAI_MAX_ORIGINAL_IMAGE_TOKENS = 10_000  # the same for `detail: original`
OPENAI_LOW_DETAIL_TOKENS = 85
PDF_PAGE_TOKENS = 2500  # a page is sent both as text and as an image
DEFAULT_FILE_TOKENS = 3000  # for a file referenced by URL or id
# Gemini's rates. That of video includes its audio track.
AUDIO_TOKENS_PER_SECOND = 32
VIDEO_TOKENS_PER_SECOND = 263 + AUDIO_TOKENS_PER_SECOND
# The fallbacks for a file whose duration or page count cannot be read.
AUDIO_BYTES_PER_TOKEN = 1000
VIDEO_BYTES_PER_TOKEN = 400  # about 1 Mbit/s
DOCUMENT_BYTES_PER_PAGE = 50_000
# A white PNG of 1 by 1 pixels, which replaces an image where the API accepts no text.
BLANK_IMAGE_URL = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGP4DwABAQEAsTj2FAAAAABJRU5ErkJggg=="
)

_MIN_BYTES_PER_SECOND = 100
_NULL_LOG_HANDLER = logging.NullHandler()
_PDF_PAGE_PATTERN = re.compile(rb"/Type\s*/Page\b")


def estimate_anthropic_image_tokens(base64: str) -> int:
    """Estimate an image's tokens by Anthropic's formula; the maximum if its size is unknown."""
    size = _read_image_size(base64)
    return (
        min(_count_patches(size, 28), ANTHROPIC_MAX_IMAGE_TOKENS)
        if size
        else ANTHROPIC_MAX_IMAGE_TOKENS
    )


def estimate_dsh_image_tokens(attachment: object) -> int:
    """Estimate the tokens of a dsh image attachment, of which only the dimensions are known.

    Uses Anthropic's formula, which gives the highest count except for very small images.
    """
    match attachment:
        case {"width": int(width), "height": int(height)} if 0 < width < 2**31 > height > 0:
            return min(
                max(_count_patches((width, height), 28), DSH_MIN_IMAGE_TOKENS),
                ANTHROPIC_MAX_IMAGE_TOKENS,
            )
    return ANTHROPIC_MAX_IMAGE_TOKENS


def estimate_openai_image_tokens(url: str, detail: object) -> int:
    """Estimate an image's tokens as the larger of OpenAI's two model-dependent formulas."""
    if detail == "low":
        return OPENAI_LOW_DETAIL_TOKENS
    size = _read_image_size(url.partition("base64,")[2])
    max_tokens = (
        OPENAI_MAX_ORIGINAL_IMAGE_TOKENS if detail == "original" else OPENAI_MAX_IMAGE_TOKENS
    )
    if not size:
        return max_tokens
    scale = min(1, 2048 / max(size), 768 / min(size))
    tile_count = _count_patches((size[0] * scale, size[1] * scale), 512)
    return max(
        min(_count_patches(size, 32), max_tokens),
        OPENAI_LOW_DETAIL_TOKENS + 170 * tile_count,
    )


def estimate_by_url_type(url: str) -> int:
    """Estimate a data URL of audio, video or a PDF; return 0 for any other `url`.

    Compatible endpoints accept these in image and file blocks.
    """
    if url.startswith("data:audio/"):
        return estimate_audio_tokens(url)
    if url.startswith("data:video/"):
        return estimate_video_tokens(url)
    return estimate_document_tokens(url) if url.startswith("data:application/pdf") else 0


def estimate_document_tokens(source: str) -> int:
    """Estimate a text file from its text, and a PDF from its pages. `source` is base64 or a URL."""
    data = _decode_source(source)
    page_count = 0
    if source.startswith("data:text/"):
        return estimate_tokens(data.decode(errors="replace")) or DEFAULT_FILE_TOKENS
    if data[4:8] == b"ftyp":  # MP4, which the framework adapters pass as a document
        return estimate_video_tokens(source)
    if b"%PDF-" in data[:1024]:
        page_count = _count_pdf_pages(data)
    elif b"\0" not in data:
        with suppress(UnicodeDecodeError):
            return estimate_tokens(data.decode()) or DEFAULT_FILE_TOKENS
    page_count = page_count or len(data) // DOCUMENT_BYTES_PER_PAGE
    return page_count * PDF_PAGE_TOKENS or DEFAULT_FILE_TOKENS


def estimate_audio_tokens(source: str) -> int:
    """Estimate audio from its duration, or else its size. `source` is base64 or a URL."""
    return _estimate_recording_tokens(source, AUDIO_TOKENS_PER_SECOND, AUDIO_BYTES_PER_TOKEN)


def estimate_video_tokens(source: str) -> int:
    """Estimate video from its duration, or else its size. `source` is base64 or a URL."""
    return _estimate_recording_tokens(source, VIDEO_TOKENS_PER_SECOND, VIDEO_BYTES_PER_TOKEN)


def _estimate_recording_tokens(source: str, tokens_per_second: int, bytes_per_token: int) -> int:
    if not (data := _decode_source(source)):
        return DEFAULT_FILE_TOKENS
    from tinytag import TinyTag

    with suppress(Exception):  # a malformed file can raise any type
        seconds = TinyTag.get(file_obj=io.BytesIO(data), tags=False).duration
        # The header of a streamed recording has a placeholder for its length.
        if seconds and 0 < seconds * _MIN_BYTES_PER_SECOND <= len(data):
            return math.ceil(seconds * tokens_per_second)
    return 1 + len(data) // bytes_per_token


def _count_pdf_pages(data: bytes) -> int:
    """Return the page count of a PDF; if it is malformed, that of its uncompressed pages."""
    from pypdf import PdfReader

    # Without a handler, its warnings about a malformed file would be printed to stderr.
    logging.getLogger("pypdf").addHandler(_NULL_LOG_HANDLER)
    try:
        return len(PdfReader(io.BytesIO(data)).pages)
    except Exception:  # a malformed file can raise any type
        return len(_PDF_PAGE_PATTERN.findall(data))


def _decode_source(source: str) -> bytes:
    """Decode base64 or a base64 data URL. Return no bytes for any other URL."""
    base64 = source.rpartition("base64,")[2]
    return b"" if ":" in base64[:16] else _decode_base64(base64)


def _count_patches(size: tuple[float, float], patch_pixels: int) -> int:
    return math.ceil(size[0] / patch_pixels) * math.ceil(size[1] / patch_pixels)


def _read_image_size(base64: str) -> tuple[int, int] | None:
    import imagesize

    width, height = imagesize.get(io.BytesIO(_decode_base64(base64)))
    return (width, height) if width > 0 and height > 0 else None


def _decode_base64(base64: str) -> bytes:
    try:
        return binascii.a2b_base64(base64)
    except ValueError:
        return b""
