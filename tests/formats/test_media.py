"""Token estimates for media blocks, and the stability of their digests."""

import io
import struct
import wave
from base64 import b64encode

import pytest
from pypdf import PdfWriter

from ctxladder.core.tokens import estimate_tokens
from ctxladder.core.view import Context, Stub, View
from ctxladder.formats.blocks import read_block
from ctxladder.formats.chat import read_message
from ctxladder.formats.media import DEFAULT_FILE_TOKENS, PDF_PAGE_TOKENS

VIDEO_BLOCK = {
    "type": "video_url",
    "video_url": {"url": "data:video/mp4;base64," + "Ab1/" * 10_000},
}
AUDIO_BLOCK = {
    "type": "audio_url",
    "audio_url": {"url": "data:audio/ogg;base64," + "Ab1/" * 10_000},
}


def make_fetch_result(data):
    source = {"type": "base64", "media_type": "application/pdf", "data": data}
    content = {"type": "web_fetch_result", "content": {"type": "document", "source": source}}
    return {"type": "web_fetch_tool_result", "tool_use_id": "f", "content": content}


STORED_CONTENT = [
    VIDEO_BLOCK,
    AUDIO_BLOCK,
    make_fetch_result("JVBERi0x"),
    {
        "type": "tool_result",
        "tool_use_id": "c",
        "content": [
            {"type": "text", "text": "Recorded."},
            VIDEO_BLOCK,
            {"type": "input_audio", "audio_url": "data:audio/wav;base64,AAAA"},
        ],
    },
    {"type": "input_file", "file_data": "data:text/plain;base64,aGk="},
    {"type": "unknown", "data": {"type": "text", "data": "x"}},
    {"type": "video", "source": {"type": "text", "data": "x"}},
]
STORED_DIGEST = "6a9c5aeecceda0b906f6571ddcce2595"  # as existing archives have it


def make_data_url(media_type, data):
    return f"data:{media_type};base64,{b64encode(data).decode()}"


def encode_pdf(page_count):
    """Return a PDF whose page dictionaries cannot be found by a byte search."""
    writer, output = PdfWriter(), io.BytesIO()
    for _ in range(page_count):
        writer.add_blank_page(612, 792)
    writer.write(output)
    return output.getvalue().replace(b"/Type /Page\n", b"/Type%\n/Page")


def count_block_tokens(block):
    return read_block(block, "block").tokens


def test_digest_equals_the_stored_digest():
    message = read_message({"role": "user", "content": STORED_CONTENT}, "message")
    assert message.digest.hex() == STORED_DIGEST


@pytest.mark.parametrize(("block", "expected"), [(VIDEO_BLOCK, 76), (AUDIO_BLOCK, 31)])
def test_unreadable_recording_is_estimated_from_its_size(block, expected):
    part = read_block(block, "block")
    assert (part.text, part.tokens) == ("", expected)


def test_audio_is_estimated_from_its_duration():
    output = io.BytesIO()
    with wave.open(output, "wb") as writer:
        writer.setparams((1, 1, 8000, 0, "NONE", ""))
        writer.writeframes(bytes(80_000))
    url = make_data_url("audio/wav", output.getvalue())
    assert count_block_tokens({"type": "input_audio", "audio_url": url}) == 10 * 32


def test_video_is_estimated_from_its_duration():
    def encode_box(box_type, data):
        return struct.pack(">I4s", len(data) + 8, box_type) + data

    header = encode_box(b"mvhd", struct.pack(">5I", 0, 0, 0, 1000, 20_000) + bytes(80))
    data = encode_box(b"ftyp", b"mp42" + bytes(4)) + encode_box(b"moov", header)
    url = make_data_url("video/mp4", data + encode_box(b"mdat", bytes(5000)))
    assert count_block_tokens({"type": "video_url", "video_url": {"url": url}}) == 20 * 295


@pytest.mark.parametrize(
    "block",
    [
        {"type": "input_audio", "file_id": "file_1"},
        {"type": "video_url", "video_url": {"url": "https://example.com/clip.mp4"}},
        {"type": "input_file", "file_data": make_data_url("application/pdf", b"%PDF-1.5 cut")},
    ],
)
def test_remote_or_malformed_file_has_the_default_estimate(block):
    assert count_block_tokens(block) == DEFAULT_FILE_TOKENS


def test_fetched_pdf_is_estimated_from_its_page_tree():
    part = read_block(make_fetch_result(b64encode(encode_pdf(7)).decode()), "block")
    assert part.media_tokens == 7 * PDF_PAGE_TOKENS
    assert part.is_immutable
    assert len(part.text) < 200


@pytest.mark.parametrize("media_type", ["text/plain", "application/json"])
def test_text_file_is_estimated_from_its_text(media_type):
    text = "[1, 2, 3]\n" * 5000
    block = {"type": "input_file", "file_data": make_data_url(media_type, text.encode())}
    assert count_block_tokens(block) == estimate_tokens(text)


@pytest.mark.parametrize(
    ("side", "detail", "expected"),
    [(2560, "original", 6400), (6000, "original", 10_000), (2560, "high", 2500)],
)
def test_original_detail_has_a_higher_patch_limit(side, detail, expected):
    header = b"\x89PNG\r\n\x1a\n" + struct.pack(">I4sII", 13, b"IHDR", side, side) + bytes(40)
    url = make_data_url("image/png", header)
    block = {"type": "input_image", "image_url": url, "detail": detail}
    assert count_block_tokens(block) == expected


def test_stub_stored_under_a_higher_estimate_does_not_make_the_count_negative():
    message = read_message({"role": "user", "content": [VIDEO_BLOCK]}, "message")
    context = Context([message], View(stubs={0: {0: Stub("cut", 28_000)}}))
    assert context.tokens > 0


FILLER_BASE64 = "QUJD" * 50_000
IMAGE_BLOCK = {"type": "image", "source": {"type": "base64", "data": FILLER_BASE64}}


@pytest.mark.parametrize(
    ("block", "expected_tokens"),
    [
        ({"type": "document_url", "document_url": "https://shop.example/a.pdf"}, 3000),
        (
            {"type": "document_url", "document_url": f"data:application/pdf;base64,{'A' * 10**6}"},
            37_500,
        ),
        ({"type": "video", "video": ["https://shop.example/a.png"] * 4}, 10_000),
        ({"type": "document", "source": {"type": "content", "content": [IMAGE_BLOCK]}}, 4784),
    ],
    ids=["document URL", "document data URL", "video frames", "image in a document"],
)
def test_vendor_and_nested_media_is_not_counted_as_text(block, expected_tokens):
    [part] = read_message({"role": "user", "content": [block]}, "a message").parts
    assert (part.text, part.tokens) == ("", expected_tokens)
