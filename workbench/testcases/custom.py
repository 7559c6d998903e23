"""A user's own reference, which a program holds as one opaque primitive."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError, require
from workbench.layers.record import Layer, Weight
from workbench.numerics.arrays import Array, Shape, as_array, checked_shape, is_float
from workbench.programs.graph import Node
from workbench.programs.primitives import Opaque

NOTE = "The allowance was estimated by perturbing the inputs of your reference."
_DTYPES = ("float32", "float16", "int8", "uint8", "int16", "int32", "bool")

RECORD = Layer(
    name="custom",
    shapes=lambda p, shapes: [],
    reference=lambda p: [],
    samples=(),
    dtypes=lambda p: _DTYPES,
    in_ncnn=False,
    is_users=True,
)


def weights(supplied: Mapping[str, Array]) -> dict[str, Weight]:
    return {name: Weight(array.shape) for name, array in supplied.items()}


def call(
    function: Callable[..., Any],
    params: Mapping[str, Any],
    inputs: Sequence[Array],
    weights: Mapping[str, Array],
) -> list[Array]:
    """Call it on float64 inputs, with those weights and parameters that it has keywords for."""
    keywords = {**params, **{name: _wide(array) for name, array in weights.items()}}
    accepted: Mapping[str, Any] = {}
    with suppress(ValueError):  # a function written in C may have no signature
        accepted = {} if isinstance(function, np.ufunc) else inspect.signature(function).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in accepted.values()):
        keywords = {name: value for name, value in keywords.items() if name in accepted}
    try:
        with np.errstate(all="ignore"):
            result = function(*map(_wide, inputs), **keywords)
    except Exception as error:
        raise WorkbenchError(f"reference raised {type(error).__name__}: {error}") from error
    results = result if isinstance(result, tuple) else (result,)
    outputs = [np.atleast_1d(as_array("the result of reference", y)) for y in results]
    require(outputs, "reference returned no arrays.")
    for y in outputs:
        checked_shape("the result of reference", y.shape)
    return outputs


def recorded(
    function: Callable[..., Any],
    params: Mapping[str, Any],
    leaves: Mapping[int | str, Node],
    dtypes: Sequence[np.dtype[Any]],
    shapes: Sequence[Shape],
) -> list[Node]:
    """A node for each result. `dtypes` are those of the leaves: the inputs, and then the weights."""
    names = [key for key in leaves if isinstance(key, str)]
    count = len(leaves) - len(names)

    def results(*operands: Array) -> list[Array]:
        pairs = zip(operands, dtypes, strict=True)
        xs = [x if dtype.kind == "f" else x.astype(dtype) for x, dtype in pairs]
        outputs = call(function, params, xs[:count], dict(zip(names, xs[count:], strict=True)))
        given = tuple(y.shape for y in outputs)
        require(given == shapes, f"reference gave shapes {given}, but the case has {shapes}.")
        return outputs

    floats = tuple(dtype.kind == "f" for dtype in dtypes)
    return [
        Node(Opaque(results, i, floats, count), list(leaves.values()), shape)
        for i, shape in enumerate(shapes)
    ]


def result_type(result: Array) -> str:
    """The type of a kernel's output."""
    if is_float(result):
        return "float32"
    return result.dtype.name if result.dtype.name in _DTYPES else "int32"


def _wide(array: Array) -> Array:
    kind = array.dtype.kind
    return array.astype(np.int64 if kind in "iu" else bool if kind == "b" else np.float64)
