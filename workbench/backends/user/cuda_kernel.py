"""A user's CUDA kernel."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from os import PathLike
from typing import Any, ClassVar

from workbench.backends.base import Backend
from workbench.backends.devices import c_text
from workbench.backends.devices.cuda_device import cuda_device
from workbench.backends.devices.device import Device
from workbench.backends.devices.work_sizes import as_sizes
from workbench.backends.user.call import Call
from workbench.backends.user.source_kernel import SourceKernel
from workbench.errors import Crashed


@dataclass(frozen=True, kw_only=True, eq=False)
class CUDAKernel(SourceKernel):
    language: ClassVar[str] = "cuda"
    suffixes: ClassVar[tuple[str, ...]] = (".cu", ".cuh")
    launch_settings: ClassVar[tuple[str, ...]] = ("grid", "block", "shared")
    guards_starts: ClassVar[bool] = False

    @staticmethod
    def names(text: str) -> list[str]:
        return [each.name for each in c_text.definitions(text) if "__global__" in each.head]

    def found(self) -> Device:
        return cuda_device(self.device)

    def sizes(self, call: Call, given: Mapping[str, Any]) -> dict[str, Any]:
        block, grid, shared = as_sizes("block", given["block"]), given["grid"], given["shared"]
        if not (isinstance(shared, Integral) and int(shared) >= 0):
            raise Crashed(f"shared={shared!r} must be a number of bytes.")
        grid = -(-call.y.numel // block[0]) if grid is None else grid
        return {"grid": as_sizes("grid", grid), "block": block, "shared": int(shared)}


def cuda_kernel(
    source: str | PathLike[str],
    name: str | None = None,
    *,
    args: Callable[[Call], Sequence[Any]],
    weights: Callable[[Call], Any] | None = None,
    grid: Any = None,
    block: Any = 256,
    shared: Any = 0,
    flags: Any = (),
    include: Any = (),
    padding: str = "any",
    gaps: bool = True,
) -> Backend:
    """A back end that builds your CUDA kernel with NVRTC and runs it on guarded buffers, in the worker.

    By default there is a thread for each element of the output. `shared` is dynamic shared memory, in
    bytes. docs/kernels.md describes the record that the functions take.
    """
    return CUDAKernel.of(**locals())
