"""A session's part of the archive: search, read, export, pin and forget."""

import threading
from collections.abc import Iterator, Mapping
from typing import Any

from ctxladder.archive.base import SessionRecord
from ctxladder.archive.branch import Branch, iterate_messages
from ctxladder.core.errors import ArchiveError, InputError, LadderError
from ctxladder.core.excerpts import Excerpt, format_excerpts
from ctxladder.core.localization import PromptFormatter, detect_text_language
from ctxladder.core.messages import parse_reference
from ctxladder.core.pins import Pin
from ctxladder.core.redaction import redact_text
from ctxladder.core.report import Loss
from ctxladder.core.settings import Settings
from ctxladder.core.text import replace_lone_surrogates
from ctxladder.core.tokens import estimate_tokens
from ctxladder.engine import deletion, losses
from ctxladder.engine.deletion import DeletionReport
from ctxladder.engine.lineage import open_session
from ctxladder.engine.redactor import load_fingerprints
from ctxladder.engine.state import SessionState
from ctxladder.formats.api_formats import ApiName
from ctxladder.formats.json_values import Json
from ctxladder.recall import lookup
from ctxladder.recall import tools as archive_tools
from ctxladder.recall.hits import split_session_reference
from ctxladder.recall.other_sessions import OtherSessions
from ctxladder.recall.retrieval import retrieve_excerpts


