"""A user's OpenCL kernel."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from workbench.backends.base import Backend, Job, Result, variable_name
from workbench.backends.builtin.opencl import OpenCL, launch_arguments, numbered, program
from workbench.backends.devices.opencl_device import Device
from workbench.backends.devices.work_sizes import as_sizes
from workbench.backends.process.worker import running
from workbench.backends.user.call import (
    Call,
    built_in_launches,
    check_functions,
    own_arguments,
)
from workbench.backends.user.opencl_arguments import Parameter
from workbench.errors import Crashed, require
from workbench.options import PACKS
from workbench.tensors.buffer import Buffer
from workbench.tensors.placement import Placement

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_VECTOR_POINTER = re.compile(r"\b(?:float|half)(4|8|16)\s*\*")
_KERNEL = re.compile(r"\b(?:__)?kernel\b[^;{]*?\bvoid\s+(\w+)\s*\(")
_NO_ARGUMENTS = re.compile(rf"({_KERNEL.pattern}\s*)(?:void)?[ \t]*\)")


@dataclass(frozen=True, kw_only=True, eq=False)
class OpenCLKernel(OpenCL):
    isolate: bool = True
    text: str
    entry: str | None  # None for the program's only kernel
    args: Callable[[Call], Sequence[Any]] | None
    weights: Any
    global_size: Any
    local_size: Any
    build_options: Any
    built_in: ClassVar[bool] = False

    __eq__, __hash__ = object.__eq__, object.__hash__

    def functions(self) -> tuple[Any, ...]:
        return self.args, self.weights, self.global_size, self.local_size, self.build_options

    def execute(self, job: Job) -> Result:
        device = self.opened(job)
        ran, seconds = self.ran(job), 0.0
        if self.args is not None:
            run, call, arguments = own_arguments(job, self.args, self.weights)
            with device.holding(run.buffers) as memory:
                kernel, values = self._bound(device, call, arguments, memory)
                seconds = self._enqueue(device, kernel, call, values, (call.y.size, call.y.blocks))
            return run.result(ran, seconds)
        run, call, replaced = built_in_launches(
            job, self.entry or "".join(_names(self.text)[:1]), self.weights
        )
        with device.holding(run.buffers) as memory:
            for launch in run.launches:
                if launch.kernel == replaced:
                    kernel = self.built(device, program(launch, job, self.text), self.flags(call))
                    values = launch_arguments(launch, memory)
                    seconds += self._enqueue(
                        device, kernel, call, values, launch.work, launch.local
                    )
                else:
                    seconds += self.launch(device, launch, memory, job)
        return run.result(ran, seconds)

    def flags(self, call: Call) -> tuple[str, ...]:
        given = call.evaluated(self.build_options) or ()
        is_several = isinstance(given, Iterable) and not isinstance(given, str)
        options = tuple(given) if is_several else (given,)
        if not all(isinstance(each, str) for each in options):
            raise Crashed(f"build_options={given!r} must be a string, or a list of them.")
        return options

    def _bound(
        self, device: Device, call: Call, arguments: list[Any], memory: Mapping[Buffer, Any]
    ) -> tuple[Any, list[Any]]:
        """The kernel, and the arguments as it declares them."""
        source, options = numbered(self.text), ("-cl-kernel-arg-info", *self.flags(call))
        try:
            kernel = self.built(device, source, options)
        except Crashed:
            self.built(device, source, options[1:])
            # With that option, NVIDIA cannot build a kernel of no arguments. So each is given one.
            source = _NO_ARGUMENTS.sub(r"\1int unused)", source)
            kernel = self.built(device, source, options)
        if kernel.num_args != len(arguments):
            return kernel, arguments  # `enqueue` says so
        return kernel, [
            Parameter(device, kernel, index, (source, options)).fitted(value, memory)
            for index, value in enumerate(arguments)
        ]

    def built(self, device: Device, source: str, options: tuple[str, ...]) -> Any:
        kernels = device.build(source, options)
        if self.entry not in kernels and (self.entry or len(kernels) != 1):
            raise Crashed(
                f"name={self.entry!r} must be one of the program's kernels: {', '.join(kernels) or 'none'}."
            )
        return kernels[self.entry or next(iter(kernels))]

    def _enqueue(
        self,
        device: Device,
        kernel: Any,
        call: Call,
        values: list[Any],
        work: Any,
        local: Any = None,
    ) -> float:
        sizes = [
            usual if given is None else as_sizes(name, given)
            for name, given, usual in (
                ("global_size", call.evaluated(self.global_size), work),
                ("local_size", call.evaluated(self.local_size), local),
            )
        ]
        with running(self.timeout):
            return device.enqueue(kernel, values, *sizes)

    def advice(self, placement: Placement, passes: Callable[..., bool]) -> tuple[str, ...]:
        widths = set(map(int, _VECTOR_POINTER.findall(_COMMENT.sub("", self.text))))
        packs = {layout.pack for layout in (*placement.inputs, *placement.outputs)}
        if self.args is None or len(widths) != 1 or packs == widths:
            return ()
        (width,) = widths
        # A row-major kernel has vectors too. Only a run can tell which kind this one is.
        if not passes(pack=width, pad_channels=True) or any(
            passes(pack=other, pad_channels=True) for other in PACKS if other != width
        ):
            return ()
        return (
            f"Here the tensors are packed by {' and '.join(map(str, sorted(packs)))}, and the kernel"
            f" passes when they are packed by {width}. If it is only for pack {width}, say"
            f" pack={width}, pad_channels=True; or call k.skip() in args.",
        )

    def source(self) -> str:
        return variable_name(self)


def opencl_kernel(
    source: str,
    name: str | None = None,
    args: Callable[[Call], Sequence[Any]] | None = None,
    weights: Callable[[Call], Any] | None = None,
    global_size: Any = None,
    local_size: Any = None,
    build_options: Any = (),
) -> Backend:
    """A back end that runs your OpenCL source on real packed buffers, in the worker.

    Without `args` it is called as the layer's built-in kernel is (see `kernel_source`). With `args`
    the source is built as it stands. docs/kernels.md describes the record that the functions take.
    """
    require(isinstance(source, str), f"source must be OpenCL text, not {type(source).__name__}.")
    require(isinstance(name, str | None), f"name={name!r} must be the name of a kernel function.")
    check_functions(args=args, weights=weights)
    names = _names(source)
    require(
        name or len(set(names)) < 2,
        f"The source has the kernels {', '.join(names)}: choose one with name=.",
    )
    return OpenCLKernel(
        name=f"{name or (*names, 'kernel')[0]}.cl",
        text=source.removeprefix("\ufeff"),
        entry=name,
        args=args,
        weights=weights,
        global_size=global_size,
        local_size=local_size,
        build_options=build_options,
    )


def _names(source: str) -> list[str]:
    return _KERNEL.findall(_COMMENT.sub("", source))
