"""A user's OpenCL kernel."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, ClassVar

from workbench.backends.base import Backend, Job, Result
from workbench.backends.builtin.opencl import OpenCL, launch_arguments, program
from workbench.backends.devices.opencl_device import OpenCLDevice, chosen, find_device
from workbench.backends.devices.work_sizes import as_sizes
from workbench.backends.process.serving import running
from workbench.backends.user.call import Call
from workbench.backends.user.source_kernel import SourceKernel
from workbench.backends.user.stand_in import built_in_launches
from workbench.options import PACKS
from workbench.tensors.placement import Placement

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_VECTOR_POINTER = re.compile(r"\b(?:float|half)(4|8|16)\s*\*")
_KERNEL = re.compile(r"\b(?:__)?kernel\b[^;{]*?\bvoid\s+(\w+)\s*\(")


@dataclass(frozen=True, kw_only=True, eq=False)
class OpenCLKernel(SourceKernel, OpenCL):
    language: ClassVar[str] = "opencl"
    suffixes: ClassVar[tuple[str, ...]] = (".cl",)
    flags_setting: ClassVar[str] = "build_options"
    launch_settings: ClassVar[tuple[str, ...]] = ("global_size", "local_size")

    @staticmethod
    def names(text: str) -> list[str]:
        return _KERNEL.findall(_COMMENT.sub("", text))

    def found(self) -> OpenCLDevice:
        return find_device(self.device)

    def include_flag(self, folder: str) -> str:
        return f'-I "{folder}"' if " " in folder else f"-I{folder}"

    def sizes(self, call: Call, given: Mapping[str, Any]) -> dict[str, Any]:
        return _sizes(given, (call.y.size, call.y.blocks), None)

    def execute(self, job: Job) -> Result:
        if self.given["args"] is not None:
            return super().execute(job)
        device, ran, seconds = self.opened(job), self.ran(job), 0.0
        name = self.given["name"]
        run, call, replaced = built_in_launches(
            job, name or "".join(self.names(self.text)[:1]), self.given["weights"]
        )
        with device.holding(run.buffers) as memory:
            for launch in run.launches:
                if launch.kernel != replaced:
                    seconds += self.launch(device, launch, memory, job)
                    continue
                kernels = device.program(program(launch, job, self.text), self.flags(call))
                sizes = _sizes(self.settings(call, {}), launch.work, launch.local).values()
                values = launch_arguments(launch, memory)
                with running(self.timeout):
                    seconds += device.enqueue(chosen(kernels, name), values, *sizes)
        return run.result(ran, seconds)

    def advice(self, placement: Placement, passes: Callable[..., bool]) -> tuple[str, ...]:
        widths = set(map(int, _VECTOR_POINTER.findall(_COMMENT.sub("", self.text))))
        packs = {layout.pack for layout in (*placement.inputs, *placement.outputs)}
        if self.given["args"] is None or len(widths) != 1 or packs == widths:
            return super().advice(placement, passes)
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


def opencl_kernel(
    source: str | PathLike[str],
    name: str | None = None,
    args: Callable[[Call], Sequence[Any]] | None = None,
    weights: Callable[[Call], Any] | None = None,
    global_size: Any = None,
    local_size: Any = None,
    build_options: Any = (),
    *,
    include: Any = (),
    padding: str = "any",
    gaps: bool = True,
) -> Backend:
    """A back end that runs your OpenCL source on real packed buffers, in the worker.

    Without `args` it is called as the layer's built-in kernel is (see `kernel_source`). With `args`
    the source is built as it stands. docs/kernels.md describes the record that the functions take.
    """
    return OpenCLKernel.of(**locals())


def _sizes(given: Mapping[str, Any], work: Any, local: Any) -> dict[str, Any]:
    return {
        name: usual if given[name] is None else as_sizes(name, given[name])
        for name, usual in (("global_size", work), ("local_size", local))
    }
