"""Classification of provider errors, and the limits read from them."""

from types import SimpleNamespace

import pytest

from ctxladder.core.budget_calculator import ErrorKind, RecoverableError
from ctxladder.formats.provider_errors import read_recoverable_error

OVERFLOW_CASES = [
    ("ValidationException: Input is too long for requested model.", 0, 0),
    ("Too many input tokens. Max input tokens: 8000, request input token count: 9000", 8000, 9000),
    (
        "The input token count (9000) exceeds the maximum number of tokens allowed (8000).",
        8000,
        9000,
    ),
    ("The input token count exceeds the maximum number of tokens allowed 8000.", 8000, 0),
    ("maximum prompt length is 8000 but the request contains 9000 tokens.", 8000, 9000),
    ("Please reduce the length of the messages or completion.", 0, 0),
    ("reduce the length of the messages. Current length is 9000 while limit is 8000", 8000, 9000),
    ("prompt token count of 9000 exceeds the limit of 8000", 8000, 9000),
    (
        "Prompt contains 9000 tokens, too large for model with 8000 maximum context length",
        8000,
        9000,
    ),
    (
        "The input (9000 tokens) is longer than the model's context length (8000 tokens).",
        8000,
        9000,
    ),
    ("tokens to keep from the initial prompt is greater than the context length", 0, 0),
    ("invalid params, context window exceeds limit (2013)", 0, 0),
    ("Your request exceeded model token limit: 8000", 8000, 0),
    ("Range of input length should be [1, 8000]", 8000, 0),
    ("Prompt exceeds max length", 0, 0),
    ("prompt too long; exceeded max context length by 1000 tokens", 0, 0),
    ("`inputs` tokens + `max_new_tokens` must be <= 8000. Given: 9000 `inputs` tokens", 8000, 9000),
    ("Input length 9000 exceeds the maximum allowed input length of 8,000 tokens.", 8000, 0),
    ("Prompt has 9,000 tokens, but the configured context size is 8,000 tokens", 8000, 9000),
    ("Error code: 413 - prompt is too long: 9000 tokens > 8000 maximum", 8000, 9000),
    ("Input length (9000) exceeds model's maximum context length (8000).", 8000, 0),
    ("Input length (9000 tokens) exceeds the maximum allowed length (8000 tokens).", 8000, 0),
    ("Input length 9000 exceeds maximum allowed token size 8000", 8000, 0),
    ("the input token count is 9000 but model only supports up to 8000.", 8000, 9000),
    ("tokens (9000) exceeded this model context window limit (8000).", 8000, 0),
    ("Request body too large for gpt-4o model. Max size: 8000 tokens.", 8000, 0),
    ("The prompt is too long: 9000, model maximum context length: 8000", 8000, 9000),
    ("the model is loaded with context length of only 8000 tokens", 8000, 0),
    ("number of input tokens (9000) has exceeded max_prompt_tokens (8000) limit.", 8000, 0),
    ("This model's maximum context length is 128k tokens", 128_000, 0),
    ("This model's maximum context length is 1.5M tokens", 1_500_000, 0),
    ("Your plan supports only 256K context", 256_000, 0),
    ("Total tokens of image and text exceed max message tokens.", 0, 0),
    ("Prompt 超长", 0, 0),
]


@pytest.mark.parametrize(("text", "window_tokens", "prompt_tokens"), OVERFLOW_CASES)
def test_overflow_states_window_and_prompt_tokens(text, window_tokens, prompt_tokens):
    expected = RecoverableError(ErrorKind.CONTEXT_OVERFLOW, window_tokens, prompt_tokens)
    assert read_recoverable_error(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "ThrottlingException: Too many tokens, please wait before trying again.",
        "Too many tokens per day, please wait before trying again.",
        "Error code: 413 - Request too large on tokens per minute (TPM): Limit 6000",
        "This request would exceed the rate limit of 30,000 input tokens per minute. "
        "Reduce the length of the messages.",
        "max_tokens: 90000 > 64000, which is the maximum allowed number of output tokens",
        "The number of tools exceeds the limit of 128",
    ],
)
def test_throttling_and_other_limits_are_not_recoverable(text):
    assert read_recoverable_error(text) is None


@pytest.mark.parametrize(
    ("text", "max_image_count"),
    [
        ("too many images and documents: 120 + 0 > 100", 100),
        ("Too much media: 0 document pages + 107 images > 100", 100),
        ("Too many images in request. Max is 10.", 10),
        ("At most 5 image(s) may be provided in one request.", 5),
        ("request contains 52 images, exceeding the maximum of 50 allowed per request", 50),
        ("Too many images", 0),
        ("Image count 5 exceeds limit 4 per request.", 4),
        ("Too many images provided. This model supports up to 5 images", 5),
        ("Total number of images (9) exceeds the maximum allowed of 8.", 8),
        ("Exceeded maximum number of images (50) allowed in the request.", 50),
        ("image dimensions exceed max allowed size for many-image requests: 2000 pixels", 20),
    ],
)
def test_image_count_limit_is_not_a_window(text, max_image_count):
    expected = RecoverableError(ErrorKind.IMAGE_COUNT, max_image_count=max_image_count)
    assert read_recoverable_error(text) == expected


@pytest.mark.parametrize(
    ("error", "max_bytes"),
    [
        ({"type": "request_too_large"}, 0),
        ("<h1>413 Request Entity Too Large</h1>", 0),
        (SimpleNamespace(status_code=413), 0),
        ("Request payload size exceeds the limit: 20971520 bytes.", 20_971_520),
        ("request_too_large: 40000000 > 32000000, the maximum size is 32 MB", 32_000_000),
        ("Exceeded limit on max bytes to request body : 6291456", 6_291_456),
        ("too many total text bytes: 9437184 > 9000000", 9_000_000),
        ("total message size 5943865 exceeds limit 2097152", 2_097_152),
        ("Total image size is 52.3MB, which exceeds the allowed limit of 50MB.", 50_000_000),
        ("Failed to buffer the request body: length limit exceeded", 0),
    ],
)
def test_byte_limit_is_not_a_window(error, max_bytes):
    expected = RecoverableError(ErrorKind.REQUEST_BYTES, max_request_bytes=max_bytes)
    assert read_recoverable_error(error) == expected
