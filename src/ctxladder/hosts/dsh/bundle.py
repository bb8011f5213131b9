"""The files of the bundle that dsh loads. Nothing is built: scripts are copied, or joined."""

import json
from importlib import metadata
from pathlib import Path

from ctxladder.api.host import list_archive_tools
from ctxladder.core.settings import Settings
from ctxladder.formats.json_values import Json
from ctxladder.formats.logs.dsh import LOG_FORMAT_VERSION
from ctxladder.hosts.dsh.config import ARCHIVE_VARIABLE, build_config_schema
from ctxladder.hosts.dsh.words import LANGUAGES, load_strings

NAME = "ctxladder"
TESTED_HOST_VERSION = "0.2.1-rc.2"
# The others must pass js/host/host-check.js. In 0.4, dsh itself decides when to compact.
HOST_VERSIONS = f">={TESTED_HOST_VERSION} <0.4.0-0"
_HOST_PACKAGES = (
    "cordis",
    "dsh-compaction",
    "dsh-llm",
    "dsh-session-persistence-jsonl",
    "dsh-system-prompt",
    "schemastery",
)
_SCRIPTS_DIRECTORY = Path(__file__).with_name("js")


def get_version() -> str:
    return metadata.version(NAME)


def build_bundle_files(python: str) -> dict[str, bytes]:
    """Return the contents by relative path. `python` is the interpreter that runs the child."""
    files = {
        "package.json": _encode_json(_build_manifest()),
        "cordis.patch.yml": f"- insert:\n    - id: {NAME}\n      name: {NAME}\n",
        "generated.json": _encode_json(_build_host_data(python)),
        "icon.svg": _read_text(_SCRIPTS_DIRECTORY / "icon.svg"),
        "client.js": _build_client_script(),
    }
    files |= {
        f"locale/{language}.json": _encode_json({"meta": load_strings(language)["card"]})
        for language in LANGUAGES
    }
    files |= {
        f"host/{path.name}": _read_text(path)
        for path in sorted(_SCRIPTS_DIRECTORY.glob("host/*.js"))
    }
    return {path: text.encode() for path, text in files.items()}


def _build_manifest() -> Json:
    peer_packages = [f"@deepseek-ai/{package}" for package in _HOST_PACKAGES]
    return {
        "name": NAME,
        "version": get_version(),
        "description": load_strings("en")["card"]["description"],
        "license": "MIT",
        "type": "module",
        "icon": "./icon.svg",
        "exports": {
            ".": "./host/index.js",
            "./client": "./client.js",
            "./probe": "./host/probe.js",
            "./package.json": "./package.json",
            "./locale/*.json": "./locale/*.json",
        },
        "dsh": {"bundle": {"patch": "./cordis.patch.yml"}, "client": {"platform": "web"}},
        "engines": {"dsh": HOST_VERSIONS},
        "peerDependencies": dict.fromkeys(peer_packages, "*"),
        "peerDependenciesMeta": {package: {"optional": True} for package in peer_packages},
    }


def _build_host_data(python: str) -> Json:
    return {
        "version": get_version(),
        "python": python,
        "testedHostVersion": TESTED_HOST_VERSION,
        "logVersion": LOG_FORMAT_VERSION,
        "archiveVariable": ARCHIVE_VARIABLE,
        "fields": build_config_schema(),
        "tools": list(map(vars, list_archive_tools(Settings()))),
        "crossSessionTools": list(
            map(vars, list_archive_tools(Settings(search_other_sessions=True)))
        ),
        "words": {language: load_strings(language)["host"] for language in LANGUAGES},
    }


def _build_client_script() -> str:
    """Join the client's files into one function body, since dsh loads one classic script."""
    page_strings = {language: load_strings(language)["page"] for language in LANGUAGES}
    constants = {
        "NAME": NAME,
        "FIELDS": build_config_schema(),
        "WORDS": page_strings,
        "STYLE": _read_text(_SCRIPTS_DIRECTORY / "client.css"),
    }
    parts = [f"const {name} = {json.dumps(value)}" for name, value in constants.items()]
    base_script = _SCRIPTS_DIRECTORY / "client" / "base.js"
    parts += map(
        _read_text,
        [base_script, *sorted(set(_SCRIPTS_DIRECTORY.glob("client/*.js")) - {base_script})],
    )
    body = "\n;\n".join([*parts, "return plugin"])
    return f"window.__ModuleLoader__.load({{ id: '{NAME}', factory(require) {{\n{body}\n}} }})\n"


def _read_text(path: Path) -> str:
    return path.read_text("utf-8")


def _encode_json(value: Json) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"
