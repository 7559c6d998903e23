"""What a device offers: it allocates, builds, launches and reads. The rest is written once, here."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from workbench.backends.devices.parameters import Parameter
from workbench.errors import Crashed
from workbench.tensors.buffer import Buffer
from workbench.tensors.ledger import allocated

DID_NOT_BUILD = "The kernel did not build."
_MOST_KEPT = 256  # builds


@dataclass(frozen=True)
class Source:
    """All that decides a build, but for the files that it includes."""

    text: str
    file: str  # what the compiler's log calls it
    entry: str | None  # None for its only kernel
    flags: tuple[str, ...] = ()
    settings: tuple[tuple[str, Any], ...] = ()  # a language's own, which the build needs

    @property
    def function(self) -> str:
        """The entry, for a compiler of C++ that is to take its address."""
        if not re.fullmatch(r"[\w:<>,*\s-]+", name := str(self.entry)):
            raise Crashed(f"name={name!r} must be a function's, such as f, ns::f or f<float, 4>.")
        return name

    @property
    def numbered(self) -> str:
        """So that the log has the line numbers that the author sees."""
        name = self.file.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
        return f'#line 1 "{name}"\n{self.text}\n\n'


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    handle: Any  # the device's own
    parameters: Sequence[Parameter] | None  # None if nothing says what they are
    files: Mapping[str, int] = field(default_factory=dict)  # those that it was built from: `saved`

    def fitted(self, arguments: Sequence[Any], memory: Mapping[Buffer, Any]) -> list[Any]:
        """Device memory for each buffer, and bytes for each number."""
        parameters = self.parameters
        if parameters is None:
            parameters = [Parameter.like(each) for each in arguments]
        check_count(self.name, len(parameters), len(arguments))
        pairs = zip(parameters, arguments, strict=True)
        return [parameter.fitted(value, memory) for parameter, value in pairs]


@dataclass(frozen=True, eq=False)
class Memory:
    """A buffer on a device."""

    argument: Any  # what a kernel gets
    whole: Any = None  # with its guards


class Device:
    name: str
    is_fenced = False  # its kernels fault on a buffer's guard pages

    def __init__(self) -> None:
        self._built: dict[Source, Kernel] = {}

    def allocate(self, buffer: Buffer, cleanup: ExitStack) -> Memory:
        """With the host's contents, guards too. `cleanup` takes whatever frees it."""
        raise NotImplementedError

    def build(self, source: Source) -> Kernel:
        """Raises Crashed with the compiler's log."""
        raise NotImplementedError

    def launch(self, kernel: Kernel, values: Sequence[Any], sizes: Mapping[str, Any]) -> float:
        """Run a kernel to its end, and give the seconds that it took."""
        raise NotImplementedError

    def read(self, buffer: Buffer, memory: Memory) -> None:
        """Give the host what the kernels left, guards too."""
        raise NotImplementedError

    def built(self, source: Source) -> Kernel:
        kernel = self._built.pop(source, None)
        if kernel is None or saved(kernel.files) != kernel.files:
            kernel = self.build(source)
        self._built[source] = kernel
        if len(self._built) > _MOST_KEPT:
            del self._built[next(iter(self._built))]
        return kernel

    @contextmanager
    def holding(self, buffers: Iterable[Buffer]) -> Iterator[dict[Buffer, Any]]:
        """What a kernel gets for each buffer. Afterwards the host has what the kernels left."""
        with ExitStack() as cleanup:
            held = {
                each: allocated(f"{each.name} on the device", partial(self.allocate, each, cleanup))
                for each in buffers
            }
            yield {buffer: memory.argument for buffer, memory in held.items()}
            for buffer, memory in held.items():
                self.read(buffer, memory)


def saved(files: Iterable[str]) -> dict[str, int]:
    """When each was last saved. A build that outlived an edit would make a verdict a lie."""
    paths = map(os.path.abspath, files)
    return {path: os.stat(path).st_mtime_ns for path in paths if os.path.isfile(path)}


def check_count(name: str, wanted: int, given: int) -> None:
    if wanted != given:
        raise Crashed(
            f"{name} takes {wanted} arguments, but was given {given}."
            " args= says what to pass, as in args=lambda k: [k.x, k.y, k.x.numel]."
        )
