"""Hand ranges of a compiled kernel to other threads without Python, which takes 100 µs to do it.

The threads share a board of integers. Whoever is free claims the next range, so the caller never
waits for a helper that is asleep.
"""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from workbench.errors import Crashed

UNCLAIMED, UNFINISHED, FAILED, ENTRY, COUNT, RANGES, WORD_COUNT, WORDS = range(8)
MOST_WORDS = 96
BOARD = WORDS + MOST_WORDS
_LINGER = 1_000_000  # nanoseconds for which an idle helper stays awake
_MONOTONIC = time.CLOCK_MONOTONIC

_yield = types.ExternalFunction("sched_yield", types.int32())
_clock = types.ExternalFunction("clock_gettime", types.int32(types.int32, types.uintp))
_compiled = njit(nogil=True, cache=True, error_model="numpy")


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
def _call(_: Any, words: Any, entry: Any) -> Any:
    """A kernel's machine code takes only 64-bit words, and C lets it ignore any that it does not need."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, values[0]).data
        word = ir.IntType(64)
        arguments = [builder.load(builder.gep(data, [word(i)])) for i in range(MOST_WORDS)]
        kind = ir.FunctionType(ir.IntType(32), [word] * MOST_WORDS)
        return builder.call(builder.inttoptr(values[1], kind.as_pointer()), arguments)

    return types.int32(words, types.int64), emit


@_compiled
def _work(board: Any, own: Any) -> bool:
    """Run one range, if there is one to claim."""
    left = _read(board, UNCLAIMED)
    if left == 0 or not _swapped(board, UNCLAIMED, left, left - 1):
        return False
    count, ranges, used = board[COUNT], board[RANGES], board[WORD_COUNT]
    # numba's convention: where to put the result and any exception, and then the arguments.
    own[0] = own[1] = own.ctypes.data + 8 * MOST_WORDS
    for i in range(used):
        own[2 + i] = board[WORDS + i]
    own[2 + used], own[3 + used] = count * (left - 1) // ranges, count * left // ranges
    if _call(own, board[ENTRY]) > 0:
        _add(board, FAILED, 1)
    _add(board, UNFINISHED, -1)
    return True


@_compiled
def lead(board: Any) -> None:
    """Offer the board's ranges, take a share, and wait for the rest."""
    own = np.zeros(MOST_WORDS + 1, np.int64)
    _add(board, UNFINISHED, board[RANGES])
    _add(board, UNCLAIMED, board[RANGES])
    while _read(board, UNFINISHED):
        if not _work(board, own):
            _yield()


@_compiled
def assist(board: Any) -> None:
    """Take ranges until none has come for a while."""
    own, clock, until = np.zeros(MOST_WORDS + 1, np.int64), np.zeros(2, np.int64), 0
    while True:
        worked = _work(board, own)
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
        self.board, self.lock = np.zeros(BOARD, np.int64), threading.Lock()
        self.threads, self.pool = threads, ThreadPoolExecutor(threads - 1)
        self.helpers: list[Future[None]] = []
        lead(self.board)  # with no ranges: these two calls are the builds
        assist(self.board)

    def run(self, entry: int, words: Sequence[int], count: int) -> float:
        """Share `count` pieces of the kernel at address `entry`, and give the seconds."""
        assert len(words) + 4 <= MOST_WORDS
        ranges = min(self.threads, count)
        with self.lock:
            self.board[FAILED : WORDS + len(words)] = (0, entry, count, ranges, len(words), *words)
            start = time.perf_counter()
            self.helpers = [each for each in self.helpers if not each.done()]
            while len(self.helpers) < ranges - 1:
                self.helpers.append(self.pool.submit(assist, self.board))
            lead(self.board)
            seconds = time.perf_counter() - start
            if self.board[FAILED]:
                raise Crashed("The kernel raised an exception on one of its threads.")
        return seconds
