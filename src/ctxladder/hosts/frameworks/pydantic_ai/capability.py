"""The Pydantic AI capability. It edits each request, and never the run's history."""

from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, Self

from pydantic_ai import ModelMessage, ModelResponse, RetryModelRequest, RunContext, Tool, ToolReturn
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, ModelFallback
from pydantic_ai.direct import model_request
from pydantic_ai.exceptions import ModelContextWindowExceededError
from pydantic_ai.models import Model, ModelRequestContext, infer_model
from pydantic_ai.toolsets import FunctionToolset

from ctxladder.api.host import Tool as ArchiveTool
from ctxladder.core.errors import SettingsError
from ctxladder.formats.json_values import Json
from ctxladder.hosts.frameworks.adapter import FrameworkAdapter, ModelCall, PreparedCall
from ctxladder.hosts.frameworks.content import make_summary_reply
from ctxladder.hosts.frameworks.pydantic_ai import models, tool_content
from ctxladder.hosts.frameworks.pydantic_ai.transcript import PydanticTranscript, find_last_reply


class LadderCapability(AbstractCapability[Any]):
    """Keeps each conversation's requests under their limit. Pass it in `capabilities=[...]`.

    Args:
        summarizer: The model that writes summaries, or its name. By default it is the agent's.
        **settings: Any setting of `Ladder`. Use `summarizer` instead of `summarization_model`.

    Attributes:
        ladder: The `Ladder` that holds the sessions. A session's name is its `conversation_id`.

    Raises:
        SettingsError: A setting is unknown or out of range, or `summarizer` is not a model.
    """

    def __init__(self, *, summarizer: Model | str | None = None, **settings: Any) -> None:
        if not isinstance(summarizer, Model | str | None):
            raise SettingsError("summarizer", "must be a Pydantic AI model, or the name of one")
        self._summarizer = infer_model(summarizer) if summarizer else None
        self._adapter = FrameworkAdapter(settings, has_summarizer=summarizer is not None)
        self.ladder = self._adapter.ladder
        tools = list(map(self._create_tool, self._adapter.tools))
        self._toolset = FunctionToolset(tools, id="ctxladder")
        self._prepared_call: PreparedCall | None = None  # the run's latest; see `for_run`

    def get_ordering(self) -> CapabilityOrdering:
        """Run innermost, to measure what other capabilities add and to get errors first."""
        return CapabilityOrdering(position="innermost", wrapped_by=[ModelFallback])

    def get_toolset(self) -> FunctionToolset[Any] | None:
        """Return the archive tools, or None if the settings disable them."""
        return self._toolset if self._adapter.tools else None

    async def for_run(self, ctx: RunContext[Any]) -> Self:
        """Return a copy that holds the state of one run, and shares the ladder."""
        return copy(self)

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """Return `request_context`, compacted. It raises the errors of `Session.prepare`."""
        if not self.ladder.settings.enabled:
            return request_context
        self._prepared_call = None
        if setting_name := models.find_server_history_setting(request_context):
            self._adapter.warn_about_server_history(setting_name)
            return models.remove_tools(request_context, {tool.name for tool in self._adapter.tools})
        request = replace(request_context)  # a snapshot, which a summary reads later
        session = self.ladder.get_host_session(str(ctx.conversation_id))
        previous_transcript = self._adapter.get_previous_transcript(session)
        transcript = PydanticTranscript(request.messages, previous_transcript)
        if not transcript.chat_messages:
            return request
        call = ModelCall(
            session,
            transcript,
            models.read_request_fields(request, transcript.list_persistent_texts()),
            request.model.context_window or 0,
            models.read_prompt_tokens(find_last_reply(request.messages)),
            partial(self._request_summary, ctx, request),
        )
        prepared = self._prepared_call = await self._adapter.aprepare_call(call)
        return replace(
            request,
            messages=prepared.messages or request.messages,
            model_settings=models.build_model_settings(request, prepared.changed_fields),
        )

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        """Return `response`. If it calls tools, its metadata gets the archive tools' handle."""
        prepared = self._prepared_call
        if prepared and prepared.reply_metadata and response.tool_calls:
            response.metadata = (response.metadata or {}) | prepared.reply_metadata
        return response

    async def after_tool_execute(self, ctx: RunContext[Any], *, result: Any, **_: Any) -> Any:
        """Return `result`, and record that its `content` is tool output and not the user's."""
        if self.ladder.settings.enabled:
            reply = find_last_reply(ctx.messages)
            tool_content.record_execution(reply, ctx.tool_call_id or "")
            if isinstance(result, ToolReturn) and result.content:
                tool_content.mark_content(reply, result.content)
        return result

    async def on_model_request_error(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, error: Exception
    ) -> ModelResponse:
        """Raise `RetryModelRequest` if compaction can recover from `error`, or else `error`."""
        prepared = self._prepared_call
        if prepared and await prepared.arecover_from_error(error, ModelContextWindowExceededError):
            raise RetryModelRequest from error
        raise error

    async def _request_summary(
        self,
        ctx: RunContext[Any],
        request: ModelRequestContext,
        messages: list[ModelMessage],
        fields: Json,
    ) -> Json:
        if self._summarizer:
            request = replace(request, model=self._summarizer, model_settings=None)
        model, is_agent_model = models.wrap_model(ctx, request.model), not self._summarizer
        settings = models.build_summary_settings(request, fields, is_agent_model)
        parameters = models.build_summary_parameters(
            request.model_request_parameters, is_agent_model
        )
        reply = await model_request(
            model,
            model.prepare_messages(messages, parameters),
            model_settings=await models.add_run_settings(ctx, model, settings),
            model_request_parameters=parameters,
        )
        tool_names = (call.tool_name for call in reply.tool_calls)
        return make_summary_reply(reply.text or "", tool_names, reply.finish_reason)

    def _create_tool(self, tool: ArchiveTool) -> Tool[Any]:
        def call_tool(ctx: RunContext[Any], /, **arguments: Any) -> str:
            metadata = find_last_reply(ctx.messages).metadata
            return self._adapter.call_tool(str(ctx.conversation_id), tool.name, arguments, metadata)

        return Tool.from_schema(
            call_tool, tool.name, tool.description, tool.parameters, takes_ctx=True
        )
