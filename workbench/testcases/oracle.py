"""What a case's reference says: its values, what a kernel's may be, and what each slip would do."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from workbench.layers import registry
from workbench.layers.record import Params
from workbench.numerics.arrays import Array, Shape
from workbench.numerics.formats import FORMATS, Format
from workbench.numerics.precision import Precision
from workbench.programs.errors import Level, Model
from workbench.programs.graph import Program, leaf
from workbench.programs.mutant import Mutant
from workbench.programs.noise import Tensor, noise
from workbench.programs.on_device import outputs_on
from workbench.programs.quantized import offset_doubt
from workbench.programs.values import Values, emulation, evaluate, outputs_of, value_of
from workbench.tensors.placement import Placement
from workbench.testcases.case import Case
from workbench.testcases.placement import weight_formats

_KEPT = 1 << 16  # elements; a larger change is worked out again
_SAMPLE = 4096  # elements, among which the different ones are counted


def program_of(case: Case) -> Program:
    if case.reference is not None:
        return case.recording.program
    shapes = tuple((key, x.shape) for key, x in case.feeds.items())
    return _built_in(case.layer, tuple(case.params.items()), shapes, case.dtype)


@lru_cache(maxsize=1024)
def _built_in(layer: str, params: Any, shapes: Sequence[tuple[Any, Shape]], dtype: str) -> Program:
    leaves = {key: leaf(key, shape) for key, shape in shapes}
    return Program(registry.record(layer).outputs(Params(dict(params)), leaves, dtype))


def node_values(case: Case, emulating: Precision | None = None) -> tuple[Program, Values]:
    program = program_of(case)
    compute = emulation(program, emulating) if emulating else value_of
    return program, evaluate(program.live, case.feeds, compute)


def values(case: Case, emulating: Precision | None = None) -> list[Array]:
    """The outputs in float64, unrounded unless a precision is emulated."""
    program = program_of(case)
    return outputs_of(program, case.feeds, emulation(program, emulating) if emulating else value_of)


def flat(outputs: Sequence[Array]) -> Array:
    return np.concatenate(outputs, axis=None) if len(outputs) > 1 else outputs[0].ravel()


@dataclass(frozen=True, eq=False)
class Allowance:
    """For all the outputs, end to end. An infinite bound leaves that element open."""

    deviation: Array
    bound: Array

    @cached_property
    def weights(self) -> Array:
        """1 ÷ deviation, for the elements that have noise and are not open. Zero for the rest."""
        counts = (self.deviation > 0) & (self.bound < np.inf)
        return np.divide(1, self.deviation, out=np.zeros(counts.shape), where=counts)


@dataclass(frozen=True, eq=False)
class Oracle:
    """For a case that is held as `placement` says. It keeps what it has worked out."""

    case: Case
    placement: Placement
    # What printing may have lost, by an input's index; and for each output.
    input_doubts: Mapping[Any, Array] = field(default_factory=dict)
    output_doubts: Sequence[Array | None] = ()
    known: dict[Any, Any] = field(default_factory=dict, init=False)

    @cached_property
    def program(self) -> Program:
        return program_of(self.case)

    @property
    def values(self) -> Values:
        if "values" not in self.known:
            self.known["values"] = evaluate(self.program.nodes, self.case.feeds)
        return self.known["values"]

    @property
    def outputs(self) -> list[Array]:
        """For a case whose other values are too large to keep."""
        if "outputs" not in self.known:
            self.known["outputs"] = outputs_on(self.case.gpu, self.program, self.case.feeds)
        return self.known["outputs"]

    @cached_property
    def expected(self) -> Array:
        if "expected" not in self.known:
            outputs = self.known.get("outputs") or [self.values[n] for n in self.program.outputs]
            self.known["expected"] = flat(outputs)
        return self.known["expected"]

    @property
    def _fits(self) -> bool:
        if "fits" not in self.known:
            self.known["fits"] = not np.abs(self.expected).max() > self.largest
        return self.known["fits"]

    def lighten(self) -> None:
        """It keeps only what judging another output needs."""
        for key in [
            key for key in self.known if key in ("values", "terms") or isinstance(key, Mutant)
        ]:
            del self.known[key]

    @cached_property
    def formats(self) -> list[Format | None]:
        return [FORMATS.get(layout.dtype) for layout in self.placement.outputs]

    @cached_property
    def largest(self) -> float:
        return min((format.largest for format in self.formats if format), default=np.inf)

    @cached_property
    def independent(self) -> int:
        """How many independent errors the outputs have: equal values, and shared sums, round alike."""
        arrays = (self.values[node].ravel() for node in (*self.program.outputs, *self.program.sums))
        return min(np.unique(x[:: x.size // _SAMPLE + 1]).size for x in arrays)

    def split(self, values: Array) -> list[Array]:
        if len(self.program.outputs) == 1:
            return [values.reshape(self.program.outputs[0].shape)]
        ends = np.cumsum([node.size for node in self.program.outputs])
        parts = zip(np.split(values, ends[:-1]), self.program.outputs, strict=True)
        return [part.reshape(node.shape) for part, node in parts]

    def allowance(self, precision: Precision, level: Level = Level.WORST) -> Allowance:
        if (precision, level) not in self.known:
            model, terms = Model(precision, level), self.known.setdefault("terms", {})
            errors = noise(self.program, self.values, model, *self._held(precision), terms)
            deviation = np.sqrt(flat([each.variance for each in errors]))
            self.known[precision, level] = Allowance(deviation, flat([e.bound for e in errors]))
        return self.known[precision, level]

    @cached_property
    def _tensors(self) -> tuple[dict[int | str, Tensor], list[Tensor]]:
        dtypes: dict[Any, str] = dict(enumerate(each.dtype for each in self.placement.inputs))
        dtypes |= weight_formats(self.case, self.placement)
        inputs = {}
        for key, x in self.case.feeds.items():
            format, doubt = FORMATS.get(dtypes[key]), self.input_doubts.get(key)
            is_plain = bool(format and doubt is None and format.holds_plainly(x))
            inputs[key] = Tensor(format, doubt, is_plain)
        doubts = self.output_doubts or [None] * len(self.formats)
        return inputs, list(map(Tensor, self.formats, doubts))

    def _held(self, precision: Precision) -> tuple[dict[int | str, Tensor], list[Tensor]]:
        """With another storage than the placement's, every float tensor is taken to be of that."""
        inputs, outputs = self._tensors
        for i, spec in enumerate(getattr(self.case, "specs", ())):
            if spec.scaled:
                doubt = offset_doubt(spec.scaled, spec.parts, precision)
                inputs = inputs if doubt is None else inputs | {i: Tensor(inputs[i].format, doubt)}
        if precision.storage == self.placement.precision.storage:
            return inputs, outputs

        def narrowed(tensor: Tensor) -> Tensor:
            return Tensor(tensor.format and precision.format, tensor.doubt)

        return {key: narrowed(x) for key, x in inputs.items()}, list(map(narrowed, outputs))

    def placed(self, placement: Placement) -> "Oracle":
        """The same, for another placement of the same formats."""
        other = copy.copy(self)
        vars(other)["placement"] = placement
        return other

    def change(self, mutant: Mutant) -> Array:
        """The error of a kernel that has this slip, and no other."""
        if mutant in self.known:
            return self.known[mutant]
        change = self.error(self.mutated(mutant))
        if change.size <= _KEPT:
            self.known[mutant] = change
        return change

    def mutated(self, mutant: Mutant, amount: float = 1.0) -> Array:
        return flat(mutant.outputs(self.program, self.values, amount))

    def emulated(self, precision: Precision) -> Array:
        """The outputs under this precision, rounded to storage as it says."""
        if precision in self.known:
            return self.known[precision]
        pairs = zip(values(self.case, precision), self.formats, strict=True)
        found = flat([format.round(y, precision.rounding) if format else y for y, format in pairs])
        if found.size <= _KEPT:
            self.known[precision] = found
        return found

    def error(self, actual: Array) -> Array:
        """Signed. Where the answer does not fit its format, a store may overflow or saturate."""
        expected = self.expected
        with np.errstate(invalid="ignore"):
            error = actual - expected
            if self._fits and np.isfinite(error).all():
                return error
            top = np.where(np.abs(expected) > self.largest, 0.5, 1) * self.largest
            error = np.clip(actual, -top, top) - np.clip(expected, -top, top)
        is_same = (actual == expected) | np.isnan(actual) & np.isnan(expected)
        return np.where(is_same, 0, np.where(np.isnan(error), np.inf, error))
