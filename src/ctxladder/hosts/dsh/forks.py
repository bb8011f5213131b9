"""Finding the session that a fork came from, also when dsh's header does not name it.

A fork's log starts with copies of its parent's events, which keep their message ids. Each session
stores two host keys: the id of its first message, which it shares with all its relatives, and the
id of the first message that it did not inherit. Forgetting a session leaves a tombstone on both.
"""

from ctxladder.api.host import MESSAGE_ID_KEY, SessionStore
from ctxladder.core.text import replace_lone_surrogates
from ctxladder.formats.json_values import Json
from ctxladder.hosts.dsh.event_log import EventLog


def get_header_parent(header: Json) -> str | None:
    """Return the parent that a fork's `header` names. A sub-agent has one but is not seeded."""
    parent = header.get("parentSession") if header.get("isSeeded") else None
    return replace_lone_surrogates(parent) if parent else None


def store_message_ids(store: SessionStore, name: str, log: EventLog) -> None:
    """Store the host keys by which forks find the session `name`."""
    if first_id := next(iter(log.inherited_ids), log.first_own_id):
        store.add_host_key(name, MESSAGE_ID_KEY, first_id)
    if log.first_own_id:
        store.add_host_key(name, MESSAGE_ID_KEY, _format_origin_key(log.first_own_id))


def find_parent_by_ids(store: SessionStore, name: str, log: EventLog) -> str | None:
    """Return the archived session that the session `name` inherited its messages from."""
    if not log.inherited_ids:
        return None
    prefix_hashes = list(map(log.originals.get_prefix_hash, range(len(log.originals))))
    return store.find_fork_parent(name, log.inherited_ids[0], prefix_hashes)


def find_parent_tombstone(store: SessionStore, name: str, header: Json, log: EventLog) -> float:
    """Return the Unix time at which the parent was forgotten, if that preceded the fork; or 0."""
    if parent := get_header_parent(header):
        deleted_at = store.get_tombstone_time(parent)
    else:
        deleted_at = _find_origin_tombstone(store, name, log)
    return deleted_at if 1000 * deleted_at < log.created_at_ms else 0


def _find_origin_tombstone(store: SessionStore, name: str, log: EventLog) -> float:
    """Return the tombstone time of the newest known session that wrote an inherited message.

    The shared key would not do: it has a tombstone once any relative has been forgotten.
    """
    for key in map(_format_origin_key, reversed(log.inherited_ids)):
        if (deleted_at := store.get_tombstone_time(key)) or store.find_fork_parent(name, key, ()):
            return deleted_at
    return 0


def _format_origin_key(message_id: str) -> str:
    return f"origin:{message_id}"
