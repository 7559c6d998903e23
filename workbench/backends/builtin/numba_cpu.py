"""The numba back end: compiles a kernel for its arguments' types, and runs it on threads."""

import hashlib
import importlib
import platform
import time
import types
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from workbench.backends.base import Backend, Job, Result
from workbench.backends.builtin.run import Launch, Run, dimensions
from workbench.backends.process.worker import running
from workbench.errors import Unsupported

PACKAGE = "workbench.kernels.cpu"


@dataclass(frozen=True, kw_only=True)
class Numba(Backend):
    name: str = "numba"
    isolate: bool = False
    built_in: ClassVar[bool] = True
    guarded: ClassVar[bool] = True

    def execute(self, job: Job) -> Result:
        ran, run = self.ran(job), Run(job, target="numba")
        run.plan()
        return run.result(ran, sum(self.launch(each, job) for each in run.launches))

    def device_name(self) -> str:
        return f"{platform.machine()} {_target()[1]}"

    def launch(self, launch: Launch, job: Job) -> float:
        arguments = launch_arguments(launch, job)
        signature = (*(each._numba_type_ for each in arguments[:-1]), launch.scalars.dtype)
        compiled, count = _built_in(launch.kernel, signature), launch.work[-1]
        if job.options.threads == 1:
            return self.call(compiled.entry_point, arguments, count, job)
        # A record goes by its address, and an operation as a word that nothing reads.
        scalars, words = np.array(launch.scalars), []
        for buffer in launch.buffers.values():
            words += [buffer.data.ctypes.data, *dimensions(buffer.layout)]
        words += [0] * bool(launch.operation) + [scalars.ctypes.data]
        entry = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
        team = _team(job.options.threads)
        with running(self.timeout):
            return team.run(entry, words, count)

    def call(
        self, kernel: Callable[..., None], arguments: Sequence[Any], count: int, job: Job
    ) -> float:
        """Each thread gets a range (first, last) of the `count` pieces of work."""
        threads = min(job.options.threads, count)
        edges = [count * i // threads for i in range(threads + 1)]
        with running(self.timeout):
            start = time.perf_counter()
            if threads == 1:
                kernel(*arguments, 0, count)
            else:
                list(_pool(threads).map(lambda *span: kernel(*arguments, *span), edges, edges[1:]))
            return time.perf_counter() - start


def launch_arguments(launch: Launch, job: Job) -> list[Any]:
    """The tensors, the operation if there is one, and the scalars."""
    tensor, arguments = _module("simd.tensor"), []
    for buffer in launch.buffers.values():
        sizes, dtype = dimensions(buffer.layout), buffer.layout.dtype
        if dtype == "float16" or launch.arithmetic == "half":
            _require_half_conversions()
        hint = sizes if job.options.shape_hint else None
        rounding = (
            job.placement.rounding
            if buffer.layout.elemsize == 2 * buffer.layout.pack
            else "nearest"
        )
        type_ = _tensor_type(dtype, launch.pack, launch.arithmetic, rounding, hint)
        arguments.append(tensor.Tensor(type_, buffer.data.ctypes.data, sizes))
    if launch.operation:
        operations = _module("operations")
        arguments.append(operations.Operation(operations.OperationType(launch.operation)))
    return [*arguments, launch.scalars]


@cache
def _module(name: str) -> Any:
    return importlib.import_module(f"{PACKAGE}.{name}")


@cache
def _tensor_type(*traits: Any) -> Any:
    tensor = _module("simd.tensor")
    return tensor.TensorType(tensor.Traits(*traits))


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads)


@cache
def _team(threads: int) -> Any:
    from workbench.backends.builtin.numba_team import Team

    return Team(threads)


@cache
def _target() -> tuple[str, str, str]:
    from numba.core.registry import cpu_target

    return cpu_target.target_context.codegen().magic_tuple()


def _require_half_conversions() -> None:
    triple, _, features = _target()
    if triple.startswith("x86") and "+f16c" not in features:
        raise Unsupported("float16 needs F16C, which this processor or NUMBA_CPU_NAME lacks")


@cache
def _shared_source() -> bytes:
    folder = Path(_module("operations").__file__).parent
    return b"".join(
        file.read_bytes() for file in sorted([folder / "operations.py", *folder.glob("simd/*.py")])
    )


@cache
def _built_in(name: str, signature: tuple[Any, ...]) -> Any:
    """One cache file for each signature and each state of the helpers.

    numba's own cache goes stale when a helper in another file changes, and two processes that add
    signatures to one file can swap them. Either would make a verdict a lie.
    """
    import numba

    module = _module(name)
    function = getattr(module, name)
    source = _shared_source() + Path(module.__file__).read_bytes()
    digest = hashlib.sha256(source + repr((signature, _target())).encode()).hexdigest()[:20]
    copy = types.FunctionType(function.__code__, function.__globals__, name)
    copy.__qualname__ = f"{name}_{digest}"
    *tensors, scalars = signature
    arguments = (*tensors, numba.from_dtype(scalars), numba.int64, numba.int64)
    (compiled,) = numba.njit(arguments, cache=True, no_rewrites=True, **COMPILER_OPTIONS)(
        copy
    ).overloads.values()
    return compiled


COMPILER_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
