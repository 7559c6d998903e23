"""The tensors that a user's function gets: of its own library, type, device and strides."""

from typing import Any

import numpy as np

from workbench.backends.user.other_arrays import as_cupy, as_jax
from workbench.errors import Unsupported
from workbench.numerics.arrays import Array, as_array
from workbench.tensors.buffer import GUARD
from workbench.tensors.strides import contiguous_strides
from workbench.testcases.spec import Spec, is_torch

_ALIGNMENT = 64


class Loan:
    """One tensor, in memory that is otherwise filled with `pattern`, between two guard bands."""

    def __init__(self, spec: Spec, values: Array | None, pattern: int, library: str) -> None:
        self.spec, self._dtype = spec, np.dtype(spec.plain)
        self._strides = spec.strides or contiguous_strides(spec.shape)
        reaches = [(n - 1) * step for n, step in zip(spec.shape, self._strides, strict=True)]
        self._offset = spec.offset - sum(each for each in reaches if each < 0)
        length = (spec.offset + sum(map(abs, reaches)) + 1) * self._dtype.itemsize
        self._nbytes, length = length, length + 2 * GUARD - length % 8
        room = np.full((length + _ALIGNMENT) // 2, pattern, np.uint16).view(np.uint8)
        start = -room.ctypes.data % _ALIGNMENT
        self._memory: Any = room[start : start + length]
        if values is not None:
            self._view(self._memory)[...] = values.reshape(spec.shape)
        self._before = self._memory if library == "torch" else self._memory.copy()
        self.tensor: Any = self._on_device() if library == "torch" else self._view(self._memory)
        if library == "cupy":
            self._memory, self.tensor = as_cupy(self._memory, self.tensor)
        elif library == "jax":
            self.tensor = as_jax(self.tensor)

    def _view(self, memory: Array, dtype: Any = None) -> Array:
        size = self._dtype.itemsize
        strides = [step * size for step in self._strides]
        return np.ndarray(
            self.spec.shape, dtype or self._dtype, memory.data, GUARD + self._offset * size, strides
        )

    def _on_device(self) -> Any:
        import torch

        try:
            self._memory = torch.from_numpy(self._memory).to(self.spec.device, copy=True)
        except (RuntimeError, AssertionError) as error:
            raise Unsupported(
                f"PyTorch cannot use the device {self.spec.device}: {error}"
            ) from None
        # By DLPack it gets a storage of its own, without the guards, as the user's tensor had.
        inside = torch.from_dlpack(self._memory[GUARD : GUARD + self._nbytes])
        typed = inside.view(getattr(torch, self.spec.plain, torch.uint8))
        view = typed.as_strided(self.spec.shape, self._strides, self._offset)
        return view.detach().requires_grad_(self.spec.requires_grad)

    def is_under(self, result: Any) -> bool:
        """The result is this tensor, or a view of it."""
        if is_torch(result) and is_torch(self.tensor):
            return result.untyped_storage().data_ptr() == self._memory.data_ptr() + GUARD
        if hasattr(result, "__cuda_array_interface__") and hasattr(self.tensor, "base"):
            return getattr(result.data, "mem", None) is self.tensor.data.mem
        return isinstance(result, np.ndarray) and np.may_share_memory(result, self.tensor)

    def returned(self) -> tuple[Array, Array, bool]:
        """Its values now, which of them are as they were, and whether anything around them changed."""
        if self._is_unchanged():
            return self._view(self._before), np.array(True), False
        now, bits = as_array("memory", self._memory).copy(), f"u{self._dtype.itemsize}"
        values = self._view(now).copy()
        is_same = np.asarray(self._view(now, bits) == self._view(self._before, bits))
        self._view(now, bits)[...] = self._view(self._before, bits)
        return values, is_same, not np.array_equal(now, self._before)

    def _is_unchanged(self) -> bool:
        if getattr(self._memory, "is_cuda", False):  # sending is quicker than fetching
            return self._memory.equal(self._memory.new_tensor(self._before))
        now = as_array("memory", self._memory)
        return np.array_equal(now.view(np.uint64), self._before.view(np.uint64))


class ScaledLoan(Loan):
    """A tensor of a scaled format: its bytes, or a tuple if it has several parts."""

    def __init__(self, spec: Spec, values: Array, pattern: int, library: str) -> None:
        self.spec, self._values = spec, values
        self._loans = [
            Loan(
                Spec(shape=x.shape, dtype=x.dtype.name, axes=(), device=spec.device),
                x,
                pattern,
                library,
            )
            for x in spec.parts
        ]
        tensors = tuple(each.tensor for each in self._loans)
        self.tensor = tensors if len(tensors) > 1 else tensors[0]

    def is_under(self, result: Any) -> bool:
        return False

    def returned(self) -> tuple[Array, Array, bool]:
        _, same, damaged = zip(*(each.returned() for each in self._loans), strict=True)
        return self._values, np.array([each.all() for each in same]), any(damaged)
