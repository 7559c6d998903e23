"""The numba back end: compiles a kernel for its arguments' types, and runs it on threads."""

import gc
import hashlib
import importlib
import platform
import time
import types
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from workbench.backends.base import Backend, Job, Result
from workbench.backends.builtin.planning import plan
from workbench.backends.builtin.run import Launch, Run, dimensions
from workbench.backends.process.serving import running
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
        plan(run)
        return run.result(ran, sum(self.launch(each, job) for each in run.launches))

    def device_name(self) -> str:
        return f"{platform.machine()} {_target()[1]}"

    def launch(self, launch: Launch, job: Job) -> float:
        arguments = launch_arguments(launch, job)
        signature = (*(each._numba_type_ for each in arguments[:-1]), launch.scalars.dtype)
        count = launch.work[-1]
        if job.options.threads == 1:
            return self.call(_built_in(launch.kernel, signature), arguments, count, job)
        entry, team = _c_entry(launch.kernel, signature), _team(job.options.threads)
        tensors = np.frombuffer(b"".join(each.words for each in arguments[:-1]), np.int64).copy()
        scalars = np.array(launch.scalars)
        with running(self.timeout):
            return team.run(entry.address, tensors.ctypes.data, scalars.ctypes.data, count)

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


@contextmanager
def without_collection() -> Iterator[None]:
    """Around a build, whose many small objects would keep the garbage collector busy."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@cache
def _built_in(name: str, signature: tuple[Any, ...]) -> Any:
    import numba

    from workbench.backends.devices.numba_cache import with_cache

    *tensors, scalars = signature
    arguments = (*tensors, numba.from_dtype(scalars), numba.int64, numba.int64)
    function = _cachable(getattr(_module(name), name), name, signature)
    # The rewriting passes are for array expressions, which these kernels do not have.
    kernel = with_cache(numba.njit(no_rewrites=True, **COMPILER_OPTIONS)(function))
    with without_collection():
        kernel.compile(arguments)
    kernel.disable_compile()
    return kernel


@cache
def _c_entry(name: str, signature: tuple[Any, ...]) -> Any:
    """The kernel as a C function, which a team's threads can call without Python."""
    from numba import carray, from_dtype, int64, types
    from numba.core.ccallback import CFunc

    from workbench.backends.devices.numba_cache import with_cache

    *tensors, scalars = signature
    kernel = _built_in(name, signature)
    function = _cachable(_enter, name, signature, kernel=kernel, carray=carray)
    pointers = map(types.CPointer, (types.Tuple(tensors), from_dtype(scalars)))
    entry = with_cache(CFunc(function, ((*pointers, int64, int64), int64), {}, {}))
    entry.compile()
    return entry


def _enter(tensors: Any, scalars: Any, first: int, last: int) -> int:
    kernel(*tensors[0], carray(scalars, 1)[0], first, last)  # type: ignore[name-defined]  # noqa: F821
    return 1  # a cfunc that raises gives 0


def _cachable(function: Any, name: str, signature: tuple[Any, ...], **names: Any) -> Any:
    """A copy, with more global `names`, and a cache file for this signature and state of the source.

    numba's own cache goes stale when a helper in another file changes, and two processes that add
    signatures to one file can swap them. Either would make a verdict a lie.
    """
    source = _shared_source() + Path(_module(name).__file__).read_bytes()
    digest = hashlib.sha256(source + repr((signature, _target())).encode()).hexdigest()[:20]
    copy = types.FunctionType(function.__code__, function.__globals__ | names, function.__name__)
    copy.__qualname__ = f"{function.__name__}_{digest}"
    return copy


COMPILER_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
