"""A user's own reference for a layer that has a name: `reference=`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.errors import require
from workbench.layers.record import Layer, Weight
from workbench.numerics.arrays import Array, axis_names, checked_shape, is_float
from workbench.numerics.formats import is_float_type
from workbench.programs.graph import leaf
from workbench.references.numpy_tracer import NumpyTracer
from workbench.references.recording import Operand, Recording, Reference, record
from workbench.references.tracer import Kind
from workbench.testcases.signatures import accepts, parameters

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


def recorded(
    function: Callable[..., Any],
    params: Mapping[str, Any],
    arrays: Mapping[Any, Array],
    varies: Callable[[Any], bool],
) -> Recording:
    """It is called with the inputs, and with those weights and parameters that it has keywords for."""
    names = [key for key in arrays if isinstance(key, str)]
    count, takes_any = len(arrays) - len(names), parameters(function) is not None

    def call(tensors: list[Any]) -> Any:
        given = {**params, **dict(zip(names, tensors[count:], strict=True))}
        given = {n: x for n, x in given.items() if accepts(function, n, takes_any)}
        result = function(*tensors[:count], **({} if isinstance(function, np.ufunc) else given))
        return np.stack(result) if isinstance(result, list) else result

    def operand(key: Any, x: Array) -> Operand:
        if not is_float(x):
            return Operand(
                leaf(key, x.shape), x if x.dtype == bool else x.astype(np.int64), Kind.CONSTANT
            )
        return Operand(leaf(key, x.shape), x, Kind.VARYING if varies(key) else Kind.FIXED_NARROW)

    reference = Reference(call, NumpyTracer, lambda shape: axis_names(len(shape)))
    recording = record(reference, list(map(operand, arrays, arrays.values())))
    returned = recording.program.outputs[: len(recording.types) - len(recording.updates)]
    require(returned, "reference returned no arrays.")
    for node in returned:
        checked_shape("the result of reference", node.shape)
    return replace(recording, program=replace(recording.program, outputs=returned), updates=())


def result_type(said: str | None) -> str:
    """The type of a kernel's output."""
    if said is None or is_float_type(said):
        return "float32"
    return said if said in _DTYPES else "int32"
