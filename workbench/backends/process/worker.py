"""A spawned process, kept warm, in which kernels can crash or hang without harm to the notebook."""

import atexit
import ctypes
import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from workbench.errors import Crashed, Unsupported
from workbench.user_code import is_ours, is_users

Outcome = TypeVar("Outcome")

_BUILD_SECONDS = 600  # on top of a kernel's own time limit
_LONGEST_LOG = 1 << 16  # bytes
_EXIT_SECONDS = 10  # from closing its pipe
_LATE = 1  # the status with which faulthandler exits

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
    """The caller talks to it directly: an executor's queues and threads cost more than a small case."""

    def __init__(self, environment: dict[str, str] | None = None) -> None:
        self._environment = environment or {}
        self._lock = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._pipe: Any = None
        self._log: Any = None
        self._is_killed = False
        self.calls = 0  # that the present process has served
        atexit.register(self.stop)

    def call(self, task: bytes, timeout: float) -> tuple[Any, str]:
        """The outcome of a pickled function of no arguments, and what it printed."""
        with self._lock:
            process = self._process or self._start()
            self._log.truncate(0)
            self.calls += 1
            start = time.monotonic()
            try:
                self._pipe.send((task, sys.path, os.getcwd()))
                if not self._pipe.poll(timeout + _BUILD_SECONDS):
                    raise _death(_LATE, True, timeout, self._printed())
                outcome, error = self._pipe.recv()
            except (EOFError, ConnectionError):
                with suppress(subprocess.TimeoutExpired):  # a kernel may only have closed the pipe
                    process.wait(_EXIT_SECONDS)
                log, was_used, was_killed = self._printed(), self.calls > 1, self._is_killed
                self.stop()
                if was_killed:
                    raise CancelledError from None
                if was_used and process.returncode == -signal.SIGKILL:  # perhaps while it was idle
                    return self.call(task, timeout)
                is_late = time.monotonic() - start >= timeout
                raise _death(process.returncode, is_late, timeout, log) from None
            except (
                BaseException
            ):  # an interrupt or a hang: its answer must not go to the next caller
                self.stop()
                raise
            if isinstance(error, _Stale):
                self.stop()
                return self.call(task, timeout)
            if isinstance(error, Crashed):
                raise Crashed(error.cause, self._printed() + error.log)
            if error is not None:
                raise error
            return outcome, self._printed()

    def stop(self) -> None:
        with self._lock:
            self.kill()
            process, self._process, self.calls = self._process, None, 0
            if process is not None:
                process.wait()
                self._pipe.close()
                self._log.close()

    def kill(self) -> None:
        """With whatever it started. Also from another thread than the one that is waiting for it."""
        if (process := self._process) and process.poll() is None:
            import psutil

            self._is_killed = True
            with suppress(psutil.Error):
                for child in psutil.Process(process.pid).children(recursive=True):
                    with suppress(psutil.Error):
                        child.kill()
            process.kill()

    def _start(self) -> subprocess.Popen[bytes]:
        self._log = tempfile.NamedTemporaryFile(prefix="workbench-", suffix=".log")  # noqa: SIM115
        self._pipe, theirs = Pipe()
        arguments = f"{theirs.fileno()}, {self._log.name!r}, {os.getpid()}"
        script = (
            f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as w; w._main({arguments})"
        )
        with theirs, open(self._log.name, "ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", script, *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                env=os.environ | self._environment,
            )
        self._is_killed = False
        return self._process

    def _printed(self) -> str:
        return os.pread(self._log.fileno(), _LONGEST_LOG, 0).decode(errors="replace")


def _death(status: int, is_late: bool, timeout: float, log: str) -> Crashed:
    if is_late and status == _LATE:
        return Crashed(f"The kernel ran out of time: it was stopped after {timeout:g} s.", log)
    if status >= 0:
        return Crashed(f"The kernel ended its process, with status {status}.", log)
    if "Could not find a dominating alternative variable" in log:
        return Crashed(
            "PoCL's compiler aborted on a loop, which need not be the kernel's fault, and left"
            " broken.dot in the current folder. A guard before the loop may avoid it, such as"
            " `if (position >= y_shape.size) return;`.",
            log,
        )
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    cause = f"The kernel died of {name} ({signal.strsignal(-status)})."
    return Crashed(cause, log, bad_address=name in ("SIGSEGV", "SIGBUS"))


def _main(descriptor: int, log: str, parent: int) -> None:
    global _in_worker
    _in_worker = True
    del sys.argv[1:]
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    follow_parent(parent, log)
    os.set_inheritable(descriptor, False)  # its closing is how the parent learns of a death
    pipe = Connection(descriptor)
    with suppress(EOFError, ConnectionError):
        while True:
            pipe.send_bytes(_answer(*pipe.recv()))
    with suppress(OSError):
        os.remove(log)
    os._exit(1)


def _answer(task: bytes, path: list[str], folder: str) -> bytes:
    try:
        return pickle.dumps((_serve(task, path, folder), None))
    except BaseException as error:
        return pickle.dumps((None, error))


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
