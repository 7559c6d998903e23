"""A user's kernel in any compiled language. A language adds its device, and how a launch is sized."""

import os
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from workbench.backends.base import Backend, Job, Result, variable_name
from workbench.backends.devices.device import Device, Source
from workbench.backends.process.serving import running
from workbench.backends.user.call import Call, check_functions, own_call
from workbench.errors import Crashed, Unsupported, WorkbenchError, one_of, require
from workbench.tensors.placement import Placement


@dataclass(frozen=True, kw_only=True, eq=False)
class SourceKernel(Backend):
    code: str | Path  # a file is read at each run, so that a verdict is about the file as it is
    given: Mapping[str, Any]  # the other arguments of the function that made it
    isolate: bool = True
    device: str | None = None
    contiguous: bool = True  # it takes no strides, so a function's tensors come without
    built_in: ClassVar[bool] = False
    guarded: ClassVar[bool] = True
    guards_starts: ClassVar[bool] = True

    language: ClassVar[str]  # it is made by wb.<language>_kernel
    suffixes: ClassVar[tuple[str, ...]]  # of its files, the usual one first
    flags_setting: ClassVar[str] = "flags"
    launch_settings: ClassVar[tuple[str, ...]] = ()  # which k.launch takes too
    has_threads: ClassVar[bool] = False  # the option `threads` means something to it

    __eq__, __hash__ = object.__eq__, object.__hash__

    @staticmethod
    def names(text: str) -> list[str]:
        """The kernels that a source seems to have."""
        raise NotImplementedError

    def found(self) -> Device:
        """Raises Unsupported, and says what to install."""
        raise NotImplementedError

    def sizes(self, call: Call, given: Mapping[str, Any]) -> dict[str, Any]:
        """A launch's settings as the device takes them."""
        return {}

    def built_with(self, given: Mapping[str, Any]) -> tuple[tuple[str, Any], ...]:
        """Those of a launch's settings that are compiled in."""
        return ()

    def include_flag(self, folder: str) -> str:
        return f"-I{folder}"

    @classmethod
    def of(cls, source: Any, **given: Any) -> Self:
        code, name = cls._code(source), given.get("name")
        require(
            isinstance(name, str | None), f"name={name!r} must be the name of a kernel function."
        )
        check_functions(args=given["args"], weights=given["weights"])
        is_described = given["args"] or cls.language == "opencl"  # which has a usual call
        require(
            is_described, "args= must say what to pass, as in args=lambda k: [k.x, k.y, k.x.numel]."
        )
        one_of("padding", given["padding"], ("any", "zero"))
        one_of("gaps", given["gaps"], (True, False))
        given["include"] = _folders(given["include"])
        kernel = cls(name="", code=code, given=given)
        names = list(dict.fromkeys(cls.names(kernel.text)))
        require(
            name or len(names) < 2 or given["args"],  # whose launches may name their own
            f"The source has the kernels {', '.join(names)}: choose one with name=.",
        )
        title = name or (
            names[0] if len(names) == 1 and names != ["main"] else Path(kernel.file).stem
        )
        return replace(kernel, name=title + Path(kernel.file).suffix)

    @classmethod
    def _code(cls, source: Any) -> str | Path:
        is_text = isinstance(source, str)
        if is_text and ("\n" in source or "{" in source or not source.endswith(cls.suffixes)):
            return str(source).removeprefix("\ufeff")
        require(
            is_text or isinstance(source, os.PathLike),
            f"source must be the kernel's text or its file's path, not {type(source).__name__}.",
        )
        require(os.path.isfile(source), f"source={os.fspath(source)!r} is not a file.")
        return Path(source).absolute()

    @property
    def file(self) -> str:
        return f"kernel{self.suffixes[0]}" if isinstance(self.code, str) else str(self.code)

    @property
    def text(self) -> str:
        if isinstance(self.code, str):
            return self.code
        try:
            return self.code.read_text("utf-8-sig", "replace")
        except OSError as error:
            raise WorkbenchError(f"The kernel's source cannot be read: {error}") from None

    def device_name(self) -> str:
        return self.found().name

    def takes_views(self) -> bool:
        return not self.contiguous

    def functions(self) -> tuple[Any, ...]:
        return tuple(filter(callable, self.given.values()))

    def source(self) -> str:
        return variable_name(self)

    def prepared(self, job: Job) -> tuple[Backend, Job]:
        if self.given["padding"] == "zero":
            job = replace(job, fill=replace(job.fill, zero_lanes=True))
        if not self.given["gaps"]:
            sides = (job.placement.inputs, job.placement.outputs)
            inputs, outputs = (tuple(replace(x, has_gaps=False) for x in each) for each in sides)
            job = replace(job, placement=replace(job.placement, inputs=inputs, outputs=outputs))
        return self, job

    def execute(self, job: Job) -> Result:
        if job.options.threads != 1 and not self.has_threads:
            raise Unsupported("this device chooses its own threads")
        device, ran, seconds = self.found(), self.ran(job), 0.0
        run, call = own_call(job, self.given["weights"], device.is_fenced, self.takes_views())
        launches = []
        for step in call.steps(self.given["args"]):
            given = self.settings(call, step.settings)
            source = self._source(step.name, self.flags(call), self.built_with(given))
            launches.append((device.built(source), step.arguments, self.sizes(call, given)))
        with device.holding(run.buffers) as memory:
            for kernel, arguments, sizes in launches:
                values = kernel.fitted(arguments, memory)
                with running(self.timeout):
                    seconds += device.launch(kernel, values, sizes)
        return call.result(ran, seconds)

    def trial_build(self) -> None:
        """Before there is a case. Raises Crashed with the compiler's log, or Unsupported."""
        for setting in (self.flags_setting, "preamble"):
            if callable(self.given.get(setting)):
                raise Unsupported(f"{setting}= needs a case")
        fixed = (("preamble", self.given["preamble"]),) if "preamble" in self.given else ()
        name = self.given.get("name") or next(iter(self.names(self.text)), None)
        self.found().built(self._source(name, self.flags(None), fixed))

    def settings(self, call: Call, own: Mapping[str, Any]) -> dict[str, Any]:
        if unknown := own.keys() - self.launch_settings:
            accepted = ", ".join(self.launch_settings) or "no keywords"
            raise Crashed(f"k.launch takes {accepted} in this language, not {min(unknown)}.")
        return {n: call.evaluated(own.get(n, self.given[n])) for n in self.launch_settings}

    def flags(self, call: Call | None) -> tuple[str, ...]:
        given = self.given[self.flags_setting]
        given = (call.evaluated(given) if call else given) or ()
        if isinstance(given, str):  # an OpenCL driver splits its own
            given = [given] if self.language == "opencl" else shlex.split(given)
        flags = tuple(given) if isinstance(given, Iterable) else (given,)
        if not all(isinstance(each, str | os.PathLike) for each in flags):
            raise Crashed(f"{self.flags_setting}={given!r} must be a string, or a list of them.")
        own = [] if isinstance(self.code, str) else [str(self.code.parent)]
        folders = map(self.include_flag, (*own, *self.given["include"]))
        return (*folders, *map(os.fspath, flags))

    def _source(self, name: str | None, flags: tuple[str, ...], settings: Any) -> Source:
        text, name = self.text, name or self.given.get("name")
        if name is None and len(names := list(dict.fromkeys(self.names(text)))) == 1:
            name = None if self.language == "opencl" else names[0]  # its driver knows better
        elif name is None and self.language != "opencl":
            found = f"the kernels {', '.join(names)}" if names else "no kernel that its text shows"
            raise Crashed(f"The source has {found}: choose one with name=.")
        return Source(text, self.file, name, flags, settings)

    def advice(self, placement: Placement, passes: Callable[..., bool]) -> tuple[str, ...]:
        codes = (getattr(each, "__code__", None) for each in self.functions())
        words = {word for code in codes if code for word in code.co_names}
        is_whole = all(layout.channels == 1 for layout in placement.outputs)
        is_sized = self.language == "opencl" and self.given["global_size"] is None
        if "size" not in words or words & {"c", "blocks", "shape", "numel"} or is_whole or is_sized:
            return ()
        return ("k.x.size leaves out the outermost axis. The number of elements is k.x.numel.",)


def _folders(include: Any) -> list[str]:
    folders = list(include) if isinstance(include, list | tuple) else [include]
    for each in folders:
        is_folder = isinstance(each, str | os.PathLike) and os.path.isdir(each)
        require(is_folder, f"include has {each!r}, which is not a folder.")
    return [os.path.abspath(each) for each in folders]
