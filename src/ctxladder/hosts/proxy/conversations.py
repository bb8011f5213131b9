"""Finding a request's session, running its step, and caching the recent sessions.

This code runs on worker threads and must not block them on another request or on the network.
A function that may have to wait is a `Resumable`: it yields what the event loop is to await.
"""

import math
import secrets
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias, TypeVar

from cachetools import LRUCache, cached

from ctxladder.api.host import (
    THREAD_KEY,
    CircuitBreaker,
    HostSession,
    OmissionError,
    PendingStep,
    SessionCache,
    SessionIdentity,
    SessionStore,
    StepInput,
    StepOptions,
    StepResult,
    Summarizer,
    Usage,
    await_future,
    format_owner_name,
    format_thread_key,
)
from ctxladder.core.errors import InputError
from ctxladder.core.settings import Settings
from ctxladder.core.view import View
from ctxladder.formats.api_formats import ApiFormat
from ctxladder.formats.request_frame import RequestFrame
from ctxladder.hosts.proxy.auth import Client
from ctxladder.hosts.proxy.metrics import logger
from ctxladder.hosts.proxy.reader import ConversationRequest, read_request
from ctxladder.hosts.proxy.request_cache import RequestHashChain

_T = TypeVar("_T")
Wait: TypeAlias = Callable[[], Awaitable[None]]
Resumable: TypeAlias = Generator[Wait, None, _T]

MAX_CACHED_CONVERSATIONS = 384
MAX_CACHED_OWNERS = 4096
ANONYMOUS_NAME_PREFIX = "auto-"

# Estimates of a conversation's memory, in bytes.
MEMORY_PER_VISIBLE_BYTE = 6  # its text as Python strings, raw and parsed
MEMORY_PER_MESSAGE = 250  # prefix hashes
EXTRACTION_MEMORY_PER_BYTE, MAX_EXTRACTION_MEMORY = 2, 20 << 20
MEMORY_AFTER_EVICTION = 100_000  # mostly a pending summary and its view


@dataclass(frozen=True)
class Owner:
    hash_seed: bytes
    breaker: CircuitBreaker

    @property
    def name(self) -> str:
        """The owner in the archive, which is also the suffix of its sessions' names."""
        return format_owner_name(self.hash_seed)


@dataclass(frozen=True)
class ProxyRequest:
    """A client's request, with all that a step needs."""

    content: ConversationRequest
    window_tokens: int  # as the upstream lists it, or 0
    summarizer: Summarizer | None
    upstream_error: str  # with which the previous attempt was rejected, or empty


@dataclass(frozen=True)
class CompletedStep:
    session_name: str
    result: StepResult
    is_edited: bool  # the result's body differs from the request
    record_usage: Callable[[int], None]  # takes the prompt tokens that the upstream reports
    session: HostSession


class _QueueLock:
    """A first-in, first-out lock that any thread takes without blocking.

    An event loop's lock would cost each request a second thread switch, because its session is
    known only after a worker thread has parsed it.
    """

    def __init__(self) -> None:
        self._tickets: deque[Future[None]] = deque()  # the first is the holder's
        self._mutex = threading.Lock()

    @contextmanager
    def enqueue_ticket(self) -> Iterator[Future[None]]:
        """Yield a future that is done while the caller holds the lock."""
        ticket: Future[None] = Future()
        with self._mutex:
            self._tickets.append(ticket)
            self._grant_lock()
        try:
            yield ticket
        finally:
            with self._mutex:
                self._tickets.remove(ticket)
                self._grant_lock()

    def _grant_lock(self) -> None:
        if self._tickets and not self._tickets[0].done():
            self._tickets[0].set_result(None)


