"""Which of a text's numbers are data, and along which axes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.errors import require
from workbench.numerics.arrays import Array, Shape

_GIVE_SHAPE = "Give the tensor's shape, which settles it"


@dataclass(frozen=True)
class Row:
    """A line with numbers, or with separators alone."""

    line: int
    values: Array
    is_whole: Array  # for each value: it is printed as an integer
    has_corner: bool  # it starts with an empty field, as a header above an index does


class Brackets:
    """The shape that nested brackets give, as numpy, PyTorch, JSON and C print them."""

    def __init__(self) -> None:
        self._open = [0]  # the items so far in the text, and in each bracket that is open
        self._lengths: dict[int, set[int]] = {}  # by depth
        self._depths: set[int] = set()  # at which there are numbers

    def add(self, word: str) -> None:
        """A bracket or a number."""
        depth = len(self._open) - 1
        if word in "]}":
            require(depth, "it closes a bracket that is not open. Is the start missing?")
            self._lengths.setdefault(depth, set()).add(self._open.pop())
            return
        self._open[-1] += 1
        if word in "[{":
            self._open.append(0)
        else:
            self._depths.add(depth)

    def shape(self) -> Shape | None:
        """None if there are no brackets. Brackets of unequal lengths give one axis."""
        require(len(self._open) == 1, "a bracket is never closed. Is the end missing?")
        require(
            len(self._depths) == 1,
            "some numbers are in more brackets than others. Remove indices, shapes and times.",
        )
        if not self._lengths:
            return None
        lengths = [self._lengths[depth] for depth in sorted(self._lengths)]
        if max(map(len, lengths)) > 1:
            return (-1,)
        return (*self._open[: self._open[0] > 1], *map(min, lengths))


def table(rows: Sequence[Row], is_sheet: bool, sizes: Collection[int]) -> Array:
    """The data, without the header and the index that pandas writes. It is flat unless a table.

    `sizes` are the numbers of values that the caller's shape admits, if it has one. Labels are left
    out where those or the text prove them, and a doubt is an error.
    """
    filled = [row for row in rows if row.values.size]
    for row in filled[1:]:
        require(not row.has_corner, f"line {row.line} has an empty field before a number.")
    has_header, has_index = _labels(filled, is_sheet, sizes)
    data = filled[has_header:]
    widest = max(len(row.values) for row in filled)
    if is_sheet and not sizes:  # where a NaN is an empty field
        for row in rows:
            require(
                len(row.values) == widest or not data[0].line <= row.line <= data[-1].line,
                f"line {row.line} has {len(row.values)} values, and others have {widest}. Write nan"
                " in empty fields or, if the lines only wrap, give the tensor's shape.",
            )
    values = [row.values[has_index:] for row in data]
    is_table = len(set(map(len, values))) == 1 and min(len(values), len(values[0])) > 1
    return np.stack(values) if is_table else np.concatenate(values)


def _counts_up(values: Any, is_whole: Any, starts: Collection[int]) -> bool:
    return all(is_whole) and values[0] in starts and bool((np.diff(values) == 1).all())


def _labels(rows: Sequence[Row], is_sheet: bool, sizes: Collection[int]) -> tuple[bool, bool]:
    """Whether the first row is a header, and whether the first column is an index."""
    first, *rest = rows
    width, total = len(first.values), sum(len(row.values) for row in rows)

    def may_have_index(body: Sequence[Row]) -> bool:
        column = [row.values[0] for row in body], [row.is_whole[0] for row in body]
        widths = {len(row.values) for row in body}
        return len(body) > 1 and len(widths) == 1 and widths != {1} and _counts_up(*column, (0, 1))

    may_have_header = bool(rest) and _counts_up(first.values, first.is_whole, (0,))
    is_over_index = may_have_header and all(len(row.values) == width + 1 for row in rest)
    if first.has_corner:
        require(is_over_index, f"line {first.line} has an empty field before a number.")
    if first.has_corner or (is_over_index and may_have_index(rest) and total not in sizes):
        return True, True
    if sizes:
        if total in sizes:
            return False, False
        has_header = may_have_header and total - width in sizes
        return has_header, not has_header and may_have_index(rows) and total - len(rows) in sizes
    # A header does not go on counting in the next line, as the data of np.arange does.
    if may_have_header and not _counts_up([*first.values, *rest[0].values], rest[0].is_whole, (0,)):
        # pandas prints every float with a point.
        is_apart = width > 1 and not any(row.is_whole.any() for row in rest)
        if is_sheet and is_apart:
            return True, False
        require(
            not (is_sheet or is_apart),
            f"line {first.line} counts from 0, so it may be data or a header as pandas writes it."
            f" {_GIVE_SHAPE}, or save with header=False.",
        )
    require(
        not may_have_index(rows)
        or (any(row.is_whole[1:].any() for row in rows) and not (is_sheet and len(rows) > 2)),
        f"its first column counts up, so it may be data or an index. {_GIVE_SHAPE}, or save with"
        " index=False.",
    )
    return False, False
