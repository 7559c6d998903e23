"""What users' OpenCL and numba kernels share: how their launches and arguments are made."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from numbers import Real
from typing import Any, NoReturn

import numpy as np

from workbench.backends.base import Job
from workbench.backends.builtin.planning import launch_functions, plan
from workbench.backends.builtin.run import Launch, Run, dimensions, scalar_record
from workbench.errors import Crashed, Unsupported, require, whole_number
from workbench.numerics.arrays import Array
from workbench.tensors.buffer import Buffer
from workbench.tensors.layout import Layout
from workbench.testcases.function_case import FunctionCase
from workbench.testcases.narrowing import quantized_output
from workbench.testcases.placement import weight_formats


class Tensor:
    """A buffer and its layout. In `args`, it stands for the buffer."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer, layout = buffer, buffer.layout
        self.shape, self.dtype, self.strides = layout.shape, layout.dtype, layout.strides
        self.c, self.d, self.h, self.w, self.size, self.cstep, self.pack, self.blocks = dimensions(
            layout
        )


@dataclass(frozen=True)
class Local:
    """OpenCL local memory."""

    nbytes: int


class Call:
    """The record that `args`, `weights`, the sizes and `build_options` are functions of."""

    def __init__(self, run: Run, weights: Callable[["Call"], Any] | None) -> None:
        job, self._run = run.job, run
        self.params, self.options = job.case.params, job.options
        self.inputs, self.outputs = list(map(Tensor, run.inputs)), list(map(Tensor, run.outputs))
        formats = weight_formats(job.case, job.placement)
        self.weights = {
            name: array.astype(formats[name]) for name, array in job.case.weights.items()
        }
        self.changed: dict[str, Array] = {}
        if weights is not None:
            given = weights(self)
            if not (isinstance(given, Mapping) or self.weights):
                raise Crashed(
                    "weights= must give a mapping from names to arrays: this case has no weights."
                )
            self.changed = (
                dict(given) if isinstance(given, Mapping) else {next(iter(self.weights)): given}
            )
            self.weights |= self.changed

    @property
    def x(self) -> Tensor:
        return self.inputs[0]

    @property
    def y(self) -> Tensor:
        return self.outputs[0]

    def scratch(self, count: int, dtype: str = "float32") -> Tensor:
        return Tensor(self._run.scratch((count,), dtype))

    def as_bytes(self, output: Tensor) -> list[Tensor]:
        """For a quantiser: buffers for the parts of the reference's format, in the output's place."""
        run, place = self._run, self._run.outputs.index(output.buffer)
        if not (format := quantized_output(run.case, self.outputs.index(output))):
            raise Crashed(
                "k.as_bytes needs a reference that ends in wb.round_to, to a scaled format."
            )
        run.outputs[place : place + 1] = buffers = [
            run.allocate(output.buffer.name, "output", Layout((each.size,), each.dtype.name))
            for each in format.encode(np.zeros(output.shape, np.float32))
        ]
        return list(map(Tensor, buffers))

    def local(self, nbytes: int) -> Local:
        return Local(whole_number("nbytes", nbytes, 1))

    def skip(self, reason: str) -> NoReturn:
        raise Unsupported(reason)

    def evaluated(self, setting: Any) -> Any:
        return setting(self) if callable(setting) else setting

    def uploaded(self, array: Array) -> Buffer:
        """An array goes as it is. float64, which numpy makes by default, goes in the weights' format."""
        name = next(
            (name for name, each in self.weights.items() if each is array), "an array argument"
        )
        dtype = self._run.job.placement.weights if array.dtype == np.float64 else array.dtype.name
        return self._run.constant(name, array.ravel(), dtype=dtype)


