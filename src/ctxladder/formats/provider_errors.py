"""Classification of provider errors, and parsing of the limits that they state.

Gateways rewrite status codes and error types but keep the message, so the patterns match its text,
in lowercase and without thousands separators.
"""

import re

from ctxladder.core.budget_calculator import ErrorKind, RecoverableError

_MAX_ERROR_CHARACTERS = 20_000
_NUMBER = r"(?<![\d.])(\d{1,10})(?!\.?\d)"
_ABBREVIATED_TOKENS = re.compile(r"\b(\d{1,4}(?:\.\d{1,3})?)([km])(?= tokens| context)")
_TOKENS_PER_UNIT = {"k": 10**3, "m": 10**6}
_BYTES_PER_UNIT = {"bytes": 1, "kb": 10**3, "kib": 2**10, "mb": 10**6, "mib": 2**20}


def _compile_alternatives(*patterns: str) -> re.Pattern[str]:
    """Compile a pattern that matches any of `patterns`, in which `#` captures an integer."""
    return re.compile("|".join(patterns).replace("#", _NUMBER))


_BOUND_THINKING_TEXT = "bound to a different conversation"
# Anthropic has a lower limit on the dimensions of images if a request has more than 20.
_MANY_IMAGES_TEXT, _MANY_IMAGES_THRESHOLD = "for many-image requests", 20
# Some providers report a token quota with status 413, or in the words of an overflow.
_THROTTLING = _compile_alternatives(
    r"throttling|rate.?limit(?:ed|.?(?:error|exceeded|reached)| of)|too many requests",
    r"tokens per (?:min|hour|day)|quota exceeded|exceeded your current quota",
)
_OVERFLOW = _compile_alternatives(
    r"context.(?:length|window).exceeded|exceed_context_size|max_prompt_tokens_exceeded",
    r"maximum (?:context|model|prompt) length|context length is only",
    r"exceed(?:s|ed)? (?:the )?(?:model\W{0,2}s )?(?:available |configured |max )?context",
    r"exceeds? (?:the )?(?:configured )?limit of \d+ tokens",
    r"(?:prompt|input)(?: is |[ _])too[ _]long",  # Anthropic, Bedrock, Ollama
    r"(?:longer|greater) than the (?:model\W{0,2}s )?context length",  # Together, LM Studio
    r"(?:input|prompt) token count.{0,30} exceeds",  # Gemini, GitHub Copilot
    r"exceeds (?:the )?maximum (?:allowed )?input length",
    r"reduce the length of the messages",  # Groq, Cerebras
    r"context window exceeds limit",  # MiniMax
    r"exceeded model token limit",  # Moonshot
    r"range of input length should be",  # DashScope
    r"prompt exceeds max length",  # Z.ai
    r"tokens \+ `max_new_tokens` must be",  # Text Generation Inference
    r"tokens in request more than max tokens allowed|input tokens exceeds maximum length",
    r"tokens, but the configured context size",
    r"too many (?:input tokens|tokens: )",  # Bedrock, Cohere
    r"input token count is \d+ but model only supports",  # Vertex AI
    r"input length.{0,30} exceeds? (?:the )?max",  # SGLang, NVIDIA NIM
    r"exceeded this model context window|exceeded max_prompt_tokens",  # Cloudflare, Friendli
    r"exceed max message tokens",  # Volcengine
    r"loaded with context length of only",  # LM Studio
    r"max size: \d+ tokens",  # GitHub Models, with status 413
    r"supports only \d+ context",  # Kimi
    r"prompt ?超长|(?:输入|上下文)长度超[过出]",
)
_WINDOW_TOKENS = _compile_alternatives(
    # Without "maximum" or "allowed", an input or prompt length is that of the rejected request.
    r"(?:context|model|(?:maximum|allowed)(?: prompt| input| token)?) (?:length|size|window limit)"
    r"(?: is | of |: | \(| )(?:only )?#(?! characters| bytes)",
    r"(?:only supports up to|supports only|max size:|max_prompt_tokens) \(?#",
    r"configured limit of #|exceeds the limit of #(?! characters| bytes)",
    r"n_ctx\W+#",
    r"(?:\d|tokens) > #",
    r"tokens allowed \(?#",
    r"with # maximum context length",
    r"(?:token limit:|while limit is|max input tokens:|must be <=) #",
    r"input length should be \[1, ?#",
)
_PROMPT_TOKENS = _compile_alternatives(
    r"# (?:in the messages|input tokens|`inputs` tokens)",
    r"(?:resulted in|too long:|context limit:|current length is|input token count:) ?#",
    r"n_prompt_tokens\W+#",
    r"token count (?:of |is |\()#",
    r"(?:request contains|prompt contains|prompt has|input \() ?# tokens",
)
_IMAGE_COUNT = _compile_alternatives(
    r"too many images|too much media|image\(s\) may be provided",
    r"\d images, exceeding|max(?:imum)? (?:number of|of \d+) images",
    r"(?:image count|number of images)[ \d()]{1,15}exceeds|maximum of \d+ pdf pages",
    _MANY_IMAGES_TEXT,
)
_MAX_IMAGE_COUNT = _compile_alternatives(
    r"(?:\d|images) > #",
    r"(?:at most|max is|maximum of|maximum allowed(?::| is| of)|up to|exceeds limit) #",
    r"maximum number of images \(#",
)
_REQUEST_BYTES = _compile_alternatives(
    r"request_too_large|(?:entity|payload|content|body)(?: is)? too large",
    r"payload size exceeds|(?:error|status) code:? 413\b",
    r"request too large \(max|max bytes to request body|request body: length limit exceeded",
    r"too many total text bytes|total message size \d+ exceeds",
    r"total image size.{0,30} exceeds|image content cannot exceed",
)
_MAX_REQUEST_BYTES = re.compile(
    r"(?:limit|max|maximum|cannot exceed)(?: allowed)?(?: size)?(?: of| is|:)? \(?"
    r"(\d{1,12}(?:\.\d{1,3})?) ?(bytes|[km]i?b)\b"
)
_MAX_REQUEST_BYTES_WITHOUT_UNIT = _compile_alternatives(
    r"(?:bytes to request body ?:|text bytes: \d+ >|message size \d+ exceeds limit) ?#"
)


