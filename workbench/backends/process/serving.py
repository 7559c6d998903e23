"""What happens inside the worker: its loop, a kernel's time limit, and what a kernel raises."""

import contextlib
import contextvars
import ctypes
import faulthandler
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from workbench.backends.process.transfer import Beside, receive, send
from workbench.errors import (
    Crashed,
    OutOfMemory,
    Raised,
    Unsupported,
    WorkbenchError,
    is_out_of_memory,
    memory_limit,
    out_of_memory,
)
from workbench.user_code import is_ours, is_users

Outcome = TypeVar("Outcome")
_in_worker = False
_alarm = -1  # in the worker: the file that gets a line when the time is up
_modified: dict[str, int] = {}  # in the worker: when each of the user's modules was last saved
_deadline: float | None = None  # in the worker: of the kernel that is running
_seen: set[str] = set()


class Stale(Exception):
    """The worker has imported a file that has since been edited."""


def in_worker() -> bool:
    return _in_worker


def watch(file: str) -> None:
    """A process cannot load a library twice. So the worker is replaced once this file changes."""
    _modified.setdefault(file, _saved_at(file))


def retire() -> None:
    """The worker is replaced before its next call."""
    _modified[os.devnull] = -1


@contextmanager
def running(timeout: float) -> Iterator[None]:
    """Around a kernel, but not its build: the worker exits when the time is up, even without the GIL."""
    _set_alarm(timeout)
    try:
        yield
    except (Crashed, Unsupported):
        raise
    except (Exception, SystemExit) as error:
        raise _raised(error) from error
    finally:
        _set_alarm(None)


@contextmanager
def uncounted(slowdown: float | None = None) -> Iterator[None]:
    """While a kernel is `running`: around a build, or an interpreter that gets so many times as long."""
    left = _deadline and max(_deadline - time.monotonic(), 0.001)
    _set_alarm(left and slowdown and left * slowdown)
    try:
        yield
    finally:
        _set_alarm(left)


def _set_alarm(seconds: float | None) -> None:
    global _deadline
    if _in_worker and seconds:
        _deadline = time.monotonic() + seconds
        faulthandler.dump_traceback_later(seconds, exit=True, file=_alarm)
    elif _in_worker:
        _deadline = None
        faulthandler.cancel_dump_traceback_later()


def guarded_call(function: Callable[..., Outcome], *arguments: Any) -> Outcome:
    """What a kernel raises becomes Crashed. What the machine lacks is not held against it."""
    try:
        return function(*arguments)
    except (Crashed, Unsupported, OutOfMemory):
        raise
    except (Exception, SystemExit) as error:
        if is_out_of_memory(error):
            raise out_of_memory(error) from error
        frames = _foreign_frames(error)
        # A package that we import, wherever it is installed; but not a kernel given as text.
        is_import = frames and frames[0].name == "<module>" and os.path.exists(frames[0].filename)
        if not is_import and any(is_users(frame.filename) for frame in frames):
            raise _raised(error) from error
        cause = f"{type(error).__name__}: {error}"
        if is_import or isinstance(error, OSError | ImportError):
            raise Unsupported(f"the back end does not work on this machine: {cause}") from error
        raise Crashed(f"The run could not be set up. {cause}", "".join(frames.format())) from error


def _raised(error: BaseException) -> Exception:
    if is_out_of_memory(error) and memory_limit():  # then a correct kernel runs out too
        return out_of_memory(error)
    log = "".join(_foreign_frames(error).format())
    return Raised(f"The kernel raised {type(error).__name__}: {error}", log)


def _foreign_frames(error: BaseException) -> traceback.StackSummary:
    return traceback.StackSummary.from_list(
        each
        for each in traceback.extract_tb(error.__traceback__)
        if not (
            is_ours(each.filename) or each.filename.startswith(("<frozen", contextlib.__file__))
        )
    )


def main(descriptor: int, alarm: int) -> None:
    global _in_worker, _alarm
    _in_worker, _alarm = True, alarm
    del sys.argv[1:]
    follow_parent(os.getppid())
    os.set_inheritable(descriptor, False)
    pipe, log = Connection(descriptor), os.dup(1)
    with suppress(EOFError, ConnectionError):
        pipe.send_bytes(b"ready")
        while True:
            request, buffers = receive(pipe)
            _reopen_output(log)
            # A context of its own, so that a kernel's np.seterr does not reach the next one.
            send(pipe, *contextvars.copy_context().run(_answer, *request, buffers))
    os._exit(1)


def _reopen_output(log: int) -> None:
    """The last kernel may have closed, replaced or redirected either stream."""
    for number, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(log, number)
        stream = os.fdopen(number, "w", 1, "utf-8", "backslashreplace", closefd=False)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def _answer(*request: Any) -> tuple[bytes, Beside]:
    try:
        beside = Beside()
        return pickle.dumps((_serve(*request), None), 5, buffer_callback=beside), beside
    except BaseException as error:
        return pickle.dumps((None, error)), Beside()


def follow_parent(parent: int) -> None:
    """End this process when its parent ends, however that happens."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what an interrupt stops

    def wait() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def _serve(task: bytes, path: list[str], folder: str, buffers: list[memoryview]) -> Any:
    faulthandler.disable()  # its traceback would be of our code, not of the kernel
    if any(_saved_at(file) != saved for file, saved in _modified.items()):
        raise Stale
    sys.path[:] = path
    with suppress(OSError):  # the caller may be in a folder that it could not enter again
        os.chdir(folder)
    try:
        return guarded_call(_loaded(task, buffers))
    finally:
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):  # the kernel may have left anything there
                stream.flush()
        ctypes.CDLL(None).fflush(None)
        if len(sys.modules) != len(_seen):
            _note_new_modules()


def _loaded(task: bytes, buffers: list[memoryview]) -> Any:
    try:
        return pickle.loads(task, buffers=buffers)
    except Exception as error:
        if is_out_of_memory(error):
            raise out_of_memory(error) from None
        raise WorkbenchError(
            f"The worker process cannot load the kernel: {type(error).__name__}: {error}. Run it in"
            " this process with wb.backend(kernel, isolate=False)."
        ) from None


def _note_new_modules() -> None:
    for name in set(sys.modules) - _seen:
        _seen.add(name)
        file: Any = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if is_users(file):
            _modified[file] = _saved_at(file)


def _saved_at(file: str) -> int:
    return os.stat(file).st_mtime_ns if os.path.exists(file) else 0