class _Conversation:
    """A session and its previous request. Hold `lock` to run a step or to evict messages."""

    def __init__(self, session: HostSession, owner_key: bytes, is_anonymous: bool) -> None:
        self.session = session
        self.owner_key = owner_key
        self.is_anonymous = is_anonymous
        self.lock = _QueueLock()
        self.chain = RequestHashChain()
        self.evictable_bytes = 0
        self._usage: Usage | None = None
        self._last_message_count = 0  # of the previous request
        self._is_shared = False  # another proxy may serve some of its requests
        self._origin = "", ""

    def run_step(self, request: ProxyRequest) -> Resumable[CompletedStep | None]:
        """Return None if compaction cannot fix `request.upstream_error`."""
        if request.upstream_error and not self.session.recover(request.upstream_error):
            return None
        usage = self._take_usage(request.content.chain)
        with suppress(OmissionError):
            view = self.session.get_cached_view(request.content.chain.prefix_hashes)
            return (yield from self._run_step_from_view(view, request, usage))
        return (yield from self._run_step_from_view(View(), request, usage))

    def evict_messages(self) -> None:
        """Free what the next request or the archive can restore. A pending summary is kept."""
        self.chain, self.evictable_bytes = RequestHashChain(), 0
        self.session.evict_messages()

    def _run_step_from_view(
        self, view: View, request: ProxyRequest, usage: Usage | None
    ) -> Resumable[CompletedStep]:
        """Run a step whose input omits the messages that `view` has compacted."""
        content, session = request.content, self.session
        parsed, frame = content.parsed, content.frame or RequestFrame()
        tail_start = content.chain.find_first_required_index(view)
        self.chain = chain = content.chain.resize_tail(tail_start, parsed)
        hashes = chain.prefix_hashes
        self.evictable_bytes = (
            MEMORY_PER_VISIBLE_BYTE * (parsed.byte_count - chain.omitted_bytes)
            + MEMORY_PER_MESSAGE * len(hashes)
            + min(EXTRACTION_MEMORY_PER_BYTE * parsed.byte_count, MAX_EXTRACTION_MEMORY)
        )
        messages = chain.build_engine_input(view.retained_indexes, parsed)
        fixed_messages = parsed.system_messages + frame.convert_prefix()
        body = parsed.fields | {"messages": fixed_messages + messages}
        boundary = frame.boundary if content.client.session_name else None
        options = StepOptions(
            window_tokens=request.window_tokens,
            external_compaction=session.record_client_compaction(boundary) if boundary else None,
            is_sent=not content.is_auxiliary,
            is_auxiliary=content.is_auxiliary,
            archive_tool_prefix=content.find_archive_tool_prefix(),
        )
        outcome = self.session.begin_step(StepInput(body, request.summarizer, usage, options))
        while isinstance(outcome, PendingStep):
            yield partial(await_future, outcome.future, outcome.timeout_seconds)
            outcome = self.session.finish_step(outcome)
        if not any(self._origin):
            self._origin = content.find_origin()
        session.record_origin(*self._origin)
        record_usage = partial(self._record_usage, *session.get_log_head())
        has_unread_text = frame.has_superseded_items and session.has_cached_deletions
        is_edited = outcome.body != body or content.is_redacted or has_unread_text
        return CompletedStep(session.name, outcome, is_edited, record_usage, session)

    def _record_usage(self, message_count: int, prefix_hash: bytes | None, tokens: int) -> None:
        previous, self._usage = self._usage, Usage(tokens, message_count, prefix_hash)
        if self._is_shared and self._usage != previous:
            self.session.share_usage(self._usage)

    def _take_usage(self, chain: RequestHashChain) -> Usage | None:
        """Return the usage of the last reply in `chain`, or else the last that this proxy read."""
        usage, self._usage = self._usage, None
        own_count, self._last_message_count = self._last_message_count, len(chain.prefix_hashes)
        if not chain.reply_indexes or own_count in (
            chain.reply_indexes[-1],
            self._last_message_count,
        ):
            return usage
        self._is_shared = True
        shared = self.session.load_shared_usage()
        return shared if shared and shared.message_count == chain.reply_indexes[-1] else usage


