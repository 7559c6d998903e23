"""From C or C++ to a shared library that holds one function's address, and what that function takes."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from workbench.backends.devices import c_text, dwarf
from workbench.backends.devices.device import DID_NOT_BUILD, Kernel, Source, saved
from workbench.backends.process.serving import watch
from workbench.errors import Crashed, Unsupported

ENTRY = "workbench_entry"
# Through this variable a static function can be reached, and the debug information has its type.
_POINTER = """#line 1 "name="
#ifdef __cplusplus
__attribute__((visibility("default"))) auto {1} = &{0};
#else
__attribute__((visibility("default"))) __typeof__(&{0}) {1} = &{0};
#endif
"""
# What that function does not use is dropped, and so needs none of its engine's other files.
_FLAGS = "-O2 -shared -fPIC -fvisibility=hidden -ffunction-sections -fdata-sections"
_LINKING = "-Wl,--gc-sections,--no-undefined"
_STRIPPING = ("-s", "-Wl,-s", "-gsplit-dwarf")  # they would take the parameters' types away
_ONLY_C = ("-Werror=implicit-int", "-Werror=implicit-function-declaration")
_CPP = re.compile(r"::|\b(?:template\s*<|namespace\s|constexpr\s|\w+_cast\s*<|class\s+\w+\s*[{:])")
_CPP_LINES = re.compile(r'extern\s*"C"|#\s*include\s*<\w+>')


@dataclass(frozen=True)
class Library:
    """It is written out just to be loaded, so that a killed worker leaves no file behind."""

    content: bytes | None  # None for the user's own, which is loaded from `path`
    path: str = ""


def is_library(file: str) -> bool:
    return bool(re.search(r"\.so(\.\d+)*$", file))


@dataclass(frozen=True)
class Compiler:
    c: str  # commands
    cpp: str
    architecture: str  # the flag that it gets, unless the user gives one
    machine: str | None  # as ELF files name it; None for this one
    how_to_get: str

    def command(self, language: str) -> list[str]:
        words = shlex.split(self.cpp if language == "c++" else self.c)
        if not (words and shutil.which(words[0])):
            raise Unsupported(f"there is no compiler {' '.join(words)!r}. {self.how_to_get}")
        return words

    def version(self) -> str:
        return run([*self.command("c"), "--version"]).stdout.partition("\n")[0]

    def built(self, source: Source) -> Kernel:
        name = str(source.entry)
        for file in filter(is_library, (source.file, *source.flags)):
            watch(os.path.abspath(file))
        if is_library(source.file):
            parameters = dwarf.of_function(Path(source.file), name, self.machine)
            return Kernel(name, Library(None, source.file), parameters, saved([source.file]))
        if any(re.match(r"-fsanitize=.*(address|thread|leak)", each) for each in source.flags):
            raise Unsupported("this sanitizer must start with the process. The guards need none")
        first, *others = _languages(source)
        try:
            return self._compiled(source, first)
        except Crashed as crash:
            for other in others:
                try:
                    return self._compiled(source, other)
                except (Crashed, Unsupported):
                    continue
            raise crash from None

    def _compiled(self, source: Source, language: str) -> Kernel:
        name, command = source.function, self.command(language)
        is_chosen = any(each.startswith(("-march=", "-mcpu=")) for each in source.flags)
        usual = [*_FLAGS.split(), _LINKING, *[self.architecture] * (not is_chosen)]
        with tempfile.TemporaryDirectory(prefix="workbench-") as folder:
            text, library, listing = (
                Path(folder, each) for each in ("kernel", "kernel.so", "used")
            )
            text.write_text(source.numbered + _POINTER.format(name, ENTRY), "utf-8")
            files = saved([*c_text.included(source.text, source.flags), *source.flags])
            command += [*usual, *_ONLY_C * (language == "c"), "-MMD", "-MF", str(listing)]
            flags = [each for each in source.flags if each not in _STRIPPING]
            command += ["-x", language, str(text), "-x", "none", *flags, "-g", "-lm"]
            done = run([*command, "-o", str(library)])
            if done.returncode:
                raise Crashed(_cause(done.stderr, name), _log(done.stderr, source, folder))
            used = re.findall(r"(?:\\.|[^\s\\])+", listing.read_text("utf-8", "replace"))
            files |= saved(each.replace("\\ ", " ") for each in used if folder not in each)
            if (parameters := dwarf.of_pointer(library, ENTRY, name)) is None:
                raise Crashed(
                    "flags= removes the debug information, which has the arguments' types."
                )
            return Kernel(name, Library(library.read_bytes()), parameters, files)


def run(command: Sequence[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, input="", capture_output=True, text=True, errors="replace", check=False,
        env=os.environ | {"LC_ALL": "C"},
    )  # fmt: skip


@cache
def features(command: tuple[str, ...]) -> set[str]:
    """The x86 extensions that these flags let the compiler use."""
    macros = run([*command, "-dM", "-E", "-x", "c", "-"]).stdout
    return set(re.findall(r"#define __((?:AVX|AMX|FMA|F16C|SSE|XOP|BMI)\w*?)__ 1", macros))


def _languages(source: Source) -> list[str]:
    """The likelier first, since its log is the one to show."""
    if any("++" in flag and flag.startswith(("-std=", "-x")) for flag in source.flags):
        return ["c++"]
    is_cpp = source.file.endswith(("pp", ".cc", ".cxx")) or _CPP_LINES.search(source.text)
    return ["c++", "c"] if is_cpp or _CPP.search(c_text.code(source.text)) else ["c", "c++"]


def _cause(log: str, name: str) -> str:
    errors = [line for line in log.splitlines() if "error:" in line]
    if errors and all(line.startswith("name=:") for line in errors):
        return f"name={name!r} must be one function of the source, with any namespace and template arguments."
    is_neon = any("arm_neon.h: No such" in line for line in errors)
    return DID_NOT_BUILD + ' NEON needs target="aarch64".' * is_neon


def _log(log: str, source: Source, folder: str) -> str:
    """With the lines that it is about, which the compiler shows only for a file that exists."""
    lines = source.text.splitlines()

    def shown(match: re.Match[str]) -> str:
        number = int(match[1])
        return f"{match[0]}\n{number:5} | {lines[number - 1]}" if number <= len(lines) else match[0]

    log = log.replace(f"{folder}/kernel", source.file).strip()
    place = rf"^{re.escape(source.file)}:(\d+):.*error.*$(?!\n *\d+ \|)"
    return re.sub(place, shown, log, flags=re.MULTILINE)
