"""A user's GLSL compute shader, on Vulkan."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from os import PathLike
from typing import Any, ClassVar

import numpy as np

from workbench.backends.base import Backend
from workbench.backends.devices.device import Device
from workbench.backends.devices.vulkan_device import vulkan_device
from workbench.backends.devices.work_sizes import as_sizes
from workbench.backends.user.call import Call
from workbench.backends.user.source_kernel import SourceKernel
from workbench.errors import Crashed


@dataclass(frozen=True, kw_only=True, eq=False)
class GLSLKernel(SourceKernel):
    language: ClassVar[str] = "glsl"
    suffixes: ClassVar[tuple[str, ...]] = (".comp", ".glsl")
    launch_settings: ClassVar[tuple[str, ...]] = (
        "global_size",
        "local_size",
        "constants",
        "preamble",
    )
    guards_starts: ClassVar[bool] = False

    @staticmethod
    def names(text: str) -> list[str]:
        return ["main"]

    def found(self) -> Device:
        return vulkan_device(self.device)

    def sizes(self, call: Call, given: Mapping[str, Any]) -> dict[str, Any]:
        size = (
            (call.y.size, call.y.blocks) if given["global_size"] is None else given["global_size"]
        )
        return {"global_size": as_sizes("global_size", size)}

    def built_with(self, given: Mapping[str, Any]) -> tuple[tuple[str, Any], ...]:
        constants, local, preamble = given["constants"], given["local_size"], given["preamble"]
        constants = dict(enumerate(constants)) if isinstance(constants, list | tuple) else constants
        is_right = isinstance(constants, Mapping)
        if not (is_right and all(isinstance(x, Real | np.generic) for x in constants.values())):
            raise Crashed(
                f"constants={constants!r} must be numbers: a list, or a dict by name or id."
            )
        if not isinstance(preamble, str):
            raise Crashed(f"preamble={preamble!r} must be GLSL text.")
        local = None if local is None else as_sizes("local_size", local)
        return (
            ("constants", tuple(constants.items())),
            ("local_size", local),
            ("preamble", preamble),
        )


def glsl_kernel(
    source: str | PathLike[str],
    *,
    args: Callable[[Call], Sequence[Any]],
    weights: Callable[[Call], Any] | None = None,
    global_size: Any = None,
    local_size: Any = None,
    constants: Any = (),
    preamble: Any = "",
    flags: Any = (),
    include: Any = (),
    padding: str = "any",
    gaps: bool = True,
) -> Backend:
    """A back end that runs your compute shader on Vulkan, in the worker.

    `args` gives the buffers in the order of their bindings, and then the push constants. `constants` are
    the specialisation constants. docs/kernels.md describes the record that the functions take.
    """
    return GLSLKernel.of(**locals())
