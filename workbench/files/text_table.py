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
    ends_empty: bool = False  # with a separator, or with a NaN as pandas writes it
    is_names: bool = False  # a header of words; `values` has a zero for each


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
    first, *rest = filled
    for row in rest:
        require(not row.has_corner, empty_field(row.line))
    is_header = first.is_names or _may_be_header(first, rest)
    require(is_header or not first.has_corner, empty_field(first.line))
    has_index = first.has_corner or (
        is_header
        and _may_have_index(rest)
        and len(rest[0].values) == len(first.values) + 1
        and (first.is_names or _count(filled) not in sizes)
    )
    if is_sheet and (first.is_names or has_index or not sizes):
        _check_widths(rows, filled, has_index)
    elif is_sheet and _count(filled) in sizes:
        _check_no_label_fills_a_gap(rows, filled)
    has_header = first.is_names or has_index or (is_header and _has_header(filled, is_sheet, sizes))
    data = filled[has_header:]
    has_index = has_index or _has_index(data, is_sheet, sizes)
    values = [row.values[has_index:] for row in data]
    is_table = len(set(map(len, values))) == 1 and min(len(values), len(values[0])) > 1
    return np.stack(values) if is_table else np.concatenate(values)


def empty_field(line: int) -> str:
    return f"line {line} has an empty field before a number. If it is a NaN, write nan."


def _count(rows: Sequence[Row]) -> int:
    return sum(len(row.values) for row in rows)


def _counts_up(values: Any, is_whole: Any, starts: Collection[int]) -> bool:
    return all(is_whole) and values[0] in starts and bool((np.diff(values) == 1).all())


def _may_be_header(first: Row, rest: Sequence[Row]) -> bool:
    return bool(rest) and _counts_up(first.values, first.is_whole, (0,))


def _counts_on(first: Row, second: Row) -> bool:
    """As the data of np.arange does, and a header does not."""
    return _counts_up([*first.values, *second.values], second.is_whole, (0,))


def _first_column_counts(rows: Sequence[Row]) -> bool:
    return _counts_up([row.values[0] for row in rows], [row.is_whole[0] for row in rows], (0, 1))


def _may_have_index(rows: Sequence[Row]) -> bool:
    widths = {len(row.values) for row in rows}
    return len(widths) == 1 and widths != {1} and _first_column_counts(rows)


def _check_widths(rows: Sequence[Row], filled: Sequence[Row], has_index: bool) -> None:
    first, last = filled[0], filled[-1]
    width = len(first.values) + has_index
    for row in rows:
        require(
            len(row.values) == width or not first.line < row.line <= last.line,
            f"line {row.line} has {len(row.values)} values, and line {first.line} has"
            f" {len(first.values)} {'names' if first.is_names else 'values'}. Write nan in empty"
            " fields, start a title with # or, if the lines only wrap, give the tensor's shape.",
        )


def _check_no_label_fills_a_gap(rows: Sequence[Row], filled: Sequence[Row]) -> None:
    """As many labels as empty fields leave the count of values as it should be."""
    first, *rest = filled
    has_labels = (_may_be_header(first, rest) and not _counts_on(first, rest[0])) or (
        1 < len(filled) < _count(filled) and _first_column_counts(filled)
    )
    for row in rows:
        require(
            not (has_labels and row.ends_empty),
            f"line {row.line} ends in an empty field, and the first row or column may be labels."
            " If the field is a NaN, write nan. If not, remove the separator.",
        )


def _has_header(rows: Sequence[Row], is_sheet: bool, sizes: Collection[int]) -> bool:
    """Whether a first row of 0, 1, 2, ... is one."""
    first, *rest = rows
    if sizes:
        return _count(rows) not in sizes and _count(rest) in sizes
    if _counts_on(first, rest[0]):
        return False
    # pandas prints every float with a point.
    is_apart = len(first.values) > 1 and not any(row.is_whole.any() for row in rest)
    require(
        is_sheet == is_apart,
        f"line {first.line} counts from 0, so it may be data or a header as pandas writes it."
        f" {_GIVE_SHAPE}, or save with header=False.",
    )
    return is_apart


def _has_index(rows: Sequence[Row], is_sheet: bool, sizes: Collection[int]) -> bool:
    """Whether the first column is one, where no header says so."""
    if len(rows) < 2 or not _may_have_index(rows):
        return False
    if sizes:
        return _count(rows) not in sizes and _count(rows) - len(rows) in sizes
    require(
        any(row.is_whole[1:].any() for row in rows) and not (is_sheet and len(rows) > 2),
        f"its first column counts up, so it may be data or an index. {_GIVE_SHAPE}, or save with"
        " index=False.",
    )
    return False
