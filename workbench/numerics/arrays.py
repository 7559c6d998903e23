"""Users' arrays and shapes, checked on the way in."""

import math
from collections.abc import Sequence
from os import PathLike
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from workbench.errors import WorkbenchError, require

Array = NDArray[Any]
Shape = tuple[int, ...]

MAX_ELEMENTS = 2**30  # kernels index with 32-bit integers
_NOT_NUMPYS = ("bfloat16", "float8", "float6_", "float4_")


def as_array(argument: str, values: Any) -> Array:
    """An array of real numbers, from an array, nested lists, or any library's tensor."""
    if isinstance(values, str | PathLike):
        raise WorkbenchError(
            f"{argument} must be an array, not {values!r:.80}. wb.read_tensor reads one from a file."
        )
    if hasattr(values, "detach"):
        tensor = values.detach().cpu()
        values = tensor.float() if type_name(tensor.dtype).startswith(_NOT_NUMPYS) else tensor
    try:
        array = _on_the_host(values)
    except (ValueError, TypeError, BufferError) as error:
        raise WorkbenchError(f"{argument} is not an array of numbers: {error}") from error
    if array.dtype.name.startswith(_NOT_NUMPYS):
        return array.astype(np.float32)
    require(array.dtype.kind in "biuf", f"{argument} must hold real numbers, not {array.dtype}.")
    return array


def _on_the_host(values: Any) -> Array:
    if hasattr(values, "__cuda_array_interface__") and hasattr(values, "get"):
        return values.get()  # CuPy: numpy's side of DLPack has no bfloat16
    if hasattr(values, "__dlpack__") and not hasattr(values, "__array__"):
        return np.from_dlpack(values)
    return np.asarray(values)


def dtype_name(dtype: Any) -> Any:
    """A numpy type by its name. Anything else stays as it is, for the caller to accept or refuse."""
    return np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else dtype


def type_name(dtype: Any) -> Any:
    """The same, for PyTorch's types too."""
    return str(dtype)[len("torch.") :] if type(dtype).__module__ == "torch" else dtype_name(dtype)


def is_float(values: Any) -> bool:
    return isinstance(values, np.ndarray) and (
        values.dtype.kind == "f" or values.dtype == ml_dtypes.bfloat16
    )


def checked_shape(argument: str, shape: Any) -> Shape:
    require(
        len(shape) and all(isinstance(n, int | np.integer) and n > 0 for n in shape),
        f"{argument} has shape {tuple(shape)}: it needs at least one axis, and every length must"
        " be a whole number, 1 or more.",
    )
    shape = tuple(map(int, shape))
    require(
        math.prod(shape) <= MAX_ELEMENTS,
        f"{argument} has shape {shape}, which is over the limit of {MAX_ELEMENTS:,} elements."
        " A function's kernel can be checked beyond that: make a small case, and pass stretch.",
    )
    return shape


def cycled(values: Array, shape: Shape) -> Array:
    """Cut or repeated along each axis."""
    return values[np.ix_(*(np.arange(n) % m for n, m in zip(shape, values.shape, strict=True)))]


def axis_names(rank: int) -> tuple[str, ...]:
    named = {1: "w", 2: "hw", 3: "chw", 4: "cdhw"}
    return tuple(named.get(rank, (f"axis{i}" for i in range(rank))))


def index_text(flat: int, shape: Shape, names: Sequence[str] = ()) -> str:
    """A flat index as `c=15 h=2 w=4`."""
    index = np.unravel_index(flat, shape)
    return " ".join(
        f"{name}={i}" for name, i in zip(names or axis_names(len(shape)), index, strict=True)
    )


def relative_l2(expected: Array, actual: Array) -> float:
    with np.errstate(all="ignore"):
        expected = expected.astype(np.float64, copy=False)
        error = np.linalg.norm((actual - expected).ravel())
        return float(error / np.linalg.norm(expected.ravel())) if error else 0.0


def error_of(expected: Array, actual: Array) -> Array:
    """|actual - expected|: zero where both are the same inf or NaN, infinite where only one is."""
    with np.errstate(invalid="ignore"):
        error = np.abs(np.subtract(actual, expected, dtype=np.float64))
    undefined = np.isnan(error)
    if undefined.any():
        same = (actual == expected) | ((actual != actual) & (expected != expected))
        error = np.where(undefined, np.where(same, 0, np.inf), error)
    return error


def over(error: Array, allowance: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.where(error == 0, 0, error / allowance)
