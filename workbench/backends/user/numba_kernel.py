"""A user's numba kernel."""

import hashlib
import inspect
import linecache
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from workbench.backends.base import Backend, Job, Result, variable_name
from workbench.backends.builtin.numba_cpu import (
    COMPILER_OPTIONS,
    Numba,
    launch_arguments,
    without_collection,
)
from workbench.backends.devices.device import DID_NOT_BUILD, check_count
from workbench.backends.process.pickling import pickled
from workbench.backends.process.serving import running
from workbench.backends.user.call import Call, check_functions, own_call
from workbench.backends.user.stand_in import built_in_launches
from workbench.errors import Crashed, Unsupported, require
from workbench.interrupts import held
from workbench.tensors.buffer import Buffer

_MOST_KEPT = 64
_dispatchers: dict[bytes, Any] = {}  # by the function's code and all that it refers to


@dataclass(frozen=True, kw_only=True, eq=False)
class NumbaKernel(Numba):
    isolate: bool = True
    function: Callable[..., Any] | str
    flags: dict[str, Any]
    args: Callable[[Call], Sequence[Any]] | None
    weights: Any
    built_in: ClassVar[bool] = False

    __eq__, __hash__ = object.__eq__, object.__hash__

    def functions(self) -> tuple[Any, ...]:
        return self.function, self.args, self.weights

    def execute(self, job: Job) -> Result:
        ran, kernel = self.ran(job), self._dispatcher()
        if self.args is not None:
            run, call = own_call(job, self.weights)
            step, *more = call.steps(self.args)
            if more:
                raise Crashed("A numba kernel is one launch. Call the others from it.")
            values = [_raw(each) if isinstance(each, Buffer) else each for each in step.arguments]
            _compile(kernel, values)
            if self.flags.get("parallel"):
                import numba

                if job.options.threads > numba.config.NUMBA_NUM_THREADS:
                    raise Unsupported(f"numba has {numba.config.NUMBA_NUM_THREADS} threads here")
                numba.set_num_threads(job.options.threads)
            with running(self.timeout):
                start = time.perf_counter()
                kernel(*values)
                return run.result(ran, time.perf_counter() - start)
        run, _, replaced = built_in_launches(job, kernel.__name__, self.weights)
        seconds = 0.0
        for launch in run.launches:
            if launch.kernel == replaced:
                values = launch_arguments(launch, job)
                _compile(kernel, [*values, 0, 0])
                seconds += self.call(kernel, values, launch.work[-1], job)
            else:
                seconds += self.launch(launch, job)
        return run.result(ran, seconds)

    def _dispatcher(self) -> Any:
        import numba

        key = pickled((self.function, self.flags), self.function)
        if key not in _dispatchers:
            if len(_dispatchers) >= _MOST_KEPT:
                del _dispatchers[next(iter(_dispatchers))]
            function = _defined(self.function) if isinstance(self.function, str) else self.function
            _dispatchers[key] = numba.jit(**COMPILER_OPTIONS | self.flags | {"nopython": True})(
                function
            )
        return _dispatchers[key]

    def source(self) -> str:
        return variable_name(self)


def numba_kernel(
    function: Callable[..., Any] | str,
    args: Callable[[Call], Sequence[Any]] | None = None,
    weights: Callable[[Call], Any] | None = None,
) -> Backend:
    """A back end that compiles your function and runs it on real packed buffers, in the worker.

    `function` is plain, or jitted, or source text that ends with one. Without `args` it is called as
    the layer's built-in kernel is (see `kernel_source`). With `args` its buffers are flat arrays.
    """
    plain = getattr(function, "py_func", function)
    require(
        isinstance(plain, str) or inspect.isfunction(plain),
        f"function={function!r} must be a function or its source.",
    )
    check_functions(args=args, weights=weights)
    return NumbaKernel(
        name=getattr(plain, "__name__", "kernel.py"),
        function=plain,
        flags=dict(getattr(function, "targetoptions", {})),
        args=args,
        weights=weights,
    )


def _defined(source: str) -> Callable[..., Any]:
    """The last function that the source defines."""
    file = f"kernel-{hashlib.sha256(source.encode()).hexdigest()[:8]}.py"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    namespace: dict[str, Any] = {"__name__": "__main__"}
    exec(compile(source, file, "exec"), namespace)
    plain = (getattr(each, "py_func", each) for each in namespace.values())
    own = [each for each in plain if inspect.isfunction(each) and each.__code__.co_filename == file]
    if not own:
        raise Crashed("The source defines no function.")
    return own[-1]


def _compile(kernel: Any, values: Sequence[Any]) -> None:
    """Apart from the call, so that a build does not count against the kernel's time."""
    import numba

    wanted = len(inspect.signature(kernel.py_func).parameters)
    check_count(kernel.__name__, wanted, len(values))
    types = []
    for index, value in enumerate(values):
        try:
            types.append(numba.typeof(value))
        except (ValueError, numba.NumbaError):
            raise Crashed(
                f"numba has no type for argument {index} of {kernel.__name__}, {value!r:.60}."
            ) from None
    try:
        with without_collection(), held():
            kernel.compile(tuple(types))
    except numba.NumbaError as error:
        raise Crashed(DID_NOT_BUILD, str(error)) from None


def _raw(buffer: Buffer) -> Any:
    """numba has no 16-bit floats, so those come as their bits."""
    is_short = buffer.layout.dtype in ("float16", "bfloat16")
    return buffer.given.view("uint16" if is_short else buffer.layout.dtype)
