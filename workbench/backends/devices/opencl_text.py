"""What is done to an OpenCL source so that a device builds it, and to the log so that it is the user's."""

import re
from collections.abc import Callable
from typing import Any

from workbench.backends.devices import c_text, opencl_half
from workbench.errors import Crashed, Unsupported

FIRST_LINE = '#line 1 "kernel.cl"\n'
# NVIDIA gives three lines to each step of an expansion, and PoCL names a file that is gone.
_INSIDE_OUR_MACROS = re.compile(
    r"\n<kernel>:\d+:\d+: note: expanded from .*\n.*\n.*|\nnote: \(skipping .*| <Spelling=/[^>\n]*>"
)
_HALF_TRIAL = "__kernel void trial(__global half *y) { half2 a = vload2(0, y); y[0] = a.x * a.y; }"
_NO_ARGUMENTS = re.compile(r"(\b(?:__)?kernel\b[^;{]*?\bvoid\s+\w+\s*\(\s*)(?:void)?[ \t]*\)")


def renumbered(log: str, source: str) -> str:
    """In terms of the user's text alone. NVIDIA ignores #line, and counts from the program's top."""
    before = source.partition(FIRST_LINE)[0].count("\n") + 1

    def place(match: re.Match[str]) -> str:
        line = int(match[1]) - before
        return f"kernel.cl:{line}:" if line > 0 else match[0]

    return _INSIDE_OUR_MACROS.sub("", re.sub(r"<kernel>:(\d+):", place, log))


def buildable(
    text: str,
    entry: str | None,
    flags: tuple[str, ...],
    words: str,
    device: Any,
    build: Callable[[str, tuple[str, ...]], Any],
) -> str:
    """The text as it is; or else with what the device needs. `words` has its flags and headers too."""

    def is_another_kernel(each: c_text.Definition) -> bool:
        return each.name != entry and bool(re.search(r"\b(__)?kernel\b", each.head))

    def crash(form: str, options: tuple[str, ...] = flags) -> Crashed | None:
        try:
            build(form, options)
        except Crashed as error:
            return error
        return None

    if not crash(text):
        return text
    # With -cl-kernel-arg-info, NVIDIA cannot build a kernel of no arguments. So each is given one.
    forms = [text := _NO_ARGUMENTS.sub(r"\1int unused)", text)]
    lacks_half = "half" in words and "cl_khr_fp16" not in device.extensions
    if lacks_half:
        forms += [c_text.without(text, is_another_kernel)] if entry else []
        if not crash(opencl_half.prelude(_HALF_TRIAL) + _HALF_TRIAL, ()):
            forms = [opencl_half.prelude(words) + each for each in forms]
        elif (failure := crash(forms[-1])) and "half" in failure.log:
            raise Unsupported(f"{device.name} has no half, and its compiler cannot emulate it")
    for form in forms:
        if not (failure := crash(form)):
            return form
    assert failure is not None
    if lacks_half and (names := opencl_half.left_out(failure.log)):
        raise Unsupported(f"{device.name} has no half, and its emulation lacks {', '.join(names)}")
    raise failure
