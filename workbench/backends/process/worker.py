"""A spawned process, kept warm, in which kernels can crash or hang without harm to the notebook."""

import atexit
import ctypes
import faulthandler
import os
import pickle
import re
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from workbench.errors import Crashed, Unsupported
from workbench.user_code import is_ours, is_users

Outcome = TypeVar("Outcome")

_BUILD_SECONDS = 600  # on top of a kernel's own time limit
_LONGEST_LOG = 1 << 16  # bytes


# loky would take compiled kernels for a leak, and replace a worker that has grown by 300 MB.
KEEP_WARM = {"LOKY_MAX_MEMORY_LEAK_SIZE": "4e9"}


_in_worker = False
_modified: dict[str, int] = {}  # in the worker: when each of the user's modules was last saved
_seen: set[str] = set()


class _Stale(Exception):
    """The worker has imported a file that has since been edited."""


def in_worker() -> bool:
    return _in_worker


@contextmanager
def running(timeout: float) -> Iterator[None]:
    """Around a kernel, but not its build: the worker exits when the time is up, even without the GIL."""
    if not _in_worker:
        yield
        return
    with open(os.devnull, "w") as nowhere:
        faulthandler.dump_traceback_later(timeout, exit=True, file=nowhere)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()


def guarded_call(function: Callable[..., Outcome], *arguments: Any) -> Outcome:
    """Turn whatever a kernel raises into Crashed."""
    try:
        return function(*arguments)
    except (Crashed, Unsupported):
        raise
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if not is_ours(f.filename)]
        cause = f"The kernel raised {type(error).__name__}: {error}"
        raise Crashed(cause, "".join(traceback.format_list(frames))) from error


class Worker:
    def __init__(self, environment: dict[str, str] | None = None) -> None:
        self._environment = KEEP_WARM | (environment or {})
        self._lock = threading.RLock()
        self._pool: Any = None
        self._log: Any = None
        self.calls = 0  # that the present process has served
        atexit.register(self.stop)

    def call(self, task: bytes, timeout: float) -> tuple[Any, str]:
        """The outcome of a pickled function of no arguments, and what it printed."""
        from loky.process_executor import BrokenProcessPool, ShutdownExecutorError

        with self._lock:
            try:
                if self._pool is None:
                    self._start()
                self._log.truncate(0)
                self.calls += 1
                start = time.monotonic()
                future = self._pool.submit(_serve, task, sys.path, os.getcwd())
                return future.result(timeout + _BUILD_SECONDS), self._printed()
            except _Stale:
                self.stop()
                return self.call(task, timeout)
            except Crashed as crash:
                raise Crashed(crash.cause, self._printed() + crash.log) from None
            except (BrokenProcessPool, TimeoutError) as error:
                log, was_used = self._printed(), self.calls > 1
                self.stop()
                if was_used and "SIGKILL" in str(error):  # perhaps from outside, while it was idle
                    return self.call(task, timeout)
                raise _death(
                    str(error), time.monotonic() - start >= timeout, timeout, log
                ) from None
            except (KeyboardInterrupt, ShutdownExecutorError):
                self.stop()
                raise

    def stop(self) -> None:
        with self._lock:
            pool, self._pool, self.calls = self._pool, None, 0
            if pool is not None:
                pool.shutdown(kill_workers=True)
                self._log.close()

    def kill(self) -> None:
        """From another thread than the one that is waiting for it."""
        if pool := self._pool:
            pool.shutdown(kill_workers=True)

    def _start(self) -> None:
        from loky import ProcessPoolExecutor

        self.stop()
        self._log = tempfile.NamedTemporaryFile(prefix="workbench-", suffix=".log")  # noqa: SIM115
        self._pool = ProcessPoolExecutor(
            1,
            initializer=_initialize,
            initargs=(self._log.name, os.getpid()),
            env=self._environment,
        )

    def _printed(self) -> str:
        with open(self._log.name, errors="replace") as log:
            return log.read(_LONGEST_LOG)


def _death(message: str, is_late: bool, timeout: float, log: str) -> Crashed:
    found = re.search(r"\{(\w+)\((-?\d+)\)", message)
    name, code = found.groups() if found else ("EXIT", "1")
    if is_late and (name, code) == ("EXIT", "1"):
        return Crashed(f"The kernel ran out of time: it was stopped after {timeout:g} s.", log)
    if name == "EXIT":
        return Crashed(f"The kernel ended its process, with status {code}.", log)
    if "Could not find a dominating alternative variable" in log:
        return Crashed(
            "PoCL's compiler aborted on a loop, which need not be the kernel's fault, and left"
            " broken.dot in the current folder. A guard before the loop may avoid it, such as"
            " `if (position >= y_shape.size) return;`.",
            log,
        )
    cause = f"The kernel died of {name} ({signal.strsignal(-int(code))})."
    return Crashed(cause, log, bad_address=name in ("SIGSEGV", "SIGBUS"))


def _initialize(log: str, parent: int) -> None:
    global _in_worker
    _in_worker = True
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(descriptor, stream.fileno())
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    follow_parent(parent, log)


def follow_parent(parent: int, *files: str) -> None:
    """End this process when its parent ends, however that happens, and remove its files."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what an interrupt stops

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        for file in files:
            with suppress(OSError):
                os.remove(file)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _serve(task: bytes, path: list[str], folder: str) -> Any:
    faulthandler.disable()  # its traceback would be of our code, not of the kernel
    if any(_saved_at(file) != saved for file, saved in _modified.items()):
        raise _Stale
    sys.path[:] = path
    os.chdir(folder)
    try:
        return guarded_call(lambda: pickle.loads(task)())
    finally:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)
        if len(sys.modules) != len(_seen):
            _note_new_modules()


def _note_new_modules() -> None:
    for name in set(sys.modules) - _seen:
        _seen.add(name)
        file: Any = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if is_users(file):
            _modified[file] = _saved_at(file)


def _saved_at(file: str) -> int:
    return os.stat(file).st_mtime_ns if os.path.exists(file) else 0


WORKER = Worker()
