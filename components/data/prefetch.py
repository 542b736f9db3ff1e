"""Loading on background threads, ahead of need and within a budget of memory."""

import threading
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Prefetcher(Generic[K, V]):
    """It holds at most `budget` bytes, and a value for each thread and the caller. What is used makes room."""

    def __init__(self, load: Callable[[K], V], size: Callable[[V], int], budget: int, threads: int) -> None:
        self._load, self._size, self._budget, self._threads = load, size, budget, threads
        self._held: dict[K, tuple[V, int]] = {}
        """The one that was used last comes last."""
        self._wanted: dict[K, None] = {}
        self._latest: set[K] = set()
        self._state = threading.Lock()
        self._loading: dict[K, threading.Lock] = {}
        self._worker = ThreadPoolExecutor(threads, "prefetch")

    def __getitem__(self, key: K) -> V:
        value = self._fetch(key)
        with self._state:
            self._wanted.pop(key, None)
            if self._wanted:
                self._worker.submit(self._load_next)
        return value

    def announce(self, keys: Iterable[K]) -> None:
        """In the order of need. What was announced two calls ago, and never asked for, is given up."""
        latest = dict.fromkeys(keys)
        with self._state:
            self._wanted = {key: None for key in self._wanted if key in self._latest} | latest
            self._latest = set(latest)
        for _ in range(min(len(latest), self._threads)):
            self._worker.submit(self._load_next)

    def _load_next(self) -> None:
        with self._state:
            missing = [key for key in self._wanted if key not in self._held and key not in self._loading]
            if not missing or sum(size for key, (_, size) in self._held.items() if key in self._wanted) >= self._budget:
                return
            self._loading[missing[0]] = threading.Lock()
        try:
            self._fetch(missing[0])
        except Exception:  # It is raised again where the value is asked for.
            with self._state:
                self._wanted.pop(missing[0], None)
        self._worker.submit(self._load_next)  # One at a time, so that the process can exit between two.

    def _fetch(self, key: K) -> V:
        with self._state:
            loading = self._loading.setdefault(key, threading.Lock())
        with loading:
            try:
                if (held := self._held.get(key)) is None:
                    held = (value := self._load(key)), self._size(value)
                return self._keep(key, held)
            finally:
                with self._state:
                    self._loading.pop(key, None)

    def _keep(self, key: K, held: tuple[V, int]) -> V:
        with self._state:
            self._held.pop(key, None)
            excess = sum(size for _, size in self._held.values()) + held[1] - self._budget
            for old in [old for old in self._held if old not in self._wanted]:
                if excess > 0:
                    excess -= self._held.pop(old)[1]
            self._held[key] = held
        return held[0]