class ConversationRegistry:
    """The sessions of all owners. Eviction loses nothing that is not archived or resent."""

    def __init__(self, settings: Settings, store: SessionStore, max_cache_bytes: int) -> None:
        self._settings = settings
        self._store = store
        self._max_cache_bytes = max_cache_bytes
        self._cache = SessionCache(MAX_CACHED_CONVERSATIONS, self._unload_conversation)
        memoize = cached(LRUCache(MAX_CACHED_OWNERS), condition=threading.Condition())
        self._get_owner = memoize(self._create_owner)
        memoize = cached(LRUCache(MAX_CACHED_OWNERS), condition=threading.Condition())
        self._get_user_keys: Callable[[bytes, str], list[tuple[str, str]]] = memoize(
            store.create_owner_keys
        )
        self._thread_owners: LRUCache[str, bytes] = LRUCache(MAX_CACHED_CONVERSATIONS)
        self._thread_owners_lock: threading.Lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._cache)

    def read_request(
        self, client: Client, api_format: ApiFormat, data: bytes
    ) -> ConversationRequest:
        """Parse and hash the body `data`, reusing the work done for its owner's last requests."""
        chains = [
            conversation.chain
            for conversation in reversed(self._cache.list_values())
            if conversation.evictable_bytes and conversation.owner_key == client.owner_key
        ]
        hash_seed = self._get_owner(client.owner_key).hash_seed
        content = read_request(client, api_format, data, hash_seed, chains)
        if not (content.frame and content.frame.prefix):
            return content
        identity = self.create_identity(client, self.find_session_name(client, content.chain))
        prefix = self._store.redact_copies(identity, content.frame.prefix)
        is_redacted = prefix != content.frame.prefix
        frame = replace(content.frame, prefix=prefix)
        return replace(content, frame=frame, is_redacted=is_redacted)

    def run_step(self, request: ProxyRequest) -> Resumable[CompletedStep | None]:
        """Run a step in the request's session, after any earlier step of that session.

        Returns None if compaction cannot fix `request.upstream_error`.
        """
        client, chain = request.content.client, request.content.chain
        name = self.find_session_name(client, chain)
        self._log_owner_change(client)
        while True:
            conversation = self._open_conversation(client, name)
            try:
                with conversation.lock.enqueue_ticket() as ticket:
                    if not ticket.done():
                        yield partial(await_future, ticket, math.inf)
                    # A concurrent request may have extended the session with other messages.
                    is_match = not name or chain.starts_with(conversation.chain)
                    if is_match or name == (name := self.find_session_name(client, chain)):
                        return (yield from conversation.run_step(request))
            finally:
                self._trim_cache(conversation)

    def run_side_call(
        self, request: ProxyRequest, thread_client: Client
    ) -> Resumable[CompletedStep | None]:
        """Run a step that archives nothing, for a request beside the thread of `thread_client`."""
        identity = self.create_identity(request.content.client, None)
        source_name = self.find_session_name(thread_client)
        session = self._store.create_temporary_session(identity, self._settings, source_name)
        conversation = _Conversation(session, thread_client.owner_key, identity.is_anonymous)
        return (yield from conversation.run_step(request))

    def find_session_name(
        self, client: Client, chain: RequestHashChain | None = None
    ) -> str | None:
        """Return the session that `client` names or that `chain` continues, if there is one."""
        owner_name = self._get_owner(client.owner_key).name
        if client.session_name:
            return client.session_name.removesuffix(owner_name) + owner_name
        if not chain:
            return None
        hashes, reply_indexes = chain.prefix_hashes, chain.reply_indexes
        return self._store.find_continued_session(owner_name, hashes, reply_indexes)

    def create_identity(self, client: Client, name: str | None) -> SessionIdentity:
        """Return the identity of the session `name`, or of a new anonymous session."""
        owner = self._get_owner(client.owner_key)
        parent_name = client.thread.parent_name if client.is_named_by_thread else ""
        host_keys = (
            [(THREAD_KEY, format_thread_key(client.thread.name))] if client.thread.name else []
        )
        if client.user_name:
            host_keys += self._get_user_keys(client.credential_hash, client.user_name)
        return SessionIdentity(
            name or f"{ANONYMOUS_NAME_PREFIX}{secrets.token_hex(6)}{owner.name}",
            owner=owner.name,
            parent=parent_name + owner.name if parent_name else None,
            hash_seed=owner.hash_seed,
            # A client may copy a history to a new thread without naming its parent, so a thread
            # shares the deletions of its owner's anonymous sessions.
            is_anonymous=not client.explicit_name,
            host_keys=tuple(host_keys),
        )

    def has_cached_deletions(self, client: Client) -> bool:
        """Return whether a cached session that `client` may be using has forgotten anything."""
        return any(
            conversation.session.name == self.find_session_name(client)
            or (conversation.is_anonymous and not client.explicit_name)
            for conversation in self._cache.list_values()
            if conversation.owner_key == client.owner_key
            and conversation.session.has_cached_deletions
        )

    def cancel_summaries(self) -> None:
        for conversation in self._cache.list_values():
            conversation.session.close()

    def _create_owner(self, owner_key: bytes) -> Owner:
        return Owner(self._store.derive_owner_seed(owner_key), CircuitBreaker())

    def _log_owner_change(self, client: Client) -> None:
        """A thread id is no proof of ownership, so a refreshed token starts another session."""
        if not client.is_named_by_thread:
            return
        with self._thread_owners_lock:
            previous_key = self._thread_owners.get(client.thread.name, client.owner_key)
            self._thread_owners[client.thread.name] = client.owner_key
        if previous_key != client.owner_key:
            logger.warning(
                "%s has a new owner, so it gets a separate session without the pins and deletions"
                " of the last one; to follow a refreshed token, use --single-user",
                client.thread.name,
            )

    def _open_conversation(self, client: Client, name: str | None) -> _Conversation:
        identity = self.create_identity(client, name)
        breaker = self._get_owner(client.owner_key).breaker

        def create_conversation() -> _Conversation:
            session = self._store.create_session(
                identity, self._settings, breaker=breaker, has_handles=True
            )
            return _Conversation(session, client.owner_key, identity.is_anonymous)

        return self._cache.get_or_create(identity.name, create_conversation)

    def _trim_cache(self, newest: _Conversation) -> None:
        """Mark `newest` as most recently used, and evict others' messages to fit the limit."""
        self._cache.get_or_create(newest.session.name, lambda: newest)
        conversations = self._cache.list_values()
        used_bytes = sum(conversation.evictable_bytes for conversation in conversations)
        used_bytes += MEMORY_AFTER_EVICTION * len(self._cache)
        for conversation in conversations:
            if used_bytes <= self._max_cache_bytes:
                break
            if conversation.evictable_bytes and conversation is not newest:
                with conversation.lock.enqueue_ticket() as ticket:
                    if ticket.done():
                        used_bytes -= conversation.evictable_bytes
                        conversation.evict_messages()

    def _unload_conversation(self, conversation: _Conversation) -> None:
        with conversation.lock.enqueue_ticket() as ticket:
            if not ticket.done():
                return  # its step puts it back in the cache
            conversation.session.close()
            conversation.evict_messages()
            if not self._settings.archive_recall:  # the archive is in memory too
                with suppress(InputError):
                    conversation.session.forget()
