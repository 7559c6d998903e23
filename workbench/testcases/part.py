"""Some rows of a large case, as a small case. Its kernel still runs at the full size."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from workbench.numerics.arrays import Array, is_float
from workbench.numerics.cut import Cut
from workbench.programs.fingerprint import fingerprint, key_of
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
SAMPLE = 1 << 19  # as `Slicer.size` counts


@dataclass(frozen=True, eq=False)
class Sampling:
    """How a case is cut. `rows` are those of its sample."""

    slicer: Slicer
    rows: Rows
    sample: "Part"
    known: dict[Any, Any]  # of the data that is added to the sample

    def around(self, output: int, flat: int) -> Slice:
        """A part that holds this element."""
        index = np.unravel_index(flat, self.slicer.program.outputs[output].shape)
        axes = {axis: self.slicer.axis_in(output, axis) for axis in self.rows}
        return self.slicer.sliced(
            {a: self.rows[a] if own is None else np.array([index[own]]) for a, own in axes.items()}
        )


def sampling(whole: Oracle) -> Sampling | None:
    """None if the case is small, or if each output needs most of the work."""
    case, program = whole.case, whole.program
    if program.largest <= _LARGE or program.guards:
        return None
    specs = getattr(case, "specs", ())
    is_plain = all(map(is_float, case.feeds.values())) and not any(case.strides)
    if not specs and (whole.placement.precision.narrow or not is_plain):
        return None
    blocked = tuple((i, len(spec.shape) - 1) for i, spec in enumerate(specs) if spec.scaled)
    if (found := _sampling(program, blocked)) is None:
        return None
    slicer, rows, sample, program_key = found
    small = Part(whole, sample).oracle.case
    data = [
        (small.domain(key) if isinstance(key, int) else key) if small.varies(key) else x
        for key, x in small.feeds.items()
    ]
    first = _first_like(program_key, key_of([data, [spec.dtype for spec in specs]]))
    sample = replace(sample, program=first.setdefault("program", sample.program))
    return Sampling(slicer, rows, Part(whole, sample), first)


@lru_cache(maxsize=2)
def _first_like(*key: Hashable) -> dict[Any, Any]:
    """The data that is added to a sample owes nothing to the case's own."""
    return {}


@lru_cache(maxsize=2)
def _sampling(
    program: Program, whole: tuple[tuple[int, int], ...]
) -> tuple[Slicer, Rows, Slice, Hashable] | None:
    slicer = Slicer(program, whole)
    counts = slicer.counts(SAMPLE)
    if not slicer.is_worth(counts):
        return None
    rows = {axis: _sampled(slicer.shape[axis], n) for axis, n in counts.items()}
    try:
        sample = slicer.sliced(rows)
    except Entangled:
        return None
    return slicer, rows, sample, fingerprint(sample.program)


def _sampled(length: int, count: int) -> Array:
    """Both ends, where loops go wrong; and rows all over the rest, since the ends may be padding."""
    end = max(count // 4, 1)
    stretches = np.array_split(np.arange(end, length - end), max(count - 2 * end, 1))
    rng = np.random.default_rng(0)
    between = np.array([rng.choice(each) for each in stretches][: count - 2 * end], int)
    return np.r_[:end, between, length - end : length]


@dataclass(frozen=True, eq=False)
class Part:
    whole: Oracle
    slice: Slice

    @cached_property
    def oracle(self) -> Oracle:
        cuts, whole = self.slice.outputs, self.whole
        case = resized(whole.case, whole.case, lambda key, x: self.cut(key).of(x))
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

        return resized(whole, small, resize, kept=lambda key: not small.varies(key))


def resized(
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

    def fitted(i: int, spec: Spec, x: Array) -> Spec:
        shape = x.shape if spec.shape else ()
        strides = spec.strides if shape == spec.shape else None
        parts = tuple(resize(i, each) for each in source.specs[i].parts)
        # Some rows of a mask may not look like one, so a part's stays as it is.
        fixed = spec.fixed or (source is case and not (spec.varies and spec.hidden is None))
        return replace(
            spec, shape=shape, values=x.reshape(shape), strides=strides, parts=parts, fixed=fixed
        )

    pairs = enumerate(zip(case.specs, inputs, strict=True))
    specs = tuple(spec if kept(i) else fitted(i, spec, x) for i, (spec, x) in pairs)
    return replace(case, inputs=tuple(inputs), specs=specs, given_inputs=tuple(inputs))


def resized_placement(placement: Placement, case: Case) -> Placement:
    def fitted(layouts: Sequence[Layout], shapes: Any) -> tuple[Layout, ...]:
        pairs = zip(layouts, shapes, strict=True)
        return tuple(replace(x, shape=shape, strides=None) for x, shape in pairs)

    return replace(
        placement,
        inputs=fitted(placement.inputs, case.input_shapes),
        outputs=fitted(placement.outputs, case.output_shapes),
    )
