"""Counts the allocations of a run, fails a chosen one, and sees which are never freed."""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

Allocation = TypeVar("Allocation")


@dataclass
class Ledger:
    fail_at: int | None
    requests: list[str] = field(default_factory=list)
    granted: list[tuple[str, weakref.ref[Any]]] = field(default_factory=list)

    def leaked(self) -> list[str]:
        if any(reference() is not None for _, reference in self.granted):
            gc.collect()
        return [what for what, reference in self.granted if reference() is not None]


_current: ContextVar[Ledger | None] = ContextVar("ledger", default=None)


@contextmanager
def recording(fail_at: int | None) -> Iterator[Ledger]:
    ledger = Ledger(fail_at)
    token = _current.set(ledger)
    try:
        yield ledger
    finally:
        _current.reset(token)


def allocated(what: str, allocate: Callable[[], Allocation]) -> Allocation:
    """Call `allocate`, unless this is the allocation that must fail. Every tensor comes from here."""
    ledger = _current.get()
    if ledger is None:
        return allocate()
    ledger.requests.append(what)
    if len(ledger.requests) - 1 == ledger.fail_at:
        raise MemoryError(f"no memory for {what}")
    allocation = allocate()
    ledger.granted.append((what, weakref.ref(allocation)))
    return allocation
