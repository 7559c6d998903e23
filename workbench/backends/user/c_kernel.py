"""A user's C or C++ kernel, for this machine or for aarch64."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

from workbench.backends.base import Backend
from workbench.backends.devices import c_text, dwarf
from workbench.backends.devices.aarch64 import aarch64
from workbench.backends.devices.c_compiler import is_library
from workbench.backends.devices.device import Device
from workbench.backends.devices.processor import processor
from workbench.backends.user.call import Call
from workbench.backends.user.source_kernel import SourceKernel
from workbench.errors import one_of, require
from workbench.tensors.placement import Placement


@dataclass(frozen=True, kw_only=True, eq=False)
class CKernel(SourceKernel):
    language: ClassVar[str] = "c"
    suffixes: ClassVar[tuple[str, ...]] = (".c", ".cc", ".cpp", ".cxx", ".h", ".hpp", ".so")
    has_threads: ClassVar[bool] = True
    shares_heap: ClassVar[bool] = True

    @staticmethod
    def names(text: str) -> list[str]:
        """The functions that no other calls. Static ones count only if there are no others."""
        words = re.findall(r"\w+", c_text.code(text))
        every = [each for each in c_text.definitions(text) if each.name != "main"]
        shown = [each for each in every if "static" not in each.head.split()] or every
        return [each.name for each in [x for x in shown if words.count(x.name) == 1] or shown]

    @property
    def text(self) -> str:
        return "" if is_library(self.file) else super().text

    def found(self) -> Device:
        return aarch64() if self.given["target"] else processor()

    def advice(self, placement: Placement, passes: Callable[..., bool]) -> tuple[str, ...]:
        name = self.given["name"]
        is_untyped = (
            is_library(self.file) and dwarf.of_function(Path(self.file), name, None) is None
        )
        note = (
            f"The library does not say what {name} takes, so a Python int went as a 64-bit integer"
            " and a float as a float. Build it with -g, or pass numpy's numbers."
        )
        return (*super().advice(placement, passes), *[note] * is_untyped)


def c_kernel(
    source: str | PathLike[str],
    name: str | None = None,
    *,
    args: Callable[[Call], Sequence[Any]],
    weights: Callable[[Call], Any] | None = None,
    flags: Any = (),
    include: Any = (),
    target: str | None = None,
    padding: str = "any",
    gaps: bool = True,
) -> Backend:
    """A back end that calls your C or C++ function on guarded buffers, in the worker.

    `source` is text, or the path of a source file or a built library. `target="aarch64"` cross-compiles
    and runs under qemu. docs/kernels.md describes the record that the functions take.
    """
    one_of("target", target, (None, "aarch64"))
    kernel = CKernel.of(**locals())
    require(
        name or not is_library(kernel.file), "Say which of the library's functions, with name=."
    )
    return kernel
