"""Copying, validation and serialization of caller-supplied JSON values."""

import json
from collections.abc import Callable, Mapping
from datetime import date
from typing import Any

from ctxladder.core.errors import InputError
from ctxladder.core.text import replace_lone_surrogates

Json = dict[str, Any]
MAX_NESTING_DEPTH = 100
_TYPE_DESCRIPTIONS: dict[type, str] = {dict: "an object", list: "a list", str: "text"}


def copy_json(value: Any, json_path: str) -> Any:
    """Return a deep copy of `value` in built-in JSON types.

    SDK objects become the dicts that the SDK would send. Raises `InputError`, naming `json_path`,
    if `value` is not serializable or is nested too deeply.
    """
    try:
        return _copy_value(value, str.__str__, MAX_NESTING_DEPTH)
    except InputError as error:
        raise InputError(f"{json_path} {error}") from None


def sanitize_json(value: Any) -> Any:
    """Return a deep copy of the JSON `value` with unpaired surrogates replaced."""
    return _copy_value(value, _replace_unpaired_surrogates, MAX_NESTING_DEPTH)


def dump_json(value: Any) -> str:
    """Serialize `value` as JSON without escaping non-ASCII characters."""
    return json.dumps(value, ensure_ascii=False)


def require_type(value: Any, expected_type: type, json_path: str) -> Any:
    """Return `value`; raise `InputError`, naming `json_path`, if it is not an `expected_type`."""
    if not isinstance(value, expected_type):
        description = _TYPE_DESCRIPTIONS[expected_type]
        raise InputError(f"{json_path} must be {description}, but is {_describe_value(value)}")
    return value


def _describe_value(value: Any) -> str:
    """Describe `value` without quoting strings: errors may be logged and text may be secret."""
    return (
        "missing" if value is None else _TYPE_DESCRIPTIONS.get(type(value)) or dump_json(value)[:40]
    )


def _replace_unpaired_surrogates(text: str) -> str:
    """Return well-formed text; the same object if already valid, so it is not stored twice."""
    sanitized = replace_lone_surrogates(text)
    return text if sanitized == text else sanitized


def _copy_value(value: Any, convert_text: Callable[[str], str], remaining_depth: int) -> Any:
    if isinstance(value, str):
        return convert_text(value)
    if value is None or isinstance(value, int | float):
        return value
    if not remaining_depth:
        raise InputError(f"is nested more than {MAX_NESTING_DEPTH} levels deep")
    if isinstance(value, dict | Mapping):
        return {
            convert_text(str(key)): _copy_value(item, convert_text, remaining_depth - 1)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_copy_value(item, convert_text, remaining_depth - 1) for item in value]
    if isinstance(value, date):
        return value.isoformat()
    if hasattr(value, "model_dump"):
        dumped = value.model_dump(mode="json", by_alias=True, exclude_unset=True)
        return _copy_value(dumped, convert_text, remaining_depth - 1)
    raise InputError(f"contains a {type(value).__name__} value, which is not JSON-serializable")