def own_arguments(
    job: Job, args: Callable[[Call], Any], weights: Any
) -> tuple[Run, Call, list[Any]]:
    """A kernel from another engine: its arguments, with a Buffer for each tensor and array."""
    run = Run(job, in_place=False)
    call = Call(run, weights)
    given = args(call)
    if not isinstance(given, Iterable):
        raise Crashed(f"args must give a list, such as [k.x, k.y], not {type(given).__name__}.")
    arguments = [
        each.buffer
        if isinstance(each, Tensor)
        else call.uploaded(each)
        if isinstance(each, np.ndarray) and each.ndim
        else each
        for each in given
    ]
    coded = _coded_inputs(run)
    arguments = [
        part
        for each in arguments
        for part in (coded.get(each, [each]) if isinstance(each, Buffer) else [each])
    ]
    if not any(each is run.y for each in arguments):
        if not run.inputs or run.x.layout != run.y.layout:
            raise Crashed("args does not pass the output (k.y), and this case cannot run in place.")
        run.x.role, run.outputs[0] = "in place", run.x
    return run, call, arguments


def _coded_inputs(run: Run) -> dict[Buffer, list[Buffer]]:
    """An input of a scaled format or a small float goes as its bytes, a buffer for each part."""
    specs = run.case.specs if isinstance(run.case, FunctionCase) else ()
    return {
        buffer: [run.constant(spec.name, each.ravel(), dtype=each.dtype.name) for each in parts]
        for buffer, spec, x in zip(run.inputs, specs, run.case.inputs, strict=False)
        if (parts := spec.lent(x))
    }


def built_in_launches(job: Job, name: str, weights: Any) -> tuple[Run, Call, str]:
    """The layer's own launches, and which built-in kernel the user's one stands in for."""
    run = Run(job)
    call = Call(run, weights)
    if job.case.layer in launch_functions() and not job.case.record.is_users:
        plan(run)
        used = [launch.kernel for launch in run.launches]
        if name in _built_in_names() and name not in used:
            raise Unsupported(f"this case runs the kernel {used[-1]}, not {name}")
        replaced = name if name in used else used[-1]
    else:
        _launch_custom(run)
        replaced = "custom"
    changed = {key: call.uploaded(np.asarray(array)) for key, array in call.changed.items()}

    def with_weights(launch: Launch) -> Launch:
        buffers = {key: changed.get(buffer.name, buffer) for key, buffer in launch.buffers.items()}
        return replace(launch, buffers=buffers) if launch.kernel == replaced else launch

    run.launches = list(map(with_weights, run.launches))
    return run, call, replaced


def _launch_custom(run: Run) -> None:
    """An operator of the user's own gets x, x1, ..., its weights by name, y, y1, ... and its numbers."""

    def numbered(letter: str, buffers: list[Buffer]) -> dict[str, Buffer]:
        return {f"{letter}{i or ''}": buffer for i, buffer in enumerate(buffers)}

    if _coded_inputs(run):
        raise Crashed("A tensor of this format goes as bytes: describe the call with args=.")
    scalars = {name: value for name, value in run.p.items() if isinstance(value, Real)}
    inputs, outputs, layout = numbered("x", run.inputs), numbered("y", run.outputs), run.y.layout
    unusable = [name for name in run.case.weights if name in {"p", *inputs, *outputs}]
    unusable += [n for n in (*scalars, *run.case.weights) if not (n.isidentifier() and n.isascii())]
    if unusable:
        raise Crashed(
            f"{unusable[0]!r} cannot be a name in this kernel. Rename it, or describe the call with args=."
        )
    weights = {
        name: run.constant(name, array, layout.pack) for name, array in run.case.weights.items()
    }
    run.launch(
        "custom",
        inputs | weights | outputs,
        work=(layout.size, layout.blocks),
        pack=layout.pack,
        integer=not run.case.dtype.startswith("float"),
    )
    # Not as keywords, where a parameter called `pack` or `operation` would be the launch's own.
    run.launches[-1] = replace(run.launches[-1], scalars=scalar_record(scalars))


def check_functions(**settings: Any) -> None:
    for name, value in settings.items():
        require(
            value is None or callable(value),
            f"{name}={value!r} must be a function of the call's record.",
        )


@cache
def _built_in_names() -> set[str]:
    folder = files("workbench.kernels") / "opencl"
    return {file.name.removesuffix(".cl") for file in folder.iterdir() if file.is_file()}
