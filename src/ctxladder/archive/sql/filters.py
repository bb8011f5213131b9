"""The SQL condition for a `SessionFilter`."""

from ctxladder.archive.base import SessionFilter


def build_session_condition(session_filter: SessionFilter) -> tuple[str, list[object]]:
    """Return a condition on the table `sessions`, and its parameters."""
    comparisons = {
        "sessions.name = ?": session_filter.name,
        "sessions.id != ?": session_filter.excluded_id,
        "sessions.updated >= ?": session_filter.since,
        "sessions.updated < ?": session_filter.before,
    }
    values = {condition: value for condition, value in comparisons.items() if value is not None}
    conditions, parameters = list(values), list[object](values.values())
    if (owners := session_filter.owners) is not None:
        conditions.append(
            f"sessions.owner IN ({', '.join('?' * len(owners))})" if owners else "FALSE"
        )
        parameters += owners
    return " AND ".join(conditions) or "TRUE", parameters
