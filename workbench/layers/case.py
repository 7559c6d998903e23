"""A case: one layer with its parameters, inputs and weights."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError, known_names, one_of, require, whole_number
from workbench.layers import custom, registry
from workbench.layers.data import GENERATORS, SHARED_WITH_WEIGHTS, Domain, generate
from workbench.layers.record import Layer, Params, Weight
from workbench.tensors.arrays import Array, Shape, as_array, checked_shape
from workbench.tensors.formats import FORMATS

_LONGEST_LITERAL = 256  # elements; a longer array does not go into a line of source


@dataclass(frozen=True, eq=False, repr=False)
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
    gives_floats: bool = False  # a reference of the user's own does, whatever its inputs are

    def __post_init__(self) -> None:
        def read_only(array: Array) -> Array:
            view = array.view()
            view.flags.writeable = False
            return view

        object.__setattr__(self, "inputs", tuple(map(read_only, self.inputs)))
        object.__setattr__(
            self, "weights", Params({k: read_only(w) for k, w in self.weights.items()})
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.__post_init__()

    @property
    def record(self) -> Layer:
        return _record(self.layer, self.reference)

    @property
    def input_shapes(self) -> tuple[Shape, ...]:
        return tuple(x.shape for x in self.inputs)

    def replace(self, **changes: Any) -> Case:
        """The case made again with other keywords, or with other `inputs` (a list)."""
        inputs = changes.pop("inputs", self.given_inputs)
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

    def source(self, longest: float = _LONGEST_LITERAL) -> str | None:
        """The call that makes this case, unless it holds an array of over `longest` elements."""
        arrays = [*self.given_inputs, *self.given.get("weights", {}).values()]
        if any(isinstance(x, np.ndarray) and x.size > longest for x in arrays):
            return None
        arguments = [literal(self.layer), *map(literal, self.given_inputs)]
        arguments += [f"{name}={literal(value)}" for name, value in self.given.items()]
        return f"wb.case({', '.join(arguments)})"

    def __str__(self) -> str:
        inputs, outputs = (", ".join(map(str, s)) for s in (self.input_shapes, self.output_shapes))
        return f"{self.layer} {inputs} -> {outputs}"

    def __repr__(self) -> str:
        return self.source() or f"<Case {self}>"


def literal(value: Any) -> str:
    """Python source for a value. A function goes by its name."""
    if isinstance(value, np.ndarray):
        items = value.astype(str).astype(float) if value.dtype.kind == "f" else value
        text = repr(items.tolist()).replace("nan", "np.nan").replace("inf", "np.inf")
        return f'np.array({text}, "{value.dtype}")'
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(k)}: {literal(v)}" for k, v in value.items()) + "}"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
    if isinstance(value, str) and value.isidentifier():
        return f'"{value}"'
    if isinstance(value, float) and not np.isfinite(value):
        return f'float("{value}")'
    if callable(value):
        name = getattr(value, "__name__", "")
        return name if name.isidentifier() else "function"
    return repr(value.item() if isinstance(value, np.generic) else value)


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
    """A layer with ncnn's parameter names. Each input is a shape (a tuple) or an array.

    Shapes, and weights that are not given, are filled from `seed` by `data`: a generator's name,
    a function of (rng, shape), or a tuple of these, one for each input. `reference` is your own
    numpy function for the layer, and lets `layer` be any name.
    """
    require(isinstance(layer, str), f"layer={layer!r} must be a name, such as 'Convolution'.")
    require(reference is None or callable(reference), f"reference={reference!r} is not a function.")
    record, gives_floats = _record(layer, reference), False
    try:
        require(isinstance(weights, Mapping | None), "weights must map names to arrays.")
        sources = tuple(_source(f"input {i}", x) for i, x in enumerate(inputs))
        shapes = [x if isinstance(x, tuple) else x.shape for x in sources]
        p = resolved(record, params, shapes) if record.samples else Params(params)
        declared = record.shapes(p, shapes)  # before any memory is taken
        declared = [checked_shape("the output", shape) for shape in declared]
        element = _element_type(record.dtypes(p), dtype, sources)
        seed = whole_number("seed", seed, 0)
        draws = tuple(data) if isinstance(data, tuple | list) else (data,) * len(sources)
        require(
            len(draws) == len(sources),
            f"data has {len(draws)} generators for {len(sources)} inputs.",
        )
        arrays = tuple(
            _filled(f"input {i}", source, draw, seed, element, record.domain(p, i))
            for i, (source, draw) in enumerate(zip(sources, draws, strict=True))
        )
        supplied = {name: as_array(name, array) for name, array in (weights or {}).items()}
        specs = record.weights(p) if record.samples else custom.weights(supplied)
        shared = draws[0] if draws and draws[0] in SHARED_WITH_WEIGHTS else "uniform"
        filled = _weights(specs, supplied, shared, seed)
        steps = _strides(record, strides, shapes)
        arrays = tuple(map(_aliased, sources, arrays, steps))
        if not record.samples:
            assert reference is not None
            results = custom.call(reference, p, arrays, filled)
            declared = [y.shape for y in results]
            gives_floats = any(y.dtype.kind == "f" for y in results)
    except WorkbenchError as error:
        raise WorkbenchError(f"{layer}: {error}") from error.__cause__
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
    return Case(
        layer,
        p,
        arrays,
        Params(filled),
        tuple(declared),
        element,
        steps,
        reference,
        kept,
        given,
        gives_floats,
    )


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


def _source(argument: str, value: Any) -> Shape | Array:
    if isinstance(value, tuple):
        return checked_shape(argument, value)
    array = as_array(argument, value)
    checked_shape(argument, array.shape)
    return array


def _element_type(allowed: Sequence[str], dtype: Any, sources: Sequence[Shape | Array]) -> str:
    if dtype is not None:
        name = np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else dtype
        return one_of("dtype", name, allowed)
    held = {x.dtype.name for x in sources if isinstance(x, np.ndarray)}
    if len(held) == 1 and held <= set(allowed):
        return held.pop()
    narrow = held - {"float64", "int64", *allowed} - set(FORMATS)
    require(
        not narrow or len(allowed) == 1,
        f"inputs of type {', '.join(sorted(narrow))} are not allowed. Use {', '.join(allowed)}.",
    )
    return allowed[0]


def _filled(
    argument: str, source: Shape | Array, draw: Any, seed: int, dtype: str, domain: Domain
) -> Array:
    if not callable(draw):
        one_of("data", draw, GENERATORS)
    if isinstance(source, np.ndarray):
        return _converted(argument, source, dtype)
    # One stream per name, so that changing one array leaves the others as they were.
    rng = np.random.default_rng([seed, zlib.crc32(argument.encode())])
    if not callable(draw):
        return generate(draw, rng, source, dtype, domain)
    values = as_array(f"data for {argument}", draw(rng, source))
    require(values.shape == source, f"data gave shape {values.shape} for {argument}, not {source}.")
    return _converted(argument, values, dtype)


def _converted(argument: str, values: Array, dtype: str) -> Array:
    with np.errstate(all="ignore"):
        copy = np.array(values, dtype, order="C")
    if dtype not in FORMATS:
        require(np.array_equal(copy, values), f"{argument} has values that {dtype} cannot hold.")
    return copy


def _weights(
    specs: Mapping[str, Weight], supplied: Mapping[str, Array], draw: str, seed: int
) -> dict[str, Array]:
    known_names("weight", supplied, specs)
    filled = {}
    for name, spec in specs.items():
        source: Shape | Array = checked_shape(name, spec.shape)
        if name in supplied:
            array = supplied[name]
            # A flat array is how a .bin file holds it. Any other shape may be a transposed one.
            lengths = [n for n in array.shape if n != 1]
            require(
                lengths in ([n for n in spec.shape if n != 1], [np.prod(spec.shape)]),
                f"{name} has shape {array.shape}, but must be {spec.shape}.",
            )
            source = array.reshape(spec.shape)
        as_floats = spec.from_floats and name in supplied and supplied[name].dtype.kind == "f"
        dtype = "float32" if as_floats else spec.dtype
        filled[name] = _filled(name, source, draw, seed, dtype, spec.domain)
    for name, spec in specs.items():
        if spec.from_floats and filled[name].dtype != spec.dtype:
            filled[name] = spec.from_floats(filled[name], filled)
    return filled


def _strides(record: Layer, strides: Any, shapes: Sequence[Shape]) -> tuple[Shape | None, ...]:
    if strides is None:
        return (None,) * len(shapes)
    require(record.strided, "strides is not accepted: this layer's inputs are contiguous.")
    require(
        isinstance(strides, tuple | list) and len(strides) == len(shapes),
        f"strides={strides!r} must be a list with one tuple (or None) for each input.",
    )
    checked: list[Shape | None] = []
    for steps, shape in zip(strides, shapes, strict=True):
        if steps is not None:
            require(np.shape(steps) == (len(shape),), f"strides {steps} do not fit shape {shape}.")
            steps = tuple(whole_number("strides", step, 0) for step in steps)
            checked_shape("the strided input", (1 + int(np.dot(np.subtract(shape, 1), steps)),))
        checked.append(steps)
    return tuple(checked)


def _aliased(source: Shape | Array, values: Array, steps: Shape | None) -> Array:
    """Where strides overlap, the elements that share a place have one value."""
    if steps is None:
        return values
    places = sum(np.ix_(*(np.arange(n) * s for n, s in zip(values.shape, steps, strict=True))))
    _, first, owner = np.unique(places, return_index=True, return_inverse=True)
    shared = values.ravel()[first][owner].reshape(values.shape)
    require(
        isinstance(source, tuple) or shared.tobytes() == values.tobytes(),
        f"strides {steps} put two different elements of shape {values.shape} in one place.",
    )
    return shared
