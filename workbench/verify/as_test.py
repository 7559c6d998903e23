"""A report, written out as a pytest test."""

import base64
import inspect
import re
import textwrap
from typing import Any

from workbench.backends.base import Backend
from workbench.backends.function import Function
from workbench.backends.user_code import pickled
from workbench.backends.user_numba import NumbaKernel
from workbench.backends.user_opencl import OpenCLKernel
from workbench.errors import require
from workbench.layers.case import Case
from workbench.layers.literals import literal


def as_test(case: Case, backend: Backend | None, keywords: dict[str, Any], verdict: str) -> str:
    require(backend and not backend.is_record, "This report has no kernel to run again.")
    assert backend is not None
    writer = _Writer()
    kernel = writer.backend(backend)
    arguments = [*map(writer.value, (case.layer, *case.given_inputs)), *writer.keywords(case.given)]
    accepted = '== "pass"' if verdict == "warn" else 'in ("pass", "warn")'
    test = f"""
        def test_{re.sub("[^a-z0-9]+", "_", case.layer.lower())}():
            case = wb.case({", ".join(arguments)})
            report = wb.check({", ".join(["case", "kernel", *writer.keywords(keywords)])})
            assert report.verdict {accepted}, report
    """
    parts = ["\n".join(sorted(writer.imports)), *writer.definitions, f"kernel = {kernel}"]
    return "\n\n\n".join([*parts, textwrap.dedent(test).strip()]) + "\n"


class _Writer:
    def __init__(self) -> None:
        self.imports = {"import numpy as np", "import workbench as wb"}
        self.definitions: list[str] = []

    def backend(self, backend: Backend) -> str:
        if isinstance(backend, OpenCLKernel):
            names = ("args", "weights", "global_size", "local_size", "build_options")
            given = {"name": backend.entry} | {name: getattr(backend, name) for name in names}
            made = (
                f"wb.opencl_kernel({', '.join([self.text(backend.text), *self.keywords(given)])})"
            )
        elif isinstance(backend, NumbaKernel):
            code = backend.function
            function = self.text(code) if isinstance(code, str) else self.value(code)
            rest = self.keywords({"args": backend.args, "weights": backend.weights})
            made = f"wb.numba_kernel({', '.join([function, *rest])})"
        elif isinstance(backend, Function):
            made = self.value(backend.function)
        else:
            return backend.source()
        settings = {"device": getattr(backend, "device", None), "timeout": backend.timeout}
        return f"wb.backend({', '.join([made, *self.keywords(settings)])})"

    def keywords(self, given: Any) -> list[str]:
        return [
            f"{name}={self.value(value)}"
            if name.isidentifier()
            else f"**{{{name!r}: {self.value(value)}}}"
            for name, value in given.items()
            if value is not None or name == "memory"
        ]

    def text(self, source: str) -> str:
        lines = "".join(f"    {line!r}\n" for line in source.splitlines(keepends=True))
        self.definitions.append(f"SOURCE = (\n{lines})")
        return "SOURCE"

    def value(self, value: Any) -> str:
        if isinstance(value, tuple) and any(map(callable, value)):
            return f"({', '.join(map(self.value, value))},)"
        return self.function(value) if callable(value) else literal(value)

    def function(self, function: Any) -> str:
        """By import where it can be, so that the test follows the mended code; else by its source."""
        name, module = getattr(function, "__name__", ""), inspect.getmodule(function)
        owner = getattr(
            module, "__name__", "numpy" if type(function).__name__ == "ufunc" else "__main__"
        )
        if (
            owner != "__main__"
            and getattr(__import__(owner, fromlist=["_"]), name, None) is function
        ):
            self.imports.add(f"import {owner}")
            return f"{owner}.{name}"
        if inspect.isfunction(function) and name.isidentifier() and name not in ("kernel", "case"):
            used = inspect.getclosurevars(function)
            if (
                not used.nonlocals
                and all(map(inspect.ismodule, used.globals.values()))
                and (source := _source(function))
            ):
                self.imports |= {
                    f"import {each.__name__} as {alias}" for alias, each in used.globals.items()
                }
                self.definitions.append(source)
                return name
        self.imports |= {"import base64", "import pickle"}
        return f"pickle.loads(base64.b64decode({base64.b64encode(pickled(function, function))!r}))"


def _source(function: Any) -> str | None:
    """If it stands alone: no decorator, default, annotation or inner function that needs other names."""
    code = function.__code__
    if (
        function.__defaults__
        or function.__annotations__
        or any(map(inspect.iscode, code.co_consts))
    ):
        return None
    try:
        source = textwrap.dedent(inspect.getsource(function)).strip()
    except OSError:
        return None
    return source if source.startswith("def ") else None
