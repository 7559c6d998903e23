"""How an error or an interrupt leaves a public function: short, and with its cause named."""

import inspect
import traceback
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, cast

from workbench.errors import (
    WorkbenchError,
    is_out_of_memory,
    known_names,
    out_of_memory,
    short_traceback,
)
from workbench.user_code import is_users

Function = TypeVar("Function", bound=Callable[..., Any])


class BadCall(WorkbenchError, TypeError):
    """The arguments do not fit the function."""


def entry_point(function: Function, module: str | None = None) -> Function:
    """`module` is where the result will be found by its name, as pickle needs."""

    @wraps(function)
    def entered(*arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        try:
            return function(*arguments, **keywords)
        except WorkbenchError as error:
            frames = traceback.walk_tb(error.__traceback__)
            if not any(is_users(frame.f_code.co_filename) for frame, _ in frames):
                error.__traceback__ = None  # the message says all that our frames would
            raise
        except (Exception, KeyboardInterrupt) as error:
            if is_out_of_memory(error):
                raise out_of_memory(error) from None
            if isinstance(error, TypeError) and (misfit := _misfit(function, arguments, keywords)):
                raise BadCall(f"{function.__name__}: {misfit}") from None
            # Not a subclass: only a plain KeyboardInterrupt ends Python as Ctrl-C does.
            vars(error)["_render_traceback_"] = partial(short_traceback, error)
            raise

    entered.__module__ = module or function.__module__
    return cast(Function, entered)


def _misfit(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> str | None:
    signature = inspect.signature(function)
    every = signature.parameters.values()
    try:
        if not any(each.kind is each.VAR_KEYWORD for each in every):
            named = (e for e in every if e.kind in (e.POSITIONAL_OR_KEYWORD, e.KEYWORD_ONLY))
            known_names("argument", keywords, (each.name for each in named))
        signature.bind(*arguments, **keywords)
    except WorkbenchError as error:
        return str(error)
    except TypeError as error:
        plain = [each.replace(annotation=each.empty) for each in every]
        return f"{error}. It takes {inspect.Signature(plain)}."
    return None
