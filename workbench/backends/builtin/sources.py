"""The source of a built-in kernel, as a start for one's own."""

import re
from importlib.resources import files

from workbench.backends.base import Job
from workbench.backends.builtin.numba_cpu import PACKAGE
from workbench.backends.builtin.opencl import kernel_file
from workbench.backends.builtin.planning import plan
from workbench.backends.builtin.run import Run
from workbench.errors import Unsupported, WorkbenchError, one_of
from workbench.options import Options
from workbench.testcases.case import Case, cases
from workbench.testcases.placement import place


def kernel_source(layer: str | Case, backend: str = "opencl") -> str:
    """The "opencl" or "numba" kernel that makes a layer's output, or a case's."""
    one_of("backend", backend, ("opencl", "numba"))
    case = layer if isinstance(layer, Case) else cases(layer)[0]
    run = Run(Job(case, Options(), place(case, Options())))
    try:
        plan(run)
    except Unsupported as error:
        raise WorkbenchError(f"layer={case.layer!r}: {error}.") from None
    launch = run.launches[-1]
    if backend == "numba":
        text = (files(PACKAGE) / f"{launch.kernel}.py").read_text("utf-8")
        return re.sub(r"^from \.", f"from {PACKAGE}.", text, flags=re.MULTILINE)
    text = kernel_file(launch.kernel)
    if launch.operation:
        line = re.search(
            rf"^#define op_{launch.operation}(\(.*)", kernel_file("operations"), re.MULTILINE
        )
        assert line is not None
        text = f"#undef OPERATION\n#define OPERATION{line[1]}\n\n{text}"
    return text
