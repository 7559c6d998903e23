"""Values as Python source, for replay lines and written tests."""

import keyword
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

NAMELESS = "function"


@dataclass(frozen=True, repr=False)
class Source:
    """Python that is written already."""

    text: str

    def __repr__(self) -> str:
        return self.text


def literal(value: Any) -> str:
    """Python source for a value. A function goes by its name."""
    if isinstance(value, np.ndarray):
        items = value.astype(str).astype(float) if value.dtype.kind == "f" else value
        text = repr(items.tolist()).replace("nan", "np.nan").replace("inf", "np.inf")
        return f'np.array({text}, "{value.dtype}")'
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(k)}: {literal(v)}" for k, v in value.items()) + "}"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
    if isinstance(value, str) and value.replace(" ", "_").isidentifier():
        return f'"{value}"'
    if isinstance(value, float) and not np.isfinite(value):
        return f'float("{value}")'
    if callable(value):
        name = getattr(value, "__name__", None) or variable_name(value)
        return name if name.isidentifier() else NAMELESS
    return repr(value.item() if isinstance(value, np.generic) else value)


def variable_name(*values: Any) -> str:
    """What the notebook or script calls one of these, if anything."""
    names = vars(sys.modules["__main__"])
    found = (name for each in values for name, value in list(names.items()) if value is each)
    return next((name for name in found if not name.startswith("_")), "")


def keywords(given: Mapping[str, Any], spell: Callable[[Any], str] = literal) -> list[str]:
    """The keyword arguments of a call. A name that Python would not take stays a string."""
    return [
        f"{name}={spell(value)}"
        if name.isidentifier() and not keyword.iskeyword(name)
        else f"**{{{name!r}: {spell(value)}}}"
        for name, value in given.items()
    ]
