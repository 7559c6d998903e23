"""A check at a size where 32-bit offsets wrap. Only a few rows ever leave the kernel's device."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from workbench.backends.base import Stretch
from workbench.errors import require, whole_number
from workbench.numerics.arrays import Array, Shape, error_of
from workbench.numerics.cut import Cut
from workbench.reports.report import Finding, Report
from workbench.room import require_room
from workbench.testcases.function_case import FunctionCase
from workbench.testcases.oracle import values
from workbench.testcases.spec import Spec
from workbench.verdict.large import ranges
from workbench.verdict.trial import Trial

_ROWS = 64
_FARTHEST = 1024  # from that, to a length that `such_that` allows
_AROUND = np.arange(-1, 3)
_AGREEMENT = 1e-9


def checked_stretch(stretch: Any) -> dict[str, int]:
    require(
        isinstance(stretch, Mapping) and len(stretch) == 1,
        f"stretch={stretch!r} must give the length of one named axis, such as {{'B': 2**23 + 16}}.",
    )
    return {axis: whole_number(f"stretch[{axis!r}]", n, 1) for axis, n in stretch.items()}


@dataclass
class Beyond:
    """The case's `axis` is made so long. Its rows are repeated to fill it."""

    trial: Trial
    axis: str
    length: int

    def __post_init__(self) -> None:
        case, backend = self.trial.unrounded, self.trial.backend
        require(
            isinstance(case, FunctionCase) and backend and backend.stretches(case),
            "stretch needs a case made from a function, and a kernel that takes numpy's or"
            " PyTorch's tensors.",
        )
        assert isinstance(case, FunctionCase)
        case.replace(sizes={self.axis: case.sizes.get(self.axis, 1)})  # it names unknown axes
        require(case.allows({self.axis: self.length}), "such_that does not hold for that stretch.")
        require(
            not any(spec.is_narrow and self.axis in spec.axes for spec in case.specs),
            f"{self.axis} cannot be stretched, since a tensor of a narrow format has that axis.",
        )
        self._own = case
        self._case = case.generated().replace(sizes={self.axis: self._allowed(_ROWS)})
        self._count = self._case.sizes[self.axis]
        require(
            self.length > self._count, f"stretch must be over {self._count}. Use sizes instead."
        )
        self._require_room()

    def extended(self, own: Report, examine: Callable[[Trial], Report]) -> Report:
        """The case's own report, unless the kernel fails at this size."""
        case, cuts = self._case, self._cuts(self.length, self._rows)
        specs = tuple(replace(s, values=None, strides=None, offset=0) for s in case.specs)
        stretch = Stretch(specs, cuts[: len(specs)], cuts[len(specs) :])
        other = Trial(case, self.trial.options, self.trial.backend, stretch=stretch)
        other.declared = own.arithmetic or other.declared
        report, at = examine(other), f"At {self.axis}={self.length:,}"
        if report.verdict == "skip":
            return report
        if not report.failed:
            wraps = f"around {ranges(np.array(sorted(self._wraps)))}, where" if self._wraps else ""
            where = f"{wraps} an offset can wrap, " if wraps else ""
            note = (
                f"{at}, {self._count} rows were compared: those {where}at the ends, and a sample."
            )
            return replace(own, notes=(*own.notes, note))
        summary = f"{at} it goes wrong, though it is right at the case's own size."
        findings = (*self._cause(report), *report.findings[: report.verdict == "crash"])
        shown = replace(report, case=case) if report.tensors else None
        return replace(
            own,
            verdict=report.verdict,
            findings=findings or report.findings,
            summary=summary,
            counterexample=shown,
            notes=(),
            log=report.log,
        )

    def _cause(self, report: Report) -> Iterator[Finding]:
        advice = "Work out offsets, such as row × stride, in 64 bits."
        if not report.tensors:
            if self._wraps and report.findings[0].kind == "out_of_bounds":
                yield Finding("out_of_bounds", f"an offset may have wrapped. {advice}")
            return
        is_wrong = np.zeros(self._count, bool)
        for tensors, axes in zip(report.tensors, self._output_axes, strict=False):
            over = np.moveaxis(tensors.error > tensors.limit, axes[0], 0)
            is_wrong |= over.reshape(self._count, -1).any(1)
        if not is_wrong.any():
            return
        wrong, right = self._rows[is_wrong], self._rows[~is_wrong]
        # A wrapped store lands on the first rows, so those may be wrong too.
        for row, what in self._wraps.items():
            if (right <= row).all() and row - 1 in right:
                start = f"the rows from {self.axis}={wrong[wrong >= row][0]:,} on are wrong"
                yield Finding("out_of_bounds", f"{start}, where an offset passes {what}. {advice}")
                return
        counted = f"{len(wrong)} of the {self._count} rows that were compared are wrong"
        yield Finding("mismatch", f"{counted}: {self.axis} = {ranges(wrong)}.")

    def _allowed(self, least: int) -> int:
        lengths = (n for n in range(least, least + _FARTHEST) if self._own.allows({self.axis: n}))
        return next(lengths, self._own.sizes[self.axis])

    def _input_axes(self, spec: Spec) -> list[int]:
        return [i for i, name in enumerate(spec.axes) if name == self.axis]

    @cached_property
    def _output_axes(self) -> list[list[int]]:
        """From the reference at another length, which must give the same rows wherever they stand."""
        case, length = self._case, self._allowed(3 * self._count)
        rows = np.sort(np.random.default_rng(0).choice(length, self._count, replace=False))
        specs = []
        for spec, x in zip(case.specs, case.inputs, strict=True):
            cut = _cut(spec.shape, self._input_axes(spec), length, rows)
            spread = replace(spec, shape=cut.shape, values=cut.spread(x), strides=None)
            specs.append(spread if cut.rows else spec)
        found = []
        for ours, theirs in zip(values(case), values(case.with_specs(specs)), strict=True):
            found.append([i for i, n in enumerate(ours.shape) if theirs.shape[i] != n])
            cut = _cut(ours.shape, found[-1], length, rows)
            size = np.abs(ours[np.isfinite(ours)]).max(initial=0)
            require(
                len(found[-1]) == 1
                and cut.shape == theirs.shape
                and error_of(ours, cut.of(theirs)).max() <= _AGREEMENT * size,
                f"{self.axis} cannot be stretched: every output needs that axis once, and no row may"
                " depend on another or on its own position.",
            )
        return found

    def _cuts(self, length: int, rows: Array) -> tuple[Cut, ...]:
        case = self._case
        shapes = [*(spec.shape for spec in case.specs), *case.output_shapes]
        axes = [*map(self._input_axes, case.specs), *self._output_axes]
        return tuple(_cut(*each, length, rows) for each in zip(shapes, axes, strict=True))

    @cached_property
    def _sizes(self) -> list[tuple[Cut, int]]:
        """Each tensor, with the bytes of one element."""
        case = self._case
        types = [*(spec.plain for spec in case.specs), *(t or case.dtype for t in case.casts)]
        cuts = self._cuts(self.length, np.arange(self._count))
        return [(cut, np.dtype(each).itemsize) for cut, each in zip(cuts, types, strict=True)]

    @cached_property
    def _wraps(self) -> dict[int, str]:
        """The rows in which some tensor's offset passes a limit."""
        found = {}
        for cut, itemsize in self._sizes:
            for axis in cut.rows:
                step = math.prod(cut.shape[axis + 1 :])
                for bits, name in ((31, "2³¹"), (32, "2³²")):
                    for unit, size in (("bytes", itemsize), ("elements", 1)):
                        if 2**bits < math.prod(cut.shape) * size:
                            found[2**bits // size // step % self.length] = f"{name} {unit}"
        return dict(sorted(found.items()))

    @cached_property
    def _rows(self) -> Array:
        near = np.add.outer([1, self.length - 3, *self._wraps], _AROUND).ravel()
        others = np.random.default_rng(0).choice(self.length, self._count, replace=False)
        rows = dict.fromkeys(np.r_[near.clip(0, self.length - 1), others].tolist())
        return np.sort(list(rows)[: self._count])

    def _require_room(self) -> None:
        needed = sum(math.prod(cut.shape) * itemsize for cut, itemsize in self._sizes)
        free = None
        if device := self._case.gpu:
            import torch

            free = torch.cuda.get_device_properties(device).total_memory
        require_room(needed, (cut.shape for cut, _ in self._sizes), free)


def _cut(shape: Shape, axes: list[int], length: int, rows: Array) -> Cut:
    whole = tuple(length if axis in axes else n for axis, n in enumerate(shape))
    return Cut(whole, dict.fromkeys(axes, rows))
