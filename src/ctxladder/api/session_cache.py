"""Keeping recently used sessions in memory."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from cachetools import LRUCache

_T = TypeVar("_T")


class SessionCache(Generic[_T]):
    """Holds the `capacity` most recently used values, and finds any other that is still in use.

    So there is never more than one value for a name. It is safe to share between threads.
    """

    def __init__(self, capacity: int, on_evict: Callable[[_T], None] | None = None) -> None:
        """`on_evict` is called, without any lock, for each value that leaves the recent ones."""
        self._recent: LRUCache[str, _T] = LRUCache(capacity)
        self._live: WeakValueDictionary[str, _T] = WeakValueDictionary()
        self._on_evict = on_evict
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._recent)

    def get_or_create(self, name: str, create_value: Callable[[], _T]) -> _T:
        """Return the value for `name`, calling `create_value` under the lock if there is none."""
        with self._lock:
            value = self._live.pop(name, None) or create_value()
            is_full = name not in self._recent and len(self._recent) >= self._recent.maxsize
            evicted = self._recent.popitem()[1] if is_full else None
            self._recent[name] = self._live[name] = value
        if evicted and self._on_evict:
            self._on_evict(evicted)
        return value

    def remove(self, name: str) -> _T | None:
        """Remove and return the value for `name`, without calling `on_evict`."""
        with self._lock:
            self._recent.pop(name, None)
            return self._live.pop(name, None)

    def list_values(self) -> list[_T]:
        """Return all live values, the least recently used first."""
        with self._lock:
            return list(self._live.values())
