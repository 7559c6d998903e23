"""From a layer's name to its built-in launches."""

import importlib
import pkgutil
from collections.abc import Callable
from functools import cache

from workbench.backends.builtin import launches
from workbench.backends.builtin.run import Run
from workbench.errors import Unsupported


def plan(run: Run) -> None:
    """Record the layer's built-in launches."""
    if run.case.layer not in launch_functions() or run.case.record.is_users:
        raise Unsupported(f"there is no built-in kernel for {run.case.layer}")
    launch_functions()[run.case.layer](run)


@cache
def launch_functions() -> dict[str, Callable[[Run], None]]:
    modules = (
        importlib.import_module(f"{launches.__name__}.{module.name}")
        for module in pkgutil.iter_modules(launches.__path__)
    )
    return {name: call for each in modules for name, call in getattr(each, "LAUNCHES", {}).items()}
