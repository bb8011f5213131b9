"""Read and change a chat model's request settings, whose names differ between providers."""

from collections.abc import Sequence
from typing import Any

from langchain.agents.middleware import ModelRequest
from langchain.agents.structured_output import ToolStrategy
from langchain.chat_models.base import _ConfigurableModel
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable, RunnableBinding, RunnableWithFallbacks
from langchain_core.utils.function_calling import convert_to_openai_tool

from ctxladder.formats.json_values import Json
from ctxladder.formats.request import read_reply_limit

_MODEL_NAME_FIELDS = ("model_name", "model", "model_id")
_REPLY_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "num_predict")
_PASSTHROUGH_FIELDS = ("model_kwargs", "extra_body")  # sent to the provider verbatim
_SERVER_HISTORY_FIELDS = ("use_previous_response_id", "conversation")


class SchemaCache:
    """Caches the tool schemas of the last request, because converting a tool is slow."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[object, object]] = {}  # (source, schema) by id(source)

    def list_schemas(self, request: ModelRequest[Any]) -> list[object]:
        """Return the schemas of the request's tools and of its response format."""
        sources: list[Any] = [*request.tools, *filter(None, [request.response_format])]
        cached = self._entries
        entries = {id(s): cached.get(id(s)) or (s, _convert_to_schema(s)) for s in sources}
        self._entries = entries
        return [schema for _, schema in entries.values()]


def _convert_to_schema(source: Any) -> object:
    if isinstance(source, dict):
        return source
    if hasattr(source, "tool_call_schema"):
        is_deferred = (source.extras or {}).get("defer_loading")
        return convert_to_openai_tool(source) | ({"defer_loading": True} if is_deferred else {})
    if callable(source):
        return convert_to_openai_tool(source)
    return [spec.json_schema for spec in ToolStrategy(source.schema).schema_specs]


def resolve_model(request: ModelRequest[Any]) -> ModelRequest[Any]:
    """Return `request` with the model that the run's config selects; a summary has no config."""
    model: Any = request.model
    if isinstance(model, _ConfigurableModel):
        model = model._model()
    return request if model is request.model else request.override(model=model)


def find_server_history_setting(request: ModelRequest[Any]) -> str | None:
    """Return the name of a setting that makes the provider store the history, or None."""
    return next(filter(_merge_settings(request).get, _SERVER_HISTORY_FIELDS), None)


def read_request_fields(request: ModelRequest[Any]) -> Json:
    """Return the model's name, reply limit and thinking settings as chat request fields."""
    settings = _merge_settings(request)
    fields = {
        "model": _find_first_value(settings, _MODEL_NAME_FIELDS, str),
        "max_tokens": _find_first_value(settings, _REPLY_LIMIT_FIELDS, int),
        "thinking": _find_first_value(settings, ["thinking"], dict),
        "reasoning_effort": _find_first_value(settings, ["reasoning_effort"], str),
    }
    return {name: value for name, value in fields.items() if value}


def read_window_tokens(request: ModelRequest[Any]) -> int:
    """Return the model's window, or 0 if it is unknown. Ollama's is the request's `num_ctx`."""
    settings = _merge_settings(request) | dict(_unwrap_model(request.model).profile or {})
    return _find_first_value(settings, ["num_ctx", "max_input_tokens"], int) or 0


def apply_request_fields(request: ModelRequest[Any], fields: Json) -> ModelRequest[Any]:
    """Return `request` with a model copy that has the reply limit and thinking of `fields`."""
    update: Json = {}
    if limit := read_reply_limit(fields):
        update |= dict.fromkeys(_REPLY_LIMIT_FIELDS, limit)
    if "thinking" in fields:
        update["thinking"] = fields["thinking"]
    settings = request.model_settings | _select_changes(request.model_settings, update)
    return request.override(model=_copy_model(request.model, update), model_settings=settings)


def _copy_model(model: Any, update: Json) -> Any:
    attributes = vars(model)
    if isinstance(model, RunnableBinding):
        changes = {"bound": _copy_model(model.bound, update)}
        changes["kwargs"] = attributes["kwargs"] | _select_changes(attributes["kwargs"], update)
    elif isinstance(model, RunnableWithFallbacks):
        changes = {"runnable": _copy_model(model.runnable, update)}
        changes["fallbacks"] = [_copy_model(fallback, update) for fallback in model.fallbacks]
    else:
        changes = _select_changes(attributes, update)
        if update.get("thinking") and "thinking" not in attributes and "extra_body" in attributes:
            body = changes.get("extra_body") or {}
            changes["extra_body"] = body | {"thinking": update["thinking"]}
    return model.model_copy(update=changes)


def _select_changes(attributes: Json, update: Json) -> Json:
    """Return the items of `update` that `attributes` already has, also in passthrough fields."""
    changes = {name: value for name, value in update.items() if name in attributes}
    for name in filter(attributes.get, _PASSTHROUGH_FIELDS):
        merged_fields = attributes[name] | _select_changes(attributes[name], update)
        changes[name] = {
            field: value for field, value in merged_fields.items() if value is not None
        }
    return changes


def bind_summary_model(
    request: ModelRequest[Any], fields: Json, summarizer: BaseChatModel | None
) -> Runnable[Any, AIMessage]:
    """Return the model for a summary, bound to the request's tools so that the cache is hit.

    A separate `summarizer` gets neither the provider's built-in tools nor the thinking settings.
    """
    fields = {"thinking": None} | fields
    if summarizer:
        del fields["thinking"]
        tools: list[Any] = [tool for tool in request.tools if not isinstance(tool, dict)]
        request = request.override(model=summarizer, model_settings={}, tools=tools)
    request = apply_request_fields(request, fields)
    if request.tools:
        return request.model.bind_tools(request.tools, **request.model_settings)
    return request.model.bind(**request.model_settings)


def _unwrap_model(model: Any) -> Any:
    """Return the chat model inside `with_config`, `bind` or `with_fallbacks`."""
    if isinstance(model, RunnableBinding):
        return _unwrap_model(model.bound)
    return _unwrap_model(model.runnable) if isinstance(model, RunnableWithFallbacks) else model


def _merge_settings(request: ModelRequest[Any]) -> Json:
    settings: Json = vars(_unwrap_model(request.model)) | request.model_settings
    for name in _PASSTHROUGH_FIELDS:
        settings |= settings.get(name) or {}
    return settings


def _find_first_value(values: Json, names: Sequence[str], value_type: type) -> Any:
    return next((value for value in map(values.get, names) if isinstance(value, value_type)), None)
