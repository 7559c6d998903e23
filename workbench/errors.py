"""The exceptions, and the checks that word them."""

import difflib
import errno
import resource
import traceback
from collections.abc import Iterable
from numbers import Integral
from typing import Any

from workbench.user_code import is_users


class WorkbenchError(Exception):
    """A mistake in a call or a file. The message names it and says what would be accepted."""

    def _render_traceback_(self) -> list[str]:
        return short_traceback(self)


class OutOfMemory(WorkbenchError, MemoryError):
    """The work needs more memory than this process may have."""


class KernelError(WorkbenchError):
    """A back end gave no outputs. `report` says why."""

    def __init__(self, report: Any, message: str | None = None) -> None:
        super().__init__(report, message)
        self.report = report

    def __str__(self) -> str:
        return self.args[1] or str(self.report)


class Unsupported(Exception):
    """A back end cannot run this combination: the verdict is `skip`."""


class Crashed(Exception):
    """A kernel did not build, raised, died or ran out of time: the verdict is `crash`."""

    def __init__(self, cause: str, log: str = "", bad_address: bool = False) -> None:
        super().__init__(cause, log, bad_address)
        self.cause, self.log, self.bad_address = cause, log, bad_address


class Raised(Crashed):
    """The kernel raised an exception, which is how it refuses a size or a view."""


def short_traceback(error: BaseException) -> list[str]:
    """For IPython: the user's own lines and the message, without our frames between them."""
    notes = getattr(error, "__notes__", ())
    if isinstance(error, KeyboardInterrupt):
        return [" ".join(["Interrupted.", *notes])]
    frames = traceback.extract_tb(error.__traceback__)
    frames += traceback.extract_tb(getattr(error.__cause__, "__traceback__", None))
    # IPython itself may be installed anywhere, such as on PYTHONPATH.
    shown = [e for e in frames if is_users(e.filename) and "/IPython/core/" not in e.filename]
    if not isinstance(error, WorkbenchError | AssertionError):
        shown += [each for each in frames[-1:] if each not in shown]  # nobody worded this one
    # IPython rewrites a magic as one line that holds the whole cell.
    shown = [each for each in shown if "run_cell_magic(" not in (each.line or "")]
    lines = map(str.rstrip, traceback.format_list(shown))
    return [*lines, f"{type(error).__name__}: {error}", *notes]


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    # A thread's stack and a library's code count against a limit too.
    signs = ("can't start new thread", "failed to map segment", "cannot map zero-fill")
    return bool(memory_limit()) and any(sign in str(error) for sign in signs)


def memory_limit() -> str:
    """A sentence on this process's limit, if it has one."""
    kinds = {"ulimit -v": resource.RLIMIT_AS, "ulimit -d": resource.RLIMIT_DATA}
    limits = [(resource.getrlimit(kind)[0], name) for name, kind in kinds.items()]
    size, name = min(
        (each for each in limits if each[0] != resource.RLIM_INFINITY), default=(0, "")
    )
    return f" This process is limited to {size / 2**20:,.0f} MiB (`{name}`)." if name else ""


def out_of_memory(error: BaseException) -> OutOfMemory:
    named = OutOfMemory(
        f"There is not enough memory: {str(error).rstrip('.') or 'an allocation failed'}."
        f"{memory_limit()} Use a smaller case, or allow more memory."
    )
    for note in getattr(error, "__notes__", ()):
        named.add_note(note)
    return named


def require(condition: object, message: str) -> None:
    if not condition:
        raise WorkbenchError(message)


def one_of(argument: str, value: Any, accepted: Iterable[Any]) -> Any:
    """The member of `accepted` that equals `value`."""
    accepted = list(accepted)
    if value is None or isinstance(value, str | Integral) or getattr(value, "ndim", None) == 0:
        for member in accepted:
            if member == value:
                return member
    listed = ", ".join(map(repr, accepted))
    raise WorkbenchError(
        f"{argument}={value!r} is not accepted.{_suggestion(value, accepted)} Use one of {listed}."
    )


def known_names(kind: str, names: Iterable[str], accepted: Iterable[str]) -> None:
    accepted = list(accepted)
    for name in names:
        if name not in accepted:
            raise WorkbenchError(
                f"Unknown {kind} {name!r}.{_suggestion(name, accepted)}"
                f" Accepted: {', '.join(accepted) or 'none'}."
            )


def whole_number(argument: str, value: Any, least: int) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise WorkbenchError(f"{argument}={value!r} must be a whole number, {least} or more.")
    return int(value)


def _suggestion(value: Any, accepted: list[Any]) -> str:
    spellings = {str(member).lower(): member for member in accepted if isinstance(member, str)}
    close = difflib.get_close_matches(str(value).lower(), spellings, n=1)
    return f" Did you mean {spellings[close[0]]!r}?" if close else ""
