"""Whether a user's OpenCL source builds, before there is a case to build it for.

The lines that come before a kernel depend on the case and the options. So several stand-ins are
tried, and only an error that they all share is the source's own.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from workbench.backends.base import Job
from workbench.backends.builtin.opencl import program
from workbench.backends.builtin.run import Run, scalar_record
from workbench.backends.devices.opencl_device import chosen
from workbench.backends.user.call import Call
from workbench.backends.user.opencl_kernel import OpenCLKernel
from workbench.errors import Crashed, Unsupported
from workbench.options import PACKS, Options
from workbench.testcases.case import case
from workbench.testcases.placement import place

_TENSOR = re.compile(r"\b(?:INPUT|OUTPUT)\s*\(\s*(\w+)|\b(\w+)_given\b", re.ASCII)
_PARAMS = re.compile(r"\bParams\s+(\w+)")
_PLACE = re.compile(r"kernel\.cl:(\d+:\d+)")


def trial_build(kernel: OpenCLKernel) -> None:
    """Raises Crashed with the compiler's log, or Unsupported if there is no telling."""
    failures: list[Crashed] = []
    builds = {(source, options): job for job, source, options in _stand_ins(kernel)}
    for (source, options), job in builds.items():
        try:
            chosen(kernel.opened(job).program(source, options), kernel.given["name"])
        except Crashed as crash:
            failures.append(crash)
        else:
            return
        places = [_error_places(each.log) for each in failures]
        if any(places) and not set.intersection(*places):
            return
    raise min(failures, key=lambda each: len(_error_places(each.log)))


def _error_places(log: str) -> set[str]:
    lines = (line for line in log.splitlines() if "error" in line)
    return {place for line in lines for place in _PLACE.findall(line)}


def _stand_ins(kernel: OpenCLKernel) -> Iterator[tuple[Job, str, tuple[str, ...]]]:
    text, stand_in = kernel.text, case("ReLU", (16,))
    tensors = [a or b for a, b in _TENSOR.findall(text)] or ["y"]
    records = "|".join(["p", *_PARAMS.findall(text)])
    members = re.findall(rf"\b(?:{records})\s*\.\s*([A-Za-z_]\w*)\s*(\[?)", text, re.ASCII)
    # The pack, the precision, the type of the scalars, and whether the arithmetic is on integers.
    kinds = [(pack, "fp32", number, False) for pack in PACKS for number in (0, 0.0)]
    for pack, precision, number, is_integer in [
        *kinds,
        (4, "fp16a", 0, False),
        (4, "fp32", 0, True),
    ]:
        options = Options(pack=pack, precision=precision)
        run = Run(Job(stand_in, options, place(stand_in, options)))
        try:
            flags = kernel.flags(Call(run, None))
        except (AttributeError, LookupError, Unsupported):
            raise Unsupported("its build_options need a case") from None
        run.launch("", dict.fromkeys(tensors, run.y), integer=is_integer, operation="identity")
        scalars = {name: (number,) * 16 if bracket else number for name, bracket in sorted(members)}
        launch = replace(run.launches[-1], scalars=scalar_record(scalars))
        yield run.job, program(launch, run.job, text), flags
