"""`search` and `recall` over many sessions."""

from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import Any, Literal

import click

from ctxladder.api.catalog import SearchHit, SessionCatalog, SessionFilter
from ctxladder.cli.listings import (
    NO_MATCH_MESSAGE,
    print_excerpt,
    print_json,
    print_recalled_text,
    serialize_excerpt,
)
from ctxladder.cli.progress import track_progress
from ctxladder.cli.runtime import open_archive, require_session
from ctxladder.cli.selection import resolve_owners
from ctxladder.core.text import truncate_to_line


def search_archive(
    query: str,
    session_name: str | None,
    owner_values: Sequence[str],
    since: float | None,
    settings: dict[str, Any],
    output_format: Literal["text", "json", "recalled"],
    is_exact: bool = False,
) -> None:
    """Print the hits for `query`, each with its session."""
    with open_archive(settings) as ladder:
        catalog = ladder.store.catalog
        if session_name is not None:
            require_session(ladder, session_name)
        session_filter = SessionFilter(session_name, resolve_owners(catalog, owner_values), since)
        if is_exact:
            hits: Iterable[SearchHit] = catalog.iterate_exact_hits(query, session_filter)
        else:
            max_bytes = ladder.settings.recall_max_bytes
            tracker = partial(track_progress, description="Indexing")
            hits = catalog.search_sessions(query, session_filter, max_bytes, tracker)
        if output_format == "recalled":
            print_recalled_text(catalog.format_recall(query, list(hits)))
        else:
            _print_hits(catalog, hits, output_format == "json")


def _print_hits(catalog: SessionCatalog, hits: Iterable[SearchHit], as_json: bool) -> None:
    read_title = cache(catalog.read_title)
    if as_json:
        print_json(
            [
                {"session": hit.session, "title": read_title(hit.session)}
                | serialize_excerpt(hit.excerpt)
                for hit in hits
            ]
        )
        return
    previous_name = None
    for hit in hits:
        if hit.session != previous_name:
            click.secho(truncate_to_line(hit.session, 200), fg="cyan", nl=False)
            click.secho(f"  {truncate_to_line(read_title(hit.session), 70)}".rstrip(), dim=True)
            previous_name = hit.session
        print_excerpt(hit.excerpt)
    if previous_name is None:
        click.echo(NO_MATCH_MESSAGE, err=True)
