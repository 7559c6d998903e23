"""A report, written out as a pytest test."""

import ast
import base64
import inspect
import re
import sys
import textwrap
from typing import Any

import numpy as np

from workbench.backends.base import Backend
from workbench.backends.process.pickling import pickled
from workbench.backends.user.function import Function
from workbench.backends.user.numba_kernel import NumbaKernel
from workbench.backends.user.opencl_kernel import OpenCLKernel
from workbench.errors import require
from workbench.references.gradient import Gradient
from workbench.reports.function_source import definition, outside_names
from workbench.testcases.case import Case
from workbench.testcases.function_case import FunctionCase
from workbench.testcases.literals import Source, keywords, literal


def as_test(case: Case, backend: Backend | None, options: dict[str, Any], verdict: str) -> str:
    require(backend and not backend.is_record, "This report has no kernel to run again.")
    assert backend is not None
    writer = _Writer()
    kernel = writer.backend(backend)
    if isinstance(case, FunctionCase):
        made = case.source(np.inf, writer.value)
    else:
        arguments = map(writer.value, (case.layer, *case.given_inputs))
        made = f"wb.case({', '.join([*arguments, *writer.keywords(case.given)])})"
    accepted = '== "pass"' if verdict == "warn" else 'in ("pass", "warn")'
    test = f"""
        def test_{re.sub("[^a-z0-9]+", "_", case.layer.lower())}():
            case = {made}
            report = wb.check({", ".join(["case", "kernel", *writer.keywords(options)])})
            assert report.verdict {accepted}, str(report)
    """
    parts = ["\n".join(sorted(writer.imports)), *writer.definitions, f"kernel = {kernel}"]
    return "\n\n\n".join([*parts, textwrap.dedent(test).strip()]) + "\n"


class _Writer:
    def __init__(self) -> None:
        self.imports = {"import numpy as np", "import workbench as wb"}
        self.definitions: list[str] = []
        # What each name in the module stands for. A user's function cannot have those that we use.
        self.names: dict[str, Any] = {"np": np, "wb": sys.modules["workbench"]}
        self.names |= dict.fromkeys(
            ("kernel", "case", "report", "SOURCE", "pickle", "base64"), object()
        )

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
        settings["contiguous"] = getattr(backend, "contiguous", None) or None
        return f"wb.backend({', '.join([made, *self.keywords(settings)])})"

    def keywords(self, given: Any) -> list[str]:
        return keywords(
            {k: v for k, v in given.items() if v is not None or k == "memory"}, self.value
        )

    def text(self, source: str) -> str:
        lines = "".join(f"    {line!r}\n" for line in source.splitlines(keepends=True))
        self.definitions.append(f"SOURCE = (\n{lines})")
        return "SOURCE"

    def value(self, value: Any) -> str:
        if isinstance(value, tuple | list):
            items = ", ".join(map(self.value, value))
            return (
                f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
            )
        if isinstance(value, dict):
            return (
                "{" + ", ".join(f"{self.value(k)}: {self.value(v)}" for k, v in value.items()) + "}"
            )
        if isinstance(value, np.generic):
            return f"{literal(np.array(value))}[()]"
        if isinstance(value, str | bytes | int | float | np.ndarray | Source | None):
            return literal(value)
        if isinstance(value, Gradient):
            rest = self.keywords({"wrt": value.wrt, "outputs": value.outputs})
            return f"wb.gradient({', '.join([self.value(value.forward), *rest])})"
        return self.imported(value) or self.defined(value) or self.pickled(value)

    def imported(self, value: Any) -> str | None:
        """Where it can be, so that the test follows the mended code."""
        name = getattr(value, "__name__", "")
        owner = "numpy" if isinstance(value, np.ufunc) else getattr(value, "__module__", "__main__")
        if owner == "__main__" or getattr(sys.modules.get(owner), name, None) is not value:
            return None
        self.imports.add(f"import {owner}")
        return f"{owner}.{name}"

    def defined(self, function: Any) -> str | None:
        """By its source, after whatever that needs. None if one of its names means something else here."""
        node = definition(function) if inspect.isfunction(function) else None
        if node is None or function.__kwdefaults__:
            return None
        name, needed = getattr(node, "name", None), outside_names(function)
        if name and self.names.get(name) is function:
            return name
        own = {name: function} if name else {}
        if any(
            self.names.get(key, value) is not value
            for key, value in (*needed.items(), *own.items())
        ):
            return None
        self.names |= own
        for key, value in needed.items():
            if key in self.names:  # it is written already
                continue
            if inspect.ismodule(value):
                self.imports.add(
                    f"import {value.__name__} as {key}".removesuffix(f" as {value.__name__}")
                )
            elif (spelt := self.value(value)) != key:
                self.definitions.append(f"{key} = {spelt}")
            self.names[key] = value
        node.args.defaults = [ast.Name(self.value(each)) for each in function.__defaults__ or ()]
        if not name:
            return ast.unparse(node)
        self.definitions.append(ast.unparse(node))
        return name

    def pickled(self, value: Any) -> str:
        self.imports |= {"import base64", "import pickle"}
        return f"pickle.loads(base64.b64decode({base64.b64encode(pickled(value, value))!r}))"
