"""Summary calls through dsh, which has the model routes and the credentials."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from anyio.to_thread import run_sync

from ctxladder.api.host import SummaryCall, is_retryable_status
from ctxladder.core.budget_calculator import SAFETY_MARGIN_FRACTION
from ctxladder.core.errors import SummaryError
from ctxladder.core.text import truncate_middle, truncate_to_line
from ctxladder.core.tokens import estimate_tokens
from ctxladder.formats.blocks import make_text_block
from ctxladder.formats.dsh import join_block_text
from ctxladder.formats.json_values import Json
from ctxladder.formats.request import read_reply_limit
from ctxladder.hosts.dsh.diff import Surface, encode_prefix
from ctxladder.hosts.dsh.rpc import RpcFunction

_STOP_REASONS = {"stop": "end_turn", "max-tokens": "max_tokens"}  # by dsh's finish kind


@dataclass(frozen=True)
class RpcSummarizer:
    """The `Summarizer` of one step."""

    call_host: RpcFunction
    route: Json
    load_surface: Callable[[], Surface]  # the step's surface; it may block
    record_usage: Callable[[str, Json], None]  # takes the model and its usage; it may block
    loop: asyncio.AbstractEventLoop  # on which `call_host` runs

    def submit_request(self, call: SummaryCall) -> Future[Json]:
        return asyncio.run_coroutine_threadsafe(self._request_summary(call), self.loop)

    async def _request_summary(self, call: SummaryCall) -> Json:
        provider, model = call.body.get("provider"), call.body["model"]
        target = {"provider": provider, "model": model}
        is_same_provider = provider in (None, self.route.get("provider"))
        is_other_model = not is_same_provider or model != self.route.get("model")
        if is_other_model:
            window_tokens = (await self.call_host("window", target)).get("window")
            messages = await run_sync(self._build_transcript, call, window_tokens)
        else:
            messages = await run_sync(self._build_prefix, call)
        params = {
            "maxTokens": read_reply_limit(call.body),
            "thinks": call.body.get("thinking") != {"type": "disabled"},
            "isBare": is_other_model,
            "messages": [*messages, _make_user_message(call.request.instruction)],
        }
        reply = await self.call_host("complete", target | params)
        if reply.get("usage"):
            await run_sync(self.record_usage, model, reply["usage"])
        return _convert_reply(reply)

    def _build_prefix(self, call: SummaryCall) -> list[Json]:
        return encode_prefix(self.load_surface(), call.request.view, call.request.cut)

    def _build_transcript(self, call: SummaryCall, window_tokens: int | None) -> list[Json]:
        """Return the input for another model, which has no cached prefix and its own window."""
        request, view = call.request, call.request.view
        text = self.load_surface().render_transcript(range(request.start, request.cut), view)
        text = f"{view.checkpoint.text}\n{text}" if view.checkpoint else text
        if window_tokens:
            usable_tokens = int(window_tokens * (1 - 2 * SAFETY_MARGIN_FRACTION))
            reserved_tokens = read_reply_limit(call.body) + estimate_tokens(request.instruction)
            text = truncate_middle(text, usable_tokens - reserved_tokens, lambda _: "…")
        return [_make_user_message(text)]


def _make_user_message(text: str) -> Json:
    return {"role": "user", "content": [make_text_block(text)]}


def _convert_reply(reply: Json) -> Json:
    """Convert dsh's `reply` to an Anthropic response, or raise `SummaryError` if it failed."""
    finish_kind, failure = reply["finish"]["kind"], reply["finish"].get("failure", {})
    if finish_kind == "tool-calls":
        raise SummaryError("the model called a tool")
    if finish_kind not in _STOP_REASONS:
        reason = f"{failure.get('code', finish_kind)}: {failure.get('message', '')}"
        is_retryable = is_retryable_status(failure.get("status"))
        raise SummaryError(truncate_to_line(reason, 200), is_retryable=is_retryable)
    return {"content": join_block_text(reply["blocks"]), "stop_reason": _STOP_REASONS[finish_kind]}
