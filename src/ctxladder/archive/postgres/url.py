"""Parsing `archive_url`. No error quotes it, because any part of it may be the password."""

import re

from psycopg import Error
from psycopg.conninfo import conninfo_to_dict

from ctxladder.core.errors import SettingsError

# libpq ends the password at the first "@" or "/", and its errors would quote the rest of it.
_UNAMBIGUOUS_URL = re.compile(r"postgres(?:ql)?://(?:[^@/?\0]*@)?[^@\0]*")
_DEFAULT_PARAMETERS = {
    "fallback_application_name": "ctxladder",
    "connect_timeout": "5",
    # Detect a host that has disappeared in about 20 seconds, not in hours.
    "keepalives_idle": "10",
    "keepalives_interval": "3",
    "keepalives_count": "3",
    "tcp_user_timeout": "20000",
}


def parse_url(url: str) -> dict[str, str]:
    """Return libpq's connection parameters for `url`, or raise `SettingsError`."""
    try:
        parameters = conninfo_to_dict(url) if _UNAMBIGUOUS_URL.fullmatch(url) else None
    except (Error, UnicodeError):
        parameters = None
    if parameters is None or not re.fullmatch(r"[0-9,]*", str(parameters.get("port", ""))):
        raise SettingsError(
            "archive_url",
            "must have the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with any of"
            " @ / ? & % and spaces in USER and PASSWORD percent-encoded",
        )
    given = {name: str(value) for name, value in parameters.items()}
    return _DEFAULT_PARAMETERS | given | {"client_encoding": "UTF8"}


def format_location(parameters: dict[str, str]) -> str:
    """Return a URL that names only the host, the port and the database."""
    port = f":{parameters['port']}" if "port" in parameters else ""
    return f"postgresql://{parameters.get('host', '')}{port}/{parameters.get('dbname', '')}"
