"""Host buffers with poison wherever a kernel has no business, and guards on both sides."""

import ctypes
import mmap
from dataclasses import dataclass
from functools import cache

import numpy as np

from workbench.numerics.arrays import Array
from workbench.tensors.layout import Layout
from workbench.tensors.ledger import allocated

GUARD = 4096  # bytes; a multiple of every OpenCL device's alignment for sub-buffers
_FENCE = 1 << 20  # bytes of address space that fault when touched
_ALIGNMENT = 64


@dataclass(frozen=True)
class Fill:
    """The 16-bit patterns that memory starts with. They differ, so a copied one is told apart."""

    outside: int  # guards, channel gaps and scratch memory
    output: int
    zero_lanes: bool  # padding lanes start as zero, as NC4HW4 promises, instead of poisoned
    flush: bool  # the buffer ends at the guard page, where there is one
    aligned: bool = True  # it starts where an allocator would put it, if that leaves a little slack
    front: bool = False  # the buffer starts at the guard page instead


# The first is NaN in every float format. Maxima ignore NaN, so the second is huge instead.
NAN_FILL = Fill(0x7FF1, 0x7FE5, zero_lanes=False, flush=False)
NUMBER_FILL = Fill(0x7001, 0x4248, zero_lanes=True, flush=True, aligned=False)
FRONT_FILL = Fill(0x7001, 0x4248, zero_lanes=True, flush=False, front=True)
PLAIN_FILL = Fill(0x7FF1, 0x7FE5, zero_lanes=True, flush=False)


class Buffer:
    """`data` is the tensor's memory. `whole` is its bytes with the guards, `start` of them before.

    A kernel is `given` the bytes from `origin`, which is `lead` before the tensor, to its end.
    """

    texels: tuple[int, int] | None = None  # the width and height, if it goes as an image

    def __init__(
        self,
        name: str,
        role: str,
        layout: Layout,
        fill: Fill,
        fenced: bool,
        values: Array | None,
        lead: int = 0,
    ) -> None:
        self.name, self.role, self.layout = name, role, layout
        self.origin = 0 if fenced and fill.front else GUARD
        self.start = self.origin + lead
        end = self.start + layout.nbytes
        after = 0 if fenced and fill.flush else GUARD
        after += -end % (mmap.PAGESIZE if fill.front else _ALIGNMENT) if fill.aligned else 0
        allocate = _between_guard_pages if fenced else _aligned
        self.whole = allocated(f"{name} on the host", lambda: allocate(end + after))
        self.given, body = self.whole[self.origin : end], self.whole[self.start : end]
        self.data = body.view(layout.dtype)
        _paint(self.whole, fill.outside)
        if role == "output":
            _paint(body, fill.output)
        # Weights are laid out by the engine, which zeroes their padding lanes.
        if (fill.zero_lanes or role == "weight") and layout.channels % layout.pack:
            layout.padding(self.data)[...] = 0
        if values is not None:
            layout.write(self.data, values)
        self._before = self.whole.copy()

    def read(self) -> Array:
        return self.layout.read(self.data)

    def untouched(self) -> Array:
        """Which elements still hold the bits that they started with."""
        bits = f"u{self.data.itemsize}"
        before = self._before[self.start : self.start + self.layout.nbytes].view(bits)
        return self.layout.read(self.data.view(bits) == before)

    def damage(self) -> str | None:
        """What the kernel wrote that it had no right to."""
        end, itemsize = self.start + self.layout.nbytes, self.data.itemsize
        regions = [
            (end, len(self.whole), "past the end of"),
            (0, self.start, "before the start of"),
        ]
        if self.role in ("input", "weight"):
            regions.append((self.start, end, "into the read-only"))
        for first, last, where in regions:
            now, before = self.whole[first:last], self._before[first:last]
            if now.tobytes() != before.tobytes():
                changed = now != before
                elements = np.unique((np.flatnonzero(changed) + first - self.start) // itemsize)
                return (
                    f"{elements.size} element(s) were written {where} {self.name}, from index"
                    f" {elements[0]} to {elements[-1]}; the buffer has {self.data.size}."
                )
        return None


def _paint(memory: Array, pattern: int) -> None:
    if len(memory) % 2:
        memory[-1], memory = pattern & 0xFF, memory[:-1]
    memory.view(np.uint16).fill(pattern)


def _aligned(length: int) -> Array:
    memory = np.empty(length + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + length]


def _between_guard_pages(length: int) -> Array:
    pages = -(-length // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + 2 * _FENCE, flags=mmap.MAP_PRIVATE), np.uint8)
    for offset in (0, _FENCE + pages):
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        if _libc().mprotect(address, ctypes.c_size_t(_FENCE), 0):
            raise OSError(ctypes.get_errno(), "mprotect could not place a guard page")
    return memory[_FENCE + pages - length : _FENCE + pages]


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
