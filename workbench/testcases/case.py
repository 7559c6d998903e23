"""A case: one layer with its parameters, inputs and weights."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError, require, whole_number
from workbench.layers import registry
from workbench.layers.domain import Domain
from workbench.layers.record import Layer, Params
from workbench.numerics.arrays import Array, Shape, as_array, axis_names, checked_shape, is_float
from workbench.programs.graph import either, leaf
from workbench.programs.primitives import Input
from workbench.programs.values import holds
from workbench.references.recording import Recording
from workbench.room import require_room
from workbench.testcases import custom, filling
from workbench.testcases.data import SHARED_WITH_WEIGHTS
from workbench.testcases.literals import keywords, literal

LONGEST_LITERAL = 256  # elements; a longer array does not go into a line of source
_BYTES = 12  # for each element that is generated


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Case:
    """Immutable and picklable. Make one with `case`."""

    layer: str
    params: Params
    inputs: tuple[Array, ...]
    weights: Params
    output_shapes: tuple[Shape, ...]
    dtype: str
    strides: tuple[Shape | None, ...]
    reference: Callable[..., Any] | None
    # The arguments that made it, so that it can be made again with changes.
    given_inputs: tuple[Shape | Array, ...] = ()
    given: Mapping[str, Any] = field(default_factory=dict)
    result_types: tuple[str, ...] = ()  # of an operator that only the user's reference describes
    # Of the user's reference. It is shared with the cases that hold other values.
    recordings: dict[Any, Recording] = field(default_factory=dict, metadata={"saved": False})

    def __post_init__(self) -> None:
        def read_only(array: Array) -> Array:
            view = array.view()
            view.flags.writeable = False
            return view

        object.__setattr__(self, "inputs", tuple(map(read_only, self.inputs)))
        object.__setattr__(
            self, "weights", Params({k: read_only(w) for k, w in self.weights.items()})
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "recordings": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.__post_init__()

    @property
    def record(self) -> Layer:
        return _record(self.layer, self.reference)

    @property
    def input_shapes(self) -> tuple[Shape, ...]:
        return tuple(x.shape for x in self.inputs)

    @property
    def feeds(self) -> dict[int | str, Array]:
        return {**dict(enumerate(self.inputs)), **self.weights}  # type: ignore[dict-item]

    @property
    def gpu(self) -> str | None:
        """PyTorch's name for the one that its tensors are on."""
        return None

    def varies(self, key: int | str) -> bool:
        """Added data may change this input or weight, and keep the program."""
        return is_float(self.feeds[key]) and not (self.record.is_users and isinstance(key, str))

    def domain(self, index: int) -> Domain:
        return self.record.domain(self.params, index)

    def axis_names(self, shape: Shape) -> tuple[str, ...]:
        return axis_names(len(shape))

    @property
    def recording(self) -> Recording:
        """Of the user's reference. It is made again for data that takes another branch."""
        key = self.fixed_data()
        if key not in self.recordings:
            self.recordings[key] = self.recorded()
        known = self.recordings[key]
        return known if holds(known.program, self.feeds) else self.recorded()

    def fixed_data(self) -> Any:
        """A key for what a recording has taken in as constants."""
        return tuple(hash(x.tobytes()) for key, x in self.feeds.items() if not self.varies(key))

    def recorded(self) -> Recording:
        assert self.reference is not None
        own = custom.recorded(self.reference, self.params, self.feeds, self.varies)
        given, shapes = tuple(node.shape for node in own.program.outputs), self.output_shapes
        require(shapes in ((), given), f"reference gave shapes {given}, but the case has {shapes}.")
        if self.record.is_users:
            return own
        # The built-in formula is another usual one.
        leaves = {n.op.key: n for n in own.program.nodes if isinstance(n.op, Input)}
        leaves = {key: leaves.get(key) or leaf(key, x.shape) for key, x in self.feeds.items()}
        usual = self.record.outputs(self.params, leaves, self.dtype)
        outputs = tuple(map(either, own.program.outputs, usual))
        return dataclasses.replace(own, program=dataclasses.replace(own.program, outputs=outputs))

    def replace(self, **changes: Any) -> Case:
        """The case made again with other keywords, or with other `inputs` (a list)."""
        inputs = changes.pop("inputs", self.given_inputs)
        require(
            isinstance(inputs, list | tuple) and not any(isinstance(x, Number) for x in inputs),
            "inputs must be a list with a shape or an array for each input, such as [(8, 5, 7)].",
        )
        return case(self.layer, *inputs, **{**self.given, **changes})

    def holding(self, inputs: Sequence[Array], weights: Mapping[str, Array]) -> Case:
        """The same layer on other values of the same shapes, unchecked."""
        given = {**self.given, "weights": dict(weights)}
        return dataclasses.replace(
            self,
            inputs=tuple(inputs),
            weights=Params(weights),
            given_inputs=tuple(inputs),
            given=given,
        )

    def source(self, longest: float = LONGEST_LITERAL) -> str | None:
        """The call that makes this case, unless it holds an array of over `longest` elements."""
        arrays = [*self.given_inputs, *self.given.get("weights", {}).values()]
        if any(isinstance(x, np.ndarray) and x.size > longest for x in arrays):
            return None
        arguments = [literal(self.layer), *map(literal, self.given_inputs)]
        return f"wb.case({', '.join([*arguments, *keywords(self.given)])})"

    def __str__(self) -> str:
        inputs, outputs = (", ".join(map(str, s)) for s in (self.input_shapes, self.output_shapes))
        return f"{self.layer} {inputs} -> {outputs}"

    def __repr__(self) -> str:
        return self.source() or f"<Case {self}>"

    @property
    def __name__(self) -> str:
        """What pytest puts in the id of a test that is parametrised over cases."""
        plain = {k: v for k, v in self.given.items() if k not in ("weights", "reference")}
        shapes = ("x".join(map(str, shape)) for shape in self.input_shapes)
        parts = (self.layer, *shapes, *keywords(plain))
        return "-".join(parts).replace(" ", "").replace('"', "")


