"""A Triton kernel cannot be pickled, and is built from its source, which a notebook has in no file."""

import copyreg
import linecache
import sys
from typing import Any

_SETTINGS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


def teach_pickle() -> None:
    for module, name in (("jit", "JITFunction"), ("interpreter", "InterpretedFunction")):
        if kind := getattr(sys.modules.get(f"triton.runtime.{module}"), name, None):
            copyreg.pickle(kind, _reduced)


def _reduced(kernel: Any) -> Any:
    function = kernel.fn
    if function.__module__.startswith("triton."):
        return getattr, (sys.modules[function.__module__], function.__name__)
    settings = {name: getattr(kernel, name) for name in _SETTINGS if hasattr(kernel, name)}
    file = function.__code__.co_filename
    # Pickling keeps only the names that its body uses, but Triton reads its annotations again.
    names = {n: x for n, x in function.__globals__.items() if _is_tritons_module(x)}
    return _rebuilt, (function, file, linecache.getlines(file), names, settings)


def _is_tritons_module(value: Any) -> bool:
    return isinstance(value, type(sys)) and value.__name__.partition(".")[0] == "triton"


def _rebuilt(
    function: Any, file: str, lines: list[str], names: dict[str, Any], settings: Any
) -> Any:
    import triton

    function.__code__ = function.__code__.replace(co_filename=file)  # pickling may drop it
    linecache.cache[file] = (sum(map(len, lines)), None, lines, file)
    function.__globals__.update(names)
    return triton.jit(function, **settings)
