"""The %%opencl cell magic. It is there once workbench has been imported in a notebook."""

import inspect
import sys
from typing import Any

from workbench.backends.choose import backend
from workbench.backends.user.opencl_kernel import opencl_kernel
from workbench.errors import WorkbenchError, require
from workbench.sweeps.sweep import sweep
from workbench.verdict.check import check

_USAGE = "Write `%%opencl NAME`, or `%%opencl NAME CASE, pack=8, ...` to check the kernel too."


def load_ipython_extension(shell: Any) -> None:
    def opencl(line: str, cell: str) -> Any:
        """%%opencl NAME [CASE][, keyword=value ...]

        Makes the cell an `opencl_kernel` called NAME. With a case it also checks the kernel, or sweeps
        it if an option is a list. The keywords are those of `opencl_kernel`, `backend` and `check`.
        """
        name, _, rest = line.strip().partition(" ")
        require(name.isidentifier(), _USAGE)
        try:
            call = f"(lambda *a, **k: (a, k))({rest})"
            # Under a name that keeps its source, for tracebacks and for `to_test`.
            code = compile(call, shell.compile.cache(call), "eval")
            cases, keywords = eval(code, shell.user_ns)
        except SyntaxError:
            raise WorkbenchError(_USAGE) from None

        def taken(names: Any) -> dict[str, Any]:
            return {key: keywords.pop(key) for key in names if key in keywords}

        # The magic's own line is line 1 of the cell, as the compiler's log should count.
        kernel = opencl_kernel(f"\n{cell}", **taken(inspect.signature(opencl_kernel).parameters))
        kernel = shell.user_ns[name] = backend(
            kernel, name=name, **taken(("device", "timeout", "isolate"))
        )
        if not cases:
            require(not keywords, f"{', '.join(keywords)} needs a case. {_USAGE}")
            return None
        if len(cases) > 1 or any(
            isinstance(each, list | tuple) for each in (*cases, *keywords.values())
        ):
            return sweep(cases if len(cases) > 1 else cases[0], kernel, **keywords)
        return check(cases[0], kernel, **keywords)

    # Without this, IPython would expand {...} and $name in the line.
    opencl._ipython_magic_no_var_expand = True  # type: ignore[attr-defined]
    shell.register_magic_function(opencl, "cell")


if "IPython" in sys.modules and (_shell := sys.modules["IPython"].get_ipython()):
    load_ipython_extension(_shell)