def case(
    layer: str,
    /,
    *inputs: Any,
    weights: Mapping[str, Any] | None = None,
    data: Any = "uniform",
    seed: int = 0,
    dtype: Any = None,
    strides: Sequence[Sequence[int] | None] | None = None,
    reference: Callable[..., Any] | None = None,
    **params: Any,
) -> Case:
    """For a layer's name. `make.case` has the meaning of the arguments."""
    require(
        isinstance(layer, str),
        f"layer={layer!r} must be a name, such as 'Convolution', or a function.",
    )
    require(reference is None or callable(reference), f"reference={reference!r} is not a function.")
    record = _record(layer, reference)
    try:
        require(isinstance(weights, Mapping | None), "weights must map names to arrays.")
        sources = tuple(filling.shape_or_array(f"input {i}", x) for i, x in enumerate(inputs))
        shapes = [x if isinstance(x, tuple) else x.shape for x in sources]
        p = Params(params) if record.is_users else resolved(record, params, shapes)
        declared = record.shapes(p, shapes)  # before any memory is taken
        declared = [checked_shape("the output", shape) for shape in declared]
        every = [*shapes, *(each.shape for each in record.weights(p).values())]
        require_room(_BYTES * sum(map(math.prod, every)), every)
        element, types = filling.element_types(record, p, dtype, sources)
        seed = whole_number("seed", seed, 0)
        draws = tuple(data) if isinstance(data, tuple | list) else (data,) * len(sources)
        require(
            len(draws) == len(sources),
            f"data has {len(draws)} generators for {len(sources)} inputs.",
        )
        arrays = tuple(
            filling.filled(f"input {i}", source, draw, seed, types[i], record.domain(p, i))
            for i, (source, draw) in enumerate(zip(sources, draws, strict=True))
        )
        supplied = {name: as_array(name, array) for name, array in (weights or {}).items()}
        specs = custom.weights(supplied) if record.is_users else record.weights(p)
        shared = draws[0] if draws and draws[0] in SHARED_WITH_WEIGHTS else "uniform"
        filled = filling.filled_weights(specs, supplied, shared, seed)
        steps = filling.checked_strides(record, strides, shapes)
        arrays = tuple(map(filling.aliased, sources, arrays, steps))
    except WorkbenchError as error:
        raise type(error)(f"{layer}: {error}") from error.__cause__
    extras = {
        "weights": {name: filled[name] for name in supplied} or None,
        "data": None if data == "uniform" else data,
        "seed": seed or None,
        "dtype": dtype and element,
        "strides": strides and steps,
        "reference": reference,
    }
    given = {name: p[name] for name in _needed(record, params, p, shapes)} | {
        k: v for k, v in extras.items() if v is not None
    }
    kept = tuple(s if isinstance(s, tuple) else x for s, x in zip(sources, arrays, strict=True))
    made = Case(
        layer=layer,
        params=p,
        inputs=arrays,
        weights=Params(filled),
        output_shapes=tuple(declared),
        dtype=element,
        strides=steps,
        reference=reference,
        given_inputs=kept,
        given=given,
    )
    return _with_results(made) if record.is_users else made


def _with_results(made: Case) -> Case:
    try:
        recording = made.recording
    except WorkbenchError as error:
        raise WorkbenchError(f"{made.layer}: {error}") from error.__cause__
    shapes = tuple(node.shape for node in recording.program.outputs)
    types = tuple(map(custom.result_type, recording.types[: len(shapes)]))
    return dataclasses.replace(made, output_shapes=shapes, result_types=types)


def cases(layer: str) -> list[Case]:
    """A layer's built-in boundary cases."""
    return [case(layer, *s.inputs, **s.keywords) for s in registry.record(layer).samples]


def checked_case(value: Any) -> Case:
    require(isinstance(value, Case), f"case={value!r} is not a case: make one with wb.case().")
    return value


def resolved(record: Layer, given: Mapping[str, Any], shapes: Sequence[Shape]) -> Params:
    """The parameters, with those that follow from the input shapes filled in or verified."""
    p = record.resolve(given)
    arity = record.arity(p)
    require(
        len(shapes) == arity or (arity is None and shapes),
        f"it takes {'1 or more' if arity is None else arity} input(s), got {len(shapes)}."
        " Give each as a shape, such as (8, 5, 7), or an array.",
    )
    derived = record.derive(p, shapes)
    for name, value in derived.items():
        require(
            name not in given or p[name] == value,
            f"{name}={p[name]} does not fit inputs {', '.join(map(str, shapes))}, which need {value}.",
        )
    return Params({**p, **derived})


def _needed(
    record: Layer, given: Mapping[str, Any], p: Params, shapes: Sequence[Shape]
) -> list[str]:
    """Less the sizes that follow from the rest, which would stand in the way of `replace`."""
    for size in sorted(record.derive(p, shapes).keys() & given.keys()):
        rest = {name: value for name, value in given.items() if name != size}
        with suppress(WorkbenchError):
            given = rest if resolved(record, rest, shapes) == p else given
    return list(given)


def _record(layer: str, reference: Callable[..., Any] | None) -> Layer:
    if reference is not None and layer not in registry.records():
        return custom.RECORD
    return registry.records().get(layer) or registry.record(layer)