class SessionArchive:
    """The archived messages of one session, along the branch that it currently follows.

    A reference is `#12` or a range such as `#12-#30`; the first message after the system prompt
    is `#1`. A method raises `InputError` for a bad argument or a session that is not in the
    archive, and `ArchiveError` if the archive cannot be used.
    """

    def __init__(
        self, settings: Settings, state: SessionState, fixed_record: SessionRecord | None = None
    ) -> None:
        """With `fixed_record`, reading stops at its head, whatever the session does later."""
        self.name = state.identity.name
        self._settings = settings
        self._state = state
        self._archive = state.archive
        self._fixed_record = fixed_record
        self._lock = threading.RLock()

    def recall(self, question: str) -> str:
        """Return the originals most relevant to `question`, formatted for a model.

        The result has at most `recall_max_bytes`, and is "" if nothing matches.
        """
        excerpts = self.excerpts(question)
        return (
            format_excerpts(excerpts, PromptFormatter(detect_text_language(question)))
            if excerpts
            else ""
        )

    def search(self, query: str, *, exact: bool = False) -> str:
        """Return what `recall` does; or with `exact`, the verbatim occurrences of `query`."""
        if not exact:
            return self.recall(query)
        excerpts, max_bytes = self.excerpts(query, exact=True), self._settings.recall_max_bytes
        return lookup.format_within_limit(
            excerpts, max_bytes, PromptFormatter(detect_text_language(query))
        )

    def excerpts(self, query: str, *, exact: bool = False) -> list[Excerpt]:
        """Return what `search` finds as values: best first, or with `exact` newest first."""
        if not isinstance(query, str):
            raise InputError(f"a query must be text, not {type(query).__name__}")
        with self._lock:
            if not self._settings.archive_recall or not self._archive.load_session(self.name):
                return []
            branch, max_bytes = self._load_branch(), self._settings.recall_max_bytes
            if exact:
                return lookup.find_exact_matches(branch, query)
            return retrieve_excerpts(
                branch, query, max_bytes, PromptFormatter(detect_text_language(query))
            )

    def read(self, reference: str, offset: int = 0) -> str:
        """Return one page of the messages at `reference`, from the character `offset` on.

        If there is more, the page ends with the reference and offset of the next one.
        """
        with self._lock:
            return lookup.read_page(self._load_branch(), reference, offset, PromptFormatter())

    def read_originals(self, reference: str) -> list[Excerpt]:
        """Return the whole text of the messages at `reference`, one excerpt for each part."""
        with self._lock:
            return lookup.read_whole_messages(self._load_branch(), reference)

    def tools(self, api: ApiName = "openai") -> list[Json]:
        """Return the archive tools for `api`: "openai" (Chat), "responses" or "anthropic"."""
        enabled_tools = archive_tools.list_enabled_tools(self._settings)
        return [tool.build_definition(api) for tool in enabled_tools]

    def call_tool(self, name: str, arguments: str | Mapping[str, Any]) -> str:
        """Run the archive tool `name` with `arguments`, a mapping or JSON, and return its result.

        An error is returned as text for the model, and not raised.
        """
        try:
            match archive_tools.parse_tool_arguments(name, arguments):
                case archive_tools.SearchArguments(query, exact):
                    results = (
                        self.search(query, exact=bool(exact)),
                        self._search_others(query, bool(exact)),
                    )
                    return "\n".join(filter(None, results)) or PromptFormatter().format_phrase(
                        "no_match"
                    )
                case archive_tools.ReadArguments(reference, offset):
                    target = split_session_reference(str(reference))
                    if target and (others := self._open_other_sessions()):
                        return others.read_page(*target, offset or 0, PromptFormatter())
                    return self.read(str(reference), offset or 0)
        except LadderError as error:
            return f"{archive_tools.ERROR_PREFIX}{error}"

    def export(self, reference: str = "", *, all_branches: bool = False) -> list[Json]:
        """Return the originals at `reference`, or all, exactly as they were given.

        `all_branches` includes those that an edit or a retry left behind, in order of arrival.
        """
        with self._lock:
            return list(self.iterate_export(reference, all_branches=all_branches))

    def iterate_export(self, reference: str = "", *, all_branches: bool = False) -> Iterator[Json]:
        """Yield what `export` returns, reading one batch at a time."""
        session_id, hashes = self._list_hashes(reference, all_branches)
        return (stored.raw for stored in iterate_messages(self._archive, session_id, hashes))

    def salvage(self) -> list[Json | None]:
        """Return what `export` does, with None for each message that is damaged."""
        with self._lock:
            return list(self.iterate_salvage())

    def iterate_salvage(self) -> Iterator[Json | None]:
        """Yield what `salvage` returns, one message at a time."""
        session_id, hashes = self._list_hashes("", all_branches=False)

        def read_if_intact(prefix_hash: bytes) -> Json | None:
            try:
                messages = self._archive.read_messages(session_id, [prefix_hash])
            except ArchiveError:
                return None
            return messages[0].raw if messages else None

        return map(read_if_intact, hashes)

    def inspect(self) -> list[Loss]:
        """Return each compaction on this branch, with what it took out of view."""
        with self._lock:
            return losses.compute_losses(self._load_branch())

    def inspect_compaction(self, compaction_time: float) -> Loss | None:
        """Return the item of `inspect` whose report has `compaction_time`, or None."""
        with self._lock:
            return losses.compute_loss(self._load_branch(), compaction_time)

    def pin(self, text: str = "", *, message: str | None = None) -> int:
        """Keep `text`, or the one message at the reference `message`, in view until `unpin`.

        Returns the pin's id. Raises `InputError` if it is empty or over `max_summary_tokens`.
        """
        text = replace_lone_surrogates(text).strip()
        if text[:1] == "#" and text[1:].isdecimal():
            message = text
        if message is not None:
            return self._pin_message(message, is_temporary=False)
        self._check_pin_size(text)
        archive = self._archive
        with self._lock:
            open_session(archive, self._state.identity)
            with archive.create_transaction(is_durable=True):
                record = self._state.require_record()
                fingerprints = load_fingerprints(archive, record)
                text, index = redact_text(text, fingerprints), record.message_count - 1
                return archive.add_pin(record.id, record.head_hash, index, text, False)

    def pins(self) -> list[Pin]:
        """Return the text pins, and the message pins on this branch."""
        with self._lock:
            if not self._archive.load_session(self.name):
                return []
            branch = self._load_branch()
            return self._archive.list_pins(branch.session_id, branch.prefix_hashes)

    def read_pin_text(self, pin: Pin) -> str:
        """Return the text of `pin`, or of the message that it refers to."""
        if pin.reference is None:
            return pin.text
        return "\n".join(excerpt.text for excerpt in self.read_originals(pin.reference))

    def unpin(self, pin: int) -> None:
        """Remove the pin with the id `pin`, or raise `InputError` if there is none.

        Text leaves the request at the next step, and a message at the next compaction.
        """
        if not self._archive.remove_pin(self._state.require_record().id, pin):
            raise InputError(f"the session has no pin {pin}")

    def forget(
        self, reference: str | None = None, *, text: str | None = None, dry_run: bool = False
    ) -> DeletionReport:
        """Permanently remove the messages at `reference`, or every occurrence of `text`.

        Both apply to this session and its forks, and to history that is sent again. With neither,
        this deletes the session. Returns what was removed, and what may still quote it.
        `dry_run` returns the same report and changes nothing.
        """
        if reference is not None and text is not None:
            raise InputError("give either a reference or text to forget, not both")
        with self._lock:
            self._state.require_record()
            if text is not None:
                return deletion.forget_text(self._archive, self.name, text, dry_run)
            if reference is not None:
                return deletion.forget_messages(self._archive, self.name, [reference], dry_run)
            return deletion.forget_session(self._archive, self.name, dry_run)

    def _open_other_sessions(self) -> OtherSessions | None:
        """Return None unless `search_other_sessions` is on and this session is stored."""
        settings = self._settings
        if not (settings.search_other_sessions and settings.archive_recall):
            return None
        if not self._archive.load_session(self.name):
            return None
        record = self._state.require_record()
        is_replaced = self._fixed_record and self._fixed_record.id != record.id
        return (
            None
            if is_replaced
            else OtherSessions(self._archive, record, load_fingerprints(self._archive, record))
        )

    def _search_others(self, query: str, is_exact: bool) -> str:
        if not (others := self._open_other_sessions()):
            return ""
        formatter = PromptFormatter(detect_text_language(query))
        return others.search_sessions(query, is_exact, self._settings.recall_max_bytes, formatter)

    def _load_branch(self) -> Branch:
        record = self._state.require_record()
        if self._fixed_record and self._fixed_record.id != record.id:
            raise InputError("the session that this handle opened has been forgotten")
        return self._state.load_branch(self._fixed_record or record)

    def _list_hashes(self, reference: str, all_branches: bool) -> tuple[int, list[bytes]]:
        """Return the session's id and a copy of the hashes, to be read without the lock."""
        with self._lock:
            branch = self._load_branch()
            if all_branches:
                return branch.session_id, self._archive.list_hashes(branch.session_id, "time")
            count = len(branch.prefix_hashes)
            indexes = parse_reference(reference, count) if reference else range(count)
            return branch.session_id, list(branch.prefix_hashes[indexes.start : indexes.stop])

    def _pin_message(self, reference: str, is_temporary: bool) -> int:
        with self._lock:
            branch = self._load_branch()
            index, *other_indexes = parse_reference(reference, len(branch.prefix_hashes))
            if other_indexes:
                raise InputError("pin one message at a time")
            self._check_pin_size("".join(each.text for each in self.read_originals(reference)))
            prefix_hash = branch.prefix_hashes[index]
            return self._archive.add_pin(branch.session_id, prefix_hash, index, None, is_temporary)

    def _check_pin_size(self, text: str) -> None:
        tokens, max_tokens = estimate_tokens(text), self._settings.max_summary_tokens
        if not 0 < tokens <= max_tokens:
            raise InputError(
                f"a pin takes from 1 to {max_tokens:,} tokens, and this has {tokens:,}"
            )
