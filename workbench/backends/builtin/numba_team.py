"""Hand ranges of a compiled kernel to other threads without Python, which takes 100 µs to do it.

The threads share a board of integers. Whoever is free claims the next range, so the caller never
waits for a helper that is asleep.
"""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from workbench.backends.devices.numba_cache import cached_njit
from workbench.errors import Crashed

UNCLAIMED, UNFINISHED, FAILED, ENTRY, TENSORS, SCALARS, COUNT, RANGES = SLOTS = range(8)
_LINGER = 1_000_000  # nanoseconds for which an idle helper stays awake
_MONOTONIC = time.CLOCK_MONOTONIC

_yield = types.ExternalFunction("sched_yield", types.int32())
_clock = types.ExternalFunction("clock_gettime", types.int32(types.int32, types.uintp))


def _slot(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, values[0])
    return builder.gep(array.data, [values[1]])


@intrinsic
def _read(_: Any, board: Any, slot: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(_slot(context, builder, signature, values), "seq_cst", 8)

    return types.int64(board, types.int64), emit


@intrinsic
def _add(_: Any, board: Any, slot: Any, amount: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        place = _slot(context, builder, signature, values)
        return builder.atomic_rmw("add", place, values[2], "seq_cst")

    return types.int64(board, types.int64, types.int64), emit


@intrinsic
def _swapped(_: Any, board: Any, slot: Any, old: Any, new: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        place = _slot(context, builder, signature, values)
        return builder.extract_value(builder.cmpxchg(place, *values[2:], "seq_cst"), 1)

    return types.boolean(board, types.int64, types.int64, types.int64), emit


@intrinsic
def _call(_: Any, entry: Any, tensors: Any, scalars: Any, first: Any, last: Any) -> Any:
    """Call the C function at the address `entry`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word, pointer = ir.IntType(64), ir.IntType(8).as_pointer()
        kind = ir.FunctionType(word, [pointer, pointer, word, word])
        pointers = [builder.inttoptr(each, pointer) for each in values[1:3]]
        return builder.call(
            builder.inttoptr(values[0], kind.as_pointer()), [*pointers, *values[3:]]
        )

    return types.int64(*[types.int64] * 5), emit


@cached_njit
def _work(board: Any) -> bool:
    """Run one range, if there is one to claim."""
    left = _read(board, UNCLAIMED)
    if left == 0 or not _swapped(board, UNCLAIMED, left, left - 1):
        return False
    count, ranges = board[COUNT], board[RANGES]
    first, last = count * (left - 1) // ranges, count * left // ranges
    if not _call(board[ENTRY], board[TENSORS], board[SCALARS], first, last):
        _add(board, FAILED, 1)
    _add(board, UNFINISHED, -1)
    return True


@cached_njit
def lead(board: Any) -> None:
    """Offer the board's ranges, take a share, and wait for the rest."""
    _add(board, UNFINISHED, board[RANGES])
    _add(board, UNCLAIMED, board[RANGES])
    while _read(board, UNFINISHED):
        if not _work(board):
            _yield()


@cached_njit
def assist(board: Any) -> None:
    """Take ranges until none has come for a while."""
    clock, until = np.zeros(2, np.int64), 0
    while True:
        worked = _work(board)
        _clock(_MONOTONIC, clock.ctypes.data)
        now = clock[0] * 1_000_000_000 + clock[1]
        if worked or until == 0:
            until = now + _LINGER
        elif now > until:
            return
        _yield()


class Team:
    """The caller and `threads - 1` helpers."""

    def __init__(self, threads: int) -> None:
        self.board, self.lock = np.zeros(len(SLOTS), np.int64), threading.Lock()
        self.threads, self.pool = threads, ThreadPoolExecutor(threads - 1)
        self.helpers: list[Future[None]] = []
        lead(self.board)  # with no ranges: these two calls are the builds
        assist(self.board)

    def run(self, entry: int, tensors: int, scalars: int, count: int) -> float:
        """Share `count` pieces of work, and give the seconds. The other three are addresses.

        `entry` is a C function of (tensors, scalars, first, last), which gives 0 if it fails.
        """
        ranges = min(self.threads, count)
        with self.lock:
            self.board[FAILED:] = (0, entry, tensors, scalars, count, ranges)
            start = time.perf_counter()
            self.helpers = [each for each in self.helpers if not each.done()]
            while len(self.helpers) < ranges - 1:
                self.helpers.append(self.pool.submit(assist, self.board))
            lead(self.board)
            seconds = time.perf_counter() - start
            if self.board[FAILED]:
                raise Crashed("The kernel raised an exception on one of its threads.")
        return seconds
