"""Read and change the settings of a Pydantic AI request."""

from dataclasses import replace
from typing import Any

from pydantic_ai import ModelResponse, RunContext
from pydantic_ai.capabilities import BatchModelRequests
from pydantic_ai.models import (
    Model,
    ModelRequestContext,
    ModelRequestParameters,
    ModelResolutionContext,
)
from pydantic_ai.profiles.anthropic import ANTHROPIC_THINKING_BUDGET_MAP

from ctxladder.formats.json_values import Json
from ctxladder.formats.request import read_reply_limit

# Pydantic AI's own defaults for Anthropic, in tokens.
_UNLISTED_REPLY_LIMIT, _LEGACY_REPLY_LIMIT, _MIN_ANSWER_TOKENS = 16_384, 4096, 4096


def read_request_fields(request: ModelRequestContext, persistent_texts: list[str]) -> Json:
    """Return the fields of a chat request. `persistent_texts` count as part of the prompt."""
    settings, parameters = _merge_settings(request), request.model_request_parameters
    tools = [*parameters.declared_function_tools, *parameters.output_tools]
    instructions = [part.content for part in parameters.instruction_parts or ()]
    thinking = _read_thinking(request, settings)
    effort = settings.get("openai_reasoning_effort") or settings.get("thinking")
    fields = {
        "model": request.model.model_name,
        "system": "\n\n".join(instructions + persistent_texts),
        "tools": [
            {"name": t.name, "description": t.description, "parameters": t.parameters_json_schema}
            for t in tools
        ],
        "response_format": parameters.output_object and parameters.output_object.json_schema,
        "max_tokens": settings.get("max_tokens") or _get_default_reply_limit(request, thinking),
        "thinking": thinking,
        "reasoning_effort": effort,
    }
    return {name: value for name, value in fields.items() if value}


def find_server_history_setting(request: ModelRequestContext) -> str | None:
    """Return the name of a setting that makes the provider store the history, or None."""
    return next(filter(_merge_settings(request).get, ["openai_conversation_id"]), None)


def remove_tools(request: ModelRequestContext, names: set[str]) -> ModelRequestContext:
    parameters = request.model_request_parameters
    tools = [tool for tool in parameters.function_tools if tool.name not in names]
    return replace(request, model_request_parameters=replace(parameters, function_tools=tools))


def read_prompt_tokens(reply: ModelResponse) -> int:
    """Return the prompt's size. If the usage sums several passes, it is in the metadata."""
    metadata = (reply.metadata or {}).get("__pydantic_ai__", {})
    return int(metadata.get("context_input_tokens", reply.usage.input_tokens))


def wrap_model(ctx: RunContext[Any], model: Model) -> Model:
    """Apply the run's model wrappers, unless they batch requests: a summary cannot wait."""
    if not (root := ctx.root_capability):
        return model
    capabilities: list[object] = []
    root.apply(capabilities.append)
    is_batched = any(isinstance(capability, BatchModelRequests) for capability in capabilities)
    return model if is_batched else root.get_wrapper_model(model) or model


async def add_run_settings(ctx: RunContext[Any], model: Model, settings: Any) -> Any:
    """Return `settings` with what the run's capabilities add per request, such as credentials."""
    if not (ctx.agent and ctx.root_capability):
        return settings
    resolution_context = ModelResolutionContext(agent=ctx.agent, deps=ctx.deps)
    run_settings = (
        await ctx.root_capability.resolve_model_settings(resolution_context, model=model) or {}
    )
    base_headers = settings.get("extra_headers") or (model.settings or {}).get("extra_headers", {})
    headers = {**base_headers, **run_settings.get("extra_headers", {})}
    return {**settings, **run_settings} | ({"extra_headers": headers} if headers else {})


def build_model_settings(request: ModelRequestContext, fields: Json) -> Any:
    """Return the model settings, with the reply limit and thinking of `fields`."""
    update: Json = {}
    if limit := read_reply_limit(fields):
        update["max_tokens"] = limit
    if (thinking := fields.get("thinking")) and request.model.system == "anthropic":
        update["anthropic_thinking"] = thinking
    elif thinking:
        update["extra_body"] = _merge_settings(request).get("extra_body", {}) | {
            "thinking": thinking
        }
    return {**(request.model_settings or {}), **update} if update else request.model_settings


def build_summary_settings(request: ModelRequestContext, fields: Json, is_agent_model: bool) -> Any:
    """Return settings that force no tool call. Only the agent's model gets thinking settings."""
    fields = dict(fields)
    if not is_agent_model:
        fields.pop("thinking", None)
    elif _read_thinking(request, _merge_settings(request)):
        fields.setdefault("thinking", {"type": "disabled"})
    return {**build_model_settings(request, fields), "tool_choice": "auto"}


def build_summary_parameters(
    parameters: ModelRequestParameters, is_agent_model: bool
) -> ModelRequestParameters:
    """Return `parameters` with text output. The tools are kept, so that the cache is hit."""
    return replace(
        parameters,
        output_mode="tool" if parameters.output_tools else "text",
        native_tools=parameters.native_tools if is_agent_model else [],
        output_object=None,
        allow_image_output=False,
        prompted_output_template=None,
        allow_text_output=True,
    )


def _merge_settings(request: ModelRequestContext) -> Json:
    return {**(request.model.settings or {}), **(request.model_settings or {})}


def _get_default_reply_limit(request: ModelRequestContext, thinking: Json | None) -> int:
    """Return the reply limit that Pydantic AI sends to Anthropic, which requires one; else 0."""
    if request.model.system != "anthropic":
        return 0
    profile: Json = dict(request.model.profile)
    limit: int = profile.get("anthropic_max_output_tokens") or _UNLISTED_REPLY_LIMIT
    if profile.get("anthropic_rejects_max_tokens_beyond_context_window"):
        limit = _LEGACY_REPLY_LIMIT
    return max(limit, int((thinking or {}).get("budget_tokens", 0)) + _MIN_ANSWER_TOKENS)


def _read_thinking(request: ModelRequestContext, settings: Json) -> Any:
    """Return the `thinking` field that will be sent to Anthropic, or None."""
    if request.model.system != "anthropic":
        return None
    if "anthropic_thinking" in settings or not settings.get("thinking"):
        return settings.get("anthropic_thinking")
    if request.model.profile.get("anthropic_supports_adaptive_thinking"):
        return None
    return {"type": "enabled", "budget_tokens": ANTHROPIC_THINKING_BUDGET_MAP[settings["thinking"]]}
