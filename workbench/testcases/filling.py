"""The arrays of a case: checked and copied if they are given, and generated if not."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from workbench.errors import known_names, one_of, require, whole_number
from workbench.layers.domain import Domain
from workbench.layers.record import Layer, Params, Weight
from workbench.numerics.arrays import Array, Shape, as_array, checked_shape, dtype_name, is_float
from workbench.numerics.formats import FORMATS
from workbench.testcases.data import GENERATORS, generate


def shape_or_array(argument: str, value: Any) -> Shape | Array:
    if isinstance(value, tuple):
        return checked_shape(argument, value)
    if isinstance(value, list) and 0 < len(value) <= 4:
        require(
            not all(type(n) is int and n > 0 for n in value),
            f"{argument}, {value}, could be a shape or values. Write {tuple(value)} for a shape,"
            f" or np.array({value}) for values.",
        )
    array = as_array(argument, value)
    checked_shape(argument, array.shape)
    return array


def element_types(
    record: Layer, p: Params, dtype: Any, sources: Sequence[Shape | Array]
) -> tuple[str, list[str]]:
    """The case's type, and each input's. Beside another type, the user's own integers keep theirs."""
    own = [x.dtype.name if isinstance(x, np.ndarray) and not is_float(x) else "" for x in sources]
    if not record.is_users or len(set(own)) < 2:
        own = [""] * len(sources)
    rest = [x for x, name in zip(sources, own, strict=True) if not name]
    element = _element_type(record.dtypes(p), dtype, rest)
    return element, [name or element for name in own]


def _element_type(allowed: Sequence[str], dtype: Any, sources: Sequence[Shape | Array]) -> str:
    if dtype is not None:
        return one_of("dtype", dtype_name(dtype), allowed)
    held = {x.dtype.name for x in sources if isinstance(x, np.ndarray)}
    if len(held) == 1 and held <= set(allowed):
        return held.pop()
    narrow = held - {"float64", "int64", *allowed} - set(FORMATS)
    require(
        not narrow or len(allowed) == 1,
        f"inputs of type {', '.join(sorted(narrow))} are not allowed. Use {', '.join(allowed)}.",
    )
    return allowed[0]


def filled(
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


def filled_weights(
    specs: Mapping[str, Weight], supplied: Mapping[str, Array], draw: str, seed: int
) -> dict[str, Array]:
    known_names("weight", supplied, specs)
    made = {}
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
        made[name] = filled(name, source, draw, seed, dtype, spec.domain)
    for name, spec in specs.items():
        if spec.from_floats and made[name].dtype != spec.dtype:
            made[name] = spec.from_floats(made[name], made)
    return made


def checked_strides(
    record: Layer, strides: Any, shapes: Sequence[Shape]
) -> tuple[Shape | None, ...]:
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


def aliased(source: Shape | Array, values: Array, steps: Shape | None) -> Array:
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
