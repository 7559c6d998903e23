"""Users' paths and the bytes behind them, with errors that name the file."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError, require

MAX_LAYERS = 100_000  # in a model file


def as_path(argument: str, value: Any) -> Path:
    require(
        isinstance(value, str | os.PathLike) and "\0" not in str(value),
        f"{argument} must be a path, not {repr(value)[:80]}.",
    )
    return Path(value).expanduser()


@contextmanager
def naming(place: object) -> Iterator[None]:
    """Errors inside, ours or the system's, start with this file or line."""
    try:
        yield
    except WorkbenchError as error:
        raise WorkbenchError(f"{place}: {error}") from None
    except OSError as error:
        raise WorkbenchError(f"{place}: {error.strerror or error}.") from None


def check_size(path: Path, most: float = math.inf) -> int:
    size = path.stat().st_size
    require(path.is_file(), "it is not a file.")
    require(size <= most, f"its {size:,} bytes are over the limit of {most:,}.")
    return size


def read_text(path: Path, most: int) -> str:
    check_size(path, most)
    advice = "it is not UTF-8 text. If it is UTF-16, as PowerShell writes, save it as UTF-8."
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise WorkbenchError(advice) from None
    require("\0" not in text, advice)
    return text


def write_file(path: Path, data: bytes) -> None:
    """Whole or not at all."""
    require(not path.is_dir(), f"{path} is a folder: give the name of a file.")
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    with naming(path):
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def fresh_name(name: str, taken: set[str]) -> str:
    """`name`, with a number if it is taken. The result is taken from then on."""
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    taken.add(candidate)
    return candidate
