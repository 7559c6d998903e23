"""Some rows of a large case, as a small case. Its kernel still runs at the full size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from workbench.numerics.arrays import Array, is_float
from workbench.numerics.cut import Cut
from workbench.programs.graph import Program
from workbench.programs.slicing import Entangled, Rows, Slice, Slicer
from workbench.references.recording import Recording
from workbench.tensors.layout import Layout
from workbench.tensors.placement import Placement
from workbench.testcases.case import Case
from workbench.testcases.function_case import FunctionCase
from workbench.testcases.oracle import Oracle
from workbench.testcases.spec import Spec

_LARGE = 1 << 18  # elements of one node
_SAMPLE = 1 << 19  # elements of all the nodes
_WORTH = 3  # how many times smaller a sample must be


@dataclass(frozen=True, eq=False)
class Sampling:
    """How a program is cut. Its sample has the first and the last rows, where loops go wrong."""

    slicer: Slicer
    counts: dict[int, int]
    sample: Slice
    rows: Rows
    known: dict[Any, Any] = field(default_factory=dict)  # of the data that is added to the sample

    def around(self, output: int, flat: int) -> Slice:
        """A part that holds this element."""
        index = np.unravel_index(flat, self.slicer.program.outputs[output].shape)
        axes = {axis: self.slicer.axis_in(output, axis) for axis in self.counts}
        return self.slicer.sliced(
            {a: self.rows[a] if own is None else np.array([index[own]]) for a, own in axes.items()}
        )


def sampling(whole: Oracle) -> Sampling | None:
    """None if the case is small, or if each output needs most of the work."""
    case, program = whole.case, whole.program
    if program.largest <= _LARGE or program.guards:
        return None
    if not isinstance(case, FunctionCase):
        is_plain = all(map(is_float, case.feeds.values())) and not any(case.strides)
        return _sampling(program, ()) if is_plain and not whole.placement.precision.narrow else None
    blocked = ((i, len(spec.shape) - 1) for i, spec in enumerate(case.specs) if spec.scaled)
    return _sampling(program, tuple(blocked))


@lru_cache(maxsize=2)
def _sampling(program: Program, whole: tuple[tuple[int, int], ...]) -> Sampling | None:
    slicer = Slicer(program, whole)
    counts = slicer.counts(_SAMPLE)
    if _WORTH * slicer.size(counts) > slicer.size({}):
        return None
    rows = {
        axis: np.r_[: n // 2, slicer.shape[axis] - n // 2 : slicer.shape[axis]]
        for axis, n in counts.items()
    }
    try:
        return Sampling(slicer, counts, slicer.sliced(rows), rows)
    except Entangled:
        return None


@dataclass(frozen=True, eq=False)
class Part:
    whole: Oracle
    slice: Slice

    @cached_property
    def oracle(self) -> Oracle:
        cuts, whole = self.slice.outputs, self.whole
        case = _resized(whole.case, whole.case, lambda key, x: self.cut(key).of(x))
        case = replace(
            case,
            output_shapes=tuple(cut.small for cut in cuts),
            reference=case.reference or self.slice.program,  # type: ignore[arg-type]
            strides=(None,) * len(case.inputs),
            recordings={},
        )
        case.recordings[case.fixed_data()] = Recording(self.slice.program, (), (), ())
        return Oracle(case, resized_placement(whole.placement, case))

    def cut(self, key: int | str) -> Cut:
        """An input that the program does not read is not cut."""
        return self.slice.inputs.get(key) or Cut(self.whole.case.feeds[key].shape, {})

    def outputs(self, whole: Sequence[Array]) -> tuple[Array, ...]:
        return tuple(cut.of(y) for cut, y in zip(self.slice.outputs, whole, strict=False))

    def spread(self, small: Case, left: Callable[[int | str], bool] = lambda key: False) -> Case:
        """The whole case, filled with the small one's data. The inputs that are `left` stay small."""
        whole = self.whole.case

        def resize(key: int | str, x: Array) -> Array:
            return x if left(key) else self.cut(key).spread(x)

        return _resized(whole, small, resize, kept=lambda key: not whole.varies(key))


def _resized(
    case: Case,
    source: Case,
    resize: Callable[[int | str, Array], Array],
    kept: Callable[[int | str], bool] = lambda key: False,
) -> Case:
    """The case with the source's data, resized; but with its own where that is `kept`."""
    arrays = {k: case.feeds[k] if kept(k) else resize(k, x) for k, x in source.feeds.items()}
    inputs = [arrays.pop(i) for i in range(len(case.inputs))]
    if not (isinstance(case, FunctionCase) and isinstance(source, FunctionCase)):
        return case.holding(inputs, arrays)  # type: ignore[arg-type]

    def resized(i: int, spec: Spec, x: Array) -> Spec:
        shape = x.shape if spec.shape else ()
        strides = spec.strides if shape == spec.shape else None
        parts = tuple(resize(i, each) for each in source.specs[i].parts)
        return replace(spec, shape=shape, values=x.reshape(shape), strides=strides, parts=parts)

    pairs = enumerate(zip(case.specs, inputs, strict=True))
    specs = tuple(spec if kept(i) else resized(i, spec, x) for i, (spec, x) in pairs)
    return replace(case, inputs=tuple(inputs), specs=specs, given_inputs=tuple(inputs))


def resized_placement(placement: Placement, case: Case) -> Placement:
    def resized(layouts: Sequence[Layout], shapes: Any) -> tuple[Layout, ...]:
        pairs = zip(layouts, shapes, strict=True)
        return tuple(replace(x, shape=shape, strides=None) for x, shape in pairs)

    return replace(
        placement,
        inputs=resized(placement.inputs, case.input_shapes),
        outputs=resized(placement.outputs, case.output_shapes),
    )
