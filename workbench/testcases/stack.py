"""Several sets of a sample's data in one run of the kernel, each in rows of its own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from workbench.numerics.arrays import Array
from workbench.numerics.cut import Cut
from workbench.programs.fingerprint import fingerprint
from workbench.programs.slicing import Entangled, Slice
from workbench.testcases.case import Case
from workbench.testcases.part import Part, Sampling, resized

MOST_STACKED = 8


@dataclass(frozen=True, eq=False)
class Stack:
    sampling: Sampling

    @cached_property
    def _rows(self) -> Array | None:
        """A line of them for each set. None unless the reference treats them all as the sample's."""
        slicer, sample = self.sampling.slicer, self.sampling.sample
        (axis, rows), *others = self.sampling.rows.items()
        small, length = sample.oracle.case, slicer.shape[axis]
        is_plain = not any(spec.parts for spec in getattr(small, "specs", ()))
        is_free = all(small.varies(key) for key, cut in sample.slice.inputs.items() if cut.rows)
        is_split = all(cut.rows for cut in sample.slice.outputs)
        if others or not (is_plain and is_free and is_split):
            return None
        count = min(MOST_STACKED, length // len(rows))
        lines = np.linspace(0, length - 1, count * len(rows)).round().astype(int).reshape(count, -1)
        own = fingerprint(sample.slice.program)
        try:
            is_alike = all(fingerprint(slicer.sliced({axis: x}).program) == own for x in lines)
        except Entangled:
            return None
        return lines if is_alike else None

    def joined(self, smalls: Sequence[Case]) -> tuple[Part, Case] | None:
        """A larger part, and its case. None if these must run one by one."""
        if len(smalls) < 2 or self._rows is None or len(smalls) > len(self._rows):
            return None
        first, sample = smalls[0], self.sampling.sample
        shared = [key for key in first.feeds if not sample.cut(key).rows]
        if not all(np.array_equal(x.feeds[k], first.feeds[k]) for x in smalls[1:] for k in shared):
            return None
        rows = self._rows[: len(smalls)].ravel()

        def widened(cut: Cut) -> Cut:
            return Cut(cut.shape, dict.fromkeys(cut.rows, rows))

        def stacked(key: int | str, x: Array) -> Array:
            axis = next(iter(sample.cut(key).rows), None)
            return x if axis is None else np.concatenate([each.feeds[key] for each in smalls], axis)

        inputs = {key: widened(cut) for key, cut in sample.slice.inputs.items()}
        outputs = tuple(map(widened, sample.slice.outputs))
        case = replace(
            resized(first, first, stacked), output_shapes=tuple(x.small for x in outputs)
        )
        return Part(sample.whole, Slice(sample.slice.program, inputs, outputs)), case

    def split(self, outputs: Sequence[Array], count: int) -> list[tuple[Array, ...]]:
        """Those of a joined case, for each of its sets."""
        pairs = zip(outputs, self.sampling.sample.slice.outputs, strict=True)
        return list(zip(*(np.split(y, count, *cut.rows) for y, cut in pairs), strict=True))
