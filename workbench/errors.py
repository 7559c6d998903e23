"""The exceptions, and the checks that word them."""

import difflib
import traceback
from collections.abc import Iterable
from numbers import Integral
from typing import Any

from workbench.user_code import is_users


class WorkbenchError(Exception):
    """A mistake in a call or a file. The message names it and says what would be accepted."""

    def _render_traceback_(self) -> list[str]:
        """In IPython: the user's own lines and the message, without our frames between them."""
        frames = traceback.extract_tb(self.__traceback__)
        frames += traceback.extract_tb(getattr(self.__cause__, "__traceback__", None))
        lines = traceback.format_list([each for each in frames if is_users(each.filename)])
        message = f"{type(self).__name__}: {self}"
        return [*(line.rstrip() for line in lines), message, *getattr(self, "__notes__", ())]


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
