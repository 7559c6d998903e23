"""A tensor as CuPy or JAX has it."""

import importlib
from typing import Any

import numpy as np

from workbench.errors import Unsupported
from workbench.numerics.arrays import Array


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise Unsupported(f"{name} did not load: {error}") from None


def as_cupy(memory: Array, like: Array) -> tuple[Any, Any]:
    """A copy of `memory` on the GPU, and in it the view that `like` is of `memory`."""
    cupy = library("cupy")
    try:
        whole = cupy.asarray(memory)
    except RuntimeError as error:
        raise Unsupported(f"CuPy has no device: {error}") from None
    start = whole.data + (like.ctypes.data - memory.ctypes.data)
    return whole, cupy.ndarray(like.shape, like.dtype, start, like.strides)


def as_jax(values: Array) -> Any:
    """On its default device. Its arrays have no strides and cannot be written, so need no guards."""
    return library("jax.numpy").asarray(np.ascontiguousarray(values).reshape(values.shape))
