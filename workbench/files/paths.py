"""Users' paths and the bytes behind them, with errors that name the file."""

import math
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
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
    require(
        not start_of(path).startswith(b"version https://git-lfs"),
        "it is a Git LFS pointer, not the data. Run `git lfs pull`.",
    )
    return size


def start_of(path: Path) -> bytes:
    """Enough of a file to tell its kind. Anything else, such as a pipe, is left unread."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(4096)


def read_text(path: Path, most: int) -> str:
    check_size(path, most)
    advice = "it is not UTF-8 text. If it is UTF-16, as PowerShell writes, save it as UTF-8."
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise WorkbenchError(advice) from None
    require("\0" not in text, advice)
    return text


def check_replaceable(path: Path, kind: str, is_that_kind: Callable[[Path], object]) -> None:
    """A slip in a name must cost nothing, so a file is replaced only by another of its kind."""
    with naming(path):
        _check_writable(path)
        require(
            not path.exists() or not path.stat().st_size or is_that_kind(path),
            f"it exists, and is not {kind}. Choose another name, or delete it.",
        )


def _check_writable(path: Path) -> None:
    with suppress(FileNotFoundError):
        mode = path.stat().st_mode
        require(not path.is_dir(), "it is a folder: give the name of a file.")
        require(path.is_file(), "it is a pipe, a socket or a device: give the name of a file.")
        # The system would let its folder's owner, or root, replace it.
        require(mode & 0o222 and os.access(path, os.W_OK), "it is read-only.")


def write_file(path: Path, data: bytes) -> None:
    """Whole or not at all. A file that is replaced keeps its mode, its owner and the links to it."""
    with naming(path):
        _check_writable(path)
        target = path.resolve()
        old = target.stat() if target.exists() else None
        partial = target.with_name(f".workbench-{uuid.uuid4().hex}")
        try:
            with partial.open("xb") as file:
                if old:
                    with suppress(OSError):  # only root may give a file away
                        os.chown(partial, old.st_uid, old.st_gid)
                    shutil.copymode(target, partial)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if old and old.st_nlink > 1:  # a rename would leave its other names with the old data
                shutil.copyfile(partial, target)
            else:
                partial.replace(target)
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
