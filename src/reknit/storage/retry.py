"""Retries and deadlines, as a layer over any store."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from typing import TypeVar

import tenacity

from reknit import units
from reknit.errors import StorageError
from reknit.storage.base import Missing, Refused, Store, Unavailable
from reknit.threads import in_background

T = TypeVar("T")

DEFAULT_TIMEOUT = 600.0
_QUIET_FOR = 3.0  # Most faults have passed by then.
_SILENT_FOR = 30.0
_WARN_EVERY = 60.0
_FAIL_FAST_RETRIES = 5.0
_FAIL_FAST_REQUEST = 60.0

log = logging.getLogger("reknit")


class RetryingStore(Store):
    """Repeats a failed request until `timeout` seconds have passed since its first try.

    A refusal is final until a request of its kind has once succeeded: at first it means a mistake,
    but later an expired token or a changed policy, which someone may yet put right. A store `is_proven`
    if every kind has succeeded in another process of the job.
    """

    def __init__(self, inner: Store, timeout: float, *, is_proven: bool = False) -> None:
        self.location = inner.location
        self.timeout = timeout
        self.warn: Callable[[str], object] = lambda text: log.warning("%s", text)
        self._inner = inner
        self._succeeded: set[str] = {"read", "write", "list", "delete"} if is_proven else set()
        self._fail_fast: list[None] = []
        self._observers: list[Callable[[], object]] = []
        self._next_warning = 0.0

    def put(self, key: str, data: bytes | memoryview) -> None:
        self.retry("write", lambda: self._inner.put(key, data))

    def create(self, key: str, data: bytes) -> bool:
        """Write unless the key exists. `data` must be unique, to recognise it after a lost reply."""

        def create_or_recognise() -> bool:
            try:
                return self._inner.create(key, data) or self._inner.read(key, 0, len(data) + 1) == data
            except Missing:  # S3 reports a conflict with a write that is still in flight.
                raise Unavailable(f"{self.location}/{key} is being written by another job.") from None

        return self.retry("write", create_or_recognise)

    def read(self, key: str, offset: int, length: int, scratch: memoryview | None = None) -> memoryview:
        return self.retry("read", lambda: self._inner.read(key, offset, length, scratch))

    def list(self, folder: str) -> dict[str, int]:
        return self.retry("list", lambda: self._inner.list(folder))

    def delete(self, key: str) -> None:
        self.retry("delete", lambda: self._inner.delete(key))

    def recover(
        self, key: str, offset: int, length: int, is_good: Callable[[memoryview], bool]
    ) -> memoryview | None:
        return self.retry("read", lambda: self._inner.recover(key, offset, length, is_good))

    @contextmanager
    def fail_fast(self) -> Iterator[None]:
        """Make failing requests on all threads give up early during the block, since training waits."""
        self._fail_fast.append(None)
        try:
            yield
        finally:
            self._fail_fast.pop()

    @contextmanager
    def observed(self, on_progress: Callable[[], object]) -> Iterator[None]:
        """Call `on_progress` during the block whenever a request ends, and each second while one lasts."""
        self._observers.append(on_progress)
        try:
            yield
        finally:
            self._observers.remove(on_progress)

    def for_background(self) -> "RetryingStore":
        """Return the same store without observers or warnings, for work that nobody waits for."""
        store = RetryingStore(self._inner, self.timeout)
        store.warn = lambda text: None
        return store

    def over(self, inner: Store) -> "RetryingStore":
        """Return another store with this one's deadline and observers."""
        store = RetryingStore(inner, self.timeout)
        store._fail_fast, store._observers = self._fail_fast, self._observers
        return store

    def retry(self, kind: str, request: Callable[[], T]) -> T:
        started = time.monotonic()

        def expired(fail_fast_limit: float) -> bool:
            limit = min(self.timeout, fail_fast_limit) if self._fail_fast else self.timeout
            return time.monotonic() - started >= limit

        def is_transient(error: BaseException) -> bool:
            return isinstance(error, Unavailable) or (isinstance(error, Refused) and kind in self._succeeded)

        def try_once() -> T:
            # It gets a thread, since a dead mount blocks in the kernel. A blocked request is never
            # repeated: it could wake up later and overwrite its successor from a reused buffer.
            future = in_background(request)
            while not wait([future], timeout=1).done:
                self._notify_observers()
                if expired(_FAIL_FAST_REQUEST):
                    raise self._gave_up(started, f"A request to {kind} got no answer.")
                if time.monotonic() - started >= _SILENT_FOR:
                    self._warn(started, f"{self.location} has not yet answered a request to {kind}.")
            self._notify_observers()
            return future.result()

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(is_transient),
            stop=lambda _: expired(_FAIL_FAST_RETRIES),
            wait=tenacity.wait_random_exponential(multiplier=0.05, max=3),
            before_sleep=lambda state: self._warn(started, state.outcome and state.outcome.exception()),
        )
        try:
            result = retrying(try_once)
        except tenacity.RetryError as error:
            raise self._gave_up(started, error.last_attempt.exception()) from None
        self._succeeded.add(kind)
        return result

    def _notify_observers(self) -> None:
        for on_progress in self._observers.copy():
            on_progress()

    def _warn(self, started: float, cause: object) -> None:
        now = time.monotonic()
        if now - started >= _QUIET_FOR and now >= self._next_warning:
            self._next_warning = now + _WARN_EVERY
            self.warn(f"{cause} Retrying for up to {units.duration(self.timeout)}.")

    def _gave_up(self, started: float, cause: object) -> StorageError:
        waited = units.duration(time.monotonic() - started)
        return StorageError(f"Gave up on {self.location} after {waited}. {cause}")
