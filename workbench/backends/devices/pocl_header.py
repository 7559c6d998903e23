"""PoCL parses the declarations of all OpenCL's functions for each program, which is half a build.

So it is told that it has read that header, and the program starts with the lines that it can use.
That relies on the order in which PoCL 7 includes its headers.
"""

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import accumulate
from pathlib import Path

import psutil

_GUARD = "_OPENCL_H_"
_NEEDLESS = re.compile(r'//[^\n]*|/\*.*?\*/|#include "opencl-c-base.h"', re.DOTALL)
_DECLARATION = re.compile(r"^(\w[^\n;#(]*\b__ovld\b[^;#(]*?\b(\w+) ?\([^;#]*\);)$", re.MULTILINE)


def with_short_header(source: str, options: Sequence[str]) -> tuple[str, Sequence[str]]:
    """The same program, quicker to build. Unchanged if there is no telling what it calls."""
    text = " ".join([source, *(each.replace("-D", " ") for each in options)]).replace("\\\n", "")
    if not _header() or re.search(r"#\s*include", text):
        return source, options
    kept = _declarations(frozenset(filter(_is_in_a_name, set(re.findall(r"\w+", text)))))
    return f"#undef {_GUARD}\n{kept}\n#line 1\n{source}", (*options, f"-D{_GUARD}")


@lru_cache(maxsize=64)
def _declarations(words: frozenset[str]) -> str:
    """Macros can paste a name together from any of the program's words."""
    spelled, latest = set(), {""}
    while latest:
        spelled |= latest
        latest = {start + word for start in latest for word in words} & _names()[1]
    return "\n".join(lines for name, lines in _header() if name in spelled)


@cache
def _is_in_a_name(word: str) -> bool:
    return word in _names()[0]


@cache
def _header() -> list[tuple[str, str]]:
    """Its pieces, with the function that each declares or else "". Empty if it is not found."""
    mapped = (Path(each.path) for each in psutil.Process().memory_maps())
    folders = (up for file in mapped if "libpocl.so" in file.name for up in file.parents[:3])
    files = (folder / "share/pocl/include/opencl-c.h" for folder in folders)
    file = next(filter(Path.exists, files), None)
    if file is None:
        return []
    first, *rest = _DECLARATION.split(_NEEDLESS.sub(" ", file.read_text("utf-8")))
    pieces = [("", first)]
    for declaration, name, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        pieces += [(name, declaration), ("", after.strip())]
    return [(name, lines) for name, lines in pieces if lines]


@cache
def _names() -> tuple[str, set[str]]:
    """The functions' names as one text, and all that any of them begins with."""
    names = {name for name, _ in _header()}
    return " ".join(names), {start for name in names for start in accumulate(name)}