def read_recoverable_error(error: object) -> RecoverableError | None:
    """Parse an exception or error body; return None unless compaction can recover from it."""
    response = getattr(error, "response", None)
    text = f"{error} {getattr(error, 'body', '')} {getattr(response, 'text', '')}"
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text[:_MAX_ERROR_CHARACTERS].lower())
    text = text.replace("\\u003e", ">").replace("\\u003c", "<")
    text = _ABBREVIATED_TOKENS.sub(_expand_token_count, text)
    if _BOUND_THINKING_TEXT in text:
        return RecoverableError(ErrorKind.SIGNED_THINKING)
    if _THROTTLING.search(text):
        return None
    if _IMAGE_COUNT.search(text):
        default_count = _MANY_IMAGES_THRESHOLD if _MANY_IMAGES_TEXT in text else 0
        max_image_count = _find_number(_MAX_IMAGE_COUNT, text) or default_count
        return RecoverableError(ErrorKind.IMAGE_COUNT, max_image_count=max_image_count)
    if _OVERFLOW.search(text):
        return RecoverableError(
            window_tokens=_find_number(_WINDOW_TOKENS, text),
            prompt_tokens=_find_number(_PROMPT_TOKENS, text),
        )
    status_codes = (getattr(source, "status_code", None) for source in (error, response))
    if 413 in status_codes or _REQUEST_BYTES.search(text):
        return RecoverableError(ErrorKind.REQUEST_BYTES, max_request_bytes=_find_max_bytes(text))
    return None


def _expand_token_count(match: re.Match[str]) -> str:
    return str(round(float(match[1]) * _TOKENS_PER_UNIT[match[2]]))


def _find_max_bytes(text: str) -> int:
    if match := _MAX_REQUEST_BYTES.search(text):
        return int(float(match[1]) * _BYTES_PER_UNIT[match[2]])
    return _find_number(_MAX_REQUEST_BYTES_WITHOUT_UNIT, text)


def _find_number(pattern: re.Pattern[str], text: str) -> int:
    """Return the integer that the first match of `pattern` in `text` captures, or 0."""
    match = pattern.search(text)
    return int(next(filter(None, match.groups()))) if match else 0
