"""The LangChain middleware. It edits each request, and never the agent's state."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain.chat_models import BaseChatModel, init_chat_model
from langchain.tools import ToolRuntime
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import AIMessage
from langchain_core.tools import StructuredTool

from ctxladder.api.host import Tool
from ctxladder.core.errors import SettingsError
from ctxladder.formats.json_values import Json
from ctxladder.hosts.frameworks.adapter import FrameworkAdapter, ModelCall, PreparedCall
from ctxladder.hosts.frameworks.content import make_summary_reply
from ctxladder.hosts.frameworks.langchain import models
from ctxladder.hosts.frameworks.langchain.transcript import LangChainTranscript

Request = ModelRequest[Any]
Response = ModelResponse[Any]
_STOP_REASON_FIELDS = ("finish_reason", "stop_reason", "done_reason", "stopReason")


class LadderMiddleware(AgentMiddleware[Any, Any, Any]):
    """Keeps each thread's requests under their limit. Put it last in `middleware=[...]`.

    Args:
        summarizer: The chat model that writes summaries, or its name for `init_chat_model`. By
            default it is the agent's model.
        **settings: Any setting of `Ladder`. Use `summarizer` instead of `summarization_model`.

    Attributes:
        ladder: The `Ladder` that holds the sessions. A session's name is its `thread_id`.
        tools: The archive tools, which `create_agent` adds to the agent.

    Raises:
        SettingsError: A setting is unknown or out of range, or `summarizer` is not a chat model.
    """

    def __init__(self, *, summarizer: BaseChatModel | str | None = None, **settings: Any) -> None:
        super().__init__()
        if not isinstance(summarizer, BaseChatModel | str | None):
            raise SettingsError("summarizer", "must be a LangChain chat model, or the name of one")
        self._summarizer = (
            init_chat_model(summarizer) if isinstance(summarizer, str) else summarizer
        )
        self._schema_cache = models.SchemaCache()
        self._adapter = FrameworkAdapter(settings, has_summarizer=summarizer is not None)
        self.ladder = self._adapter.ladder
        self.tools = list(map(self._create_tool, self._adapter.tools))

    def wrap_model_call(self, request: Request, handler: Callable[[Request], Response]) -> Response:
        """Pass `request`, compacted, to `handler`, and return its response.

        After an overflow it compacts further and retries, at most three times in a row. It raises
        any other error of `handler`, and the errors of `Session.prepare`.
        """
        resolved_request = models.resolve_model(request) if self._is_active(request) else None
        if not resolved_request:
            return handler(request)
        if bypass_request := self._bypass_server_history(request, resolved_request):
            return handler(bypass_request)
        while True:
            call = self._create_call(resolved_request, self._request_summary)
            prepared = self._adapter.prepare_call(call)
            edited_request = _edit_request(request, resolved_request, prepared)
            try:
                return _add_reply_metadata(handler(edited_request), prepared)
            except Exception as error:
                if not prepared.recover_from_error(error, ContextOverflowError):
                    raise

    async def awrap_model_call(
        self, request: Request, handler: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        """`wrap_model_call` for asyncio. It holds no thread while it waits for a summary."""
        resolved_request = models.resolve_model(request) if self._is_active(request) else None
        if not resolved_request:
            return await handler(request)
        if bypass_request := self._bypass_server_history(request, resolved_request):
            return await handler(bypass_request)
        while True:
            call = self._create_call(resolved_request, self._arequest_summary)
            prepared = await self._adapter.aprepare_call(call)
            edited_request = _edit_request(request, resolved_request, prepared)
            try:
                return _add_reply_metadata(await handler(edited_request), prepared)
            except Exception as error:
                if not await prepared.arecover_from_error(error, ContextOverflowError):
                    raise

    def _is_active(self, request: Request) -> bool:
        return bool(self.ladder.settings.enabled and request.messages)

    def _bypass_server_history(self, request: Request, resolved_request: Request) -> Request | None:
        """If the provider stores the history, return `request` without the archive tools."""
        if not (setting_name := models.find_server_history_setting(resolved_request)):
            return None
        self._adapter.warn_about_server_history(setting_name)
        names = {tool.name for tool in self.tools}
        tools = [tool for tool in request.tools if isinstance(tool, dict) or tool.name not in names]
        return request.override(tools=tools)

    def _create_call(self, request: Request, request_summary: Callable[..., Any]) -> ModelCall:
        state_messages = (request.state or {}).get("messages") or request.messages
        session = self.ladder.get_host_session(_get_session_name(request.runtime, state_messages))
        messages = [*filter(None, [request.system_message]), *request.messages]
        usage = _find_last_reply(request.messages).usage_metadata
        return ModelCall(
            session,
            LangChainTranscript(messages, self._adapter.get_previous_transcript(session)),
            models.read_request_fields(request)
            | {"tools": self._schema_cache.list_schemas(request)},
            models.read_window_tokens(request),
            usage["input_tokens"] if usage else 0,
            partial(request_summary, request),
        )

    def _request_summary(self, request: Request, messages: list[Any], fields: Json) -> Json:
        model = models.bind_summary_model(request, fields, self._summarizer)
        return _convert_summary_reply(model.invoke(messages))

    async def _arequest_summary(self, request: Request, messages: list[Any], fields: Json) -> Json:
        model = models.bind_summary_model(request, fields, self._summarizer)
        return _convert_summary_reply(await model.ainvoke(messages))

    def _create_tool(self, tool: Tool) -> StructuredTool:
        def call_tool(runtime: ToolRuntime[Any, Any], **arguments: Any) -> str:
            messages = runtime.state["messages"]
            session_name = _get_session_name(runtime, messages)
            metadata = _find_last_reply(messages).response_metadata
            return self._adapter.call_tool(session_name, tool.name, arguments, metadata)

        return StructuredTool(
            name=tool.name,
            description=tool.description,
            args_schema=tool.parameters,
            func=call_tool,
        )


def _get_session_name(runtime: Any, messages: list[Any]) -> str:
    """Return the thread id. A sub-agent shares its parent's, so its first message's id is added."""
    info = runtime.execution_info if runtime else None
    if info and info.thread_id and "|" not in info.checkpoint_ns:
        return str(info.thread_id)
    first_message_id = next((message.id for message in messages if message.type != "system"), None)
    return f"{(info and info.thread_id) or 'langchain'}/{first_message_id}"


def _edit_request(request: Request, resolved_request: Request, prepared: PreparedCall) -> Request:
    if prepared.changed_fields:
        request = models.apply_request_fields(resolved_request, prepared.changed_fields)
    if not (messages := prepared.messages):
        return request
    if request.system_message:
        return request.override(system_message=messages[0], messages=messages[1:])
    return request.override(messages=messages)


def _find_last_reply(messages: list[Any]) -> AIMessage:
    """Return the last `AIMessage`, or an empty one if there is none."""
    return next((m for m in reversed(messages) if isinstance(m, AIMessage)), None) or AIMessage("")


def _add_reply_metadata(response: Response, prepared: PreparedCall) -> Response:
    reply = _find_last_reply(response.result)
    if reply.tool_calls:
        reply.response_metadata.update(prepared.reply_metadata)
    return response


def _convert_summary_reply(reply: AIMessage) -> Json:
    tool_names = (call["name"] for call in reply.tool_calls)
    return make_summary_reply(str(reply.text), tool_names, _read_stop_reason(reply))


def _read_stop_reason(reply: AIMessage) -> str:
    metadata = reply.response_metadata
    if metadata.get("status") == "incomplete":  # OpenAI Responses
        return "length"
    return str(next(filter(None, map(metadata.get, _STOP_REASON_FIELDS)), "")).lower()
