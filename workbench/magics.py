"""The cell magics, such as %%opencl. They are there once workbench has been imported in a notebook."""

import inspect
import sys
from functools import partial
from typing import Any, cast

from workbench.backends.choose import backend, call
from workbench.backends.user.c_kernel import c_kernel
from workbench.backends.user.cuda_kernel import cuda_kernel
from workbench.backends.user.glsl_kernel import glsl_kernel
from workbench.backends.user.opencl_kernel import OpenCLKernel, opencl_kernel
from workbench.backends.user.opencl_trial_build import trial_build
from workbench.backends.user.source_kernel import SourceKernel
from workbench.entry import entry_point
from workbench.errors import Crashed, Unsupported, WorkbenchError, known_names, require
from workbench.options import OPTION_NAMES
from workbench.sweeps.sweep import sweep
from workbench.verdict.check import check

_USAGE = "Write `%%{0} NAME`, or `%%{0} NAME CASE, pack=8, ...` to check the kernel too."
_SETTINGS = ("device", "timeout", "isolate", "contiguous")
_MAKERS: dict[str, Any] = {
    "c": c_kernel,
    "cuda": cuda_kernel,
    "glsl": glsl_kernel,
    "opencl": opencl_kernel,
}


def load_ipython_extension(shell: Any) -> None:
    for language in _MAKERS:
        shell.register_magic_function(entry_point(_magic(shell, language)), "cell", language)


def _magic(shell: Any, language: str) -> Any:
    make, usage = _MAKERS[language], _USAGE.format(language)

    def magic(line: str, cell: str) -> Any:
        """%%LANGUAGE NAME [CASE][, keyword=value ...]

        Makes the cell a kernel called NAME. With a case it also checks the kernel, or sweeps
        it if an option is a list. The keywords are those of `LANGUAGE_kernel`, `backend` and `check`.
        """
        name, _, rest = line.strip().partition(" ")
        require(name.isidentifier(), usage)
        cases, keywords = _arguments(shell, language, rest)
        is_sweep = len(cases) > 1 or any(map(_is_several, cases))
        own = list(inspect.signature(make).parameters)[1:]
        known_names(
            "keyword", keywords, [*own, *_SETTINGS, *sorted(_keywords(sweep)), *OPTION_NAMES]
        )

        def taken(names: Any) -> dict[str, Any]:
            return {key: keywords.pop(key) for key in names if key in keywords}

        keywords.setdefault("args", None)
        kernel = make("\n" * _lines_before(shell, language, cell) + cell, **taken(own))
        # Even if it does not build: the name must not go on meaning the cell's last text.
        kernel = shell.user_ns[name] = backend(kernel, name=name, **taken(_SETTINGS))
        if not cases:
            require(not keywords, f"{', '.join(keywords)} needs a case. {usage}")
            return _build(cast(SourceKernel, kernel))
        only_sweeps = keywords.keys() & (_keywords(sweep) - _keywords(check))
        if is_sweep or only_sweeps or any(map(_is_several, keywords.values())):
            return sweep(cases if len(cases) > 1 else cases[0], kernel, **keywords)
        return check(cases[0], kernel, **keywords)

    # Without this, IPython would expand {...} and $name in the line.
    magic._ipython_magic_no_var_expand = True  # type: ignore[attr-defined]
    magic.__name__, magic.__doc__ = language, str(magic.__doc__).replace("LANGUAGE", language)
    return magic


def _arguments(shell: Any, language: str, text: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
    source = f"(lambda *a, **k: (a, k))({text})"
    try:
        # Under a name that keeps its source, for tracebacks and for `to_test`.
        return eval(compile(source, shell.compile.cache(source), "eval"), shell.user_ns)
    except SyntaxError:
        raise WorkbenchError(_USAGE.format(language)) from None
    except NameError as error:
        raise WorkbenchError(f"On the %%{language} line, {error}. A string needs quotes.") from None


def _keywords(function: Any) -> set[str]:
    parameters = inspect.signature(function).parameters.values()
    return {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}


def _is_several(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _lines_before(shell: Any, language: str, cell: str) -> int:
    """The magic's own line, and any blank ones above it, so that the log counts as the editor does."""
    typed = shell.history_manager.input_hist_raw[-1] if shell.history_manager else ""
    above, magic, _ = typed.partition(f"%%{language}")
    return 1 + (above.count("\n") if magic and typed.rstrip().endswith(cell.rstrip()) else 0)


def _build(kernel: SourceKernel) -> None:
    stands_in = isinstance(kernel, OpenCLKernel) and kernel.given["args"] is None
    try:
        call(
            kernel,
            partial(trial_build, cast(OpenCLKernel, kernel)) if stands_in else kernel.trial_build,
        )
    except Crashed as crash:
        raise WorkbenchError(f"{crash.cause}\n{crash.log}".strip()) from None
    except Unsupported as reason:
        print(f"{kernel.name} has not been built yet: {reason}")


if "IPython" in sys.modules and (_shell := sys.modules["IPython"].get_ipython()):
    load_ipython_extension(_shell)
