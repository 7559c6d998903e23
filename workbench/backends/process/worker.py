"""A spawned process, kept warm, in which kernels can crash or hang without harm to the notebook."""

import atexit
import contextlib
import contextvars
import ctypes
import faulthandler
import fcntl
import os
import pickle
import re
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

from workbench.backends.process import keeper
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
from workbench.interrupts import held
from workbench.user_code import is_ours, is_users

Outcome = TypeVar("Outcome")

_BUILD_SECONDS = 600  # on top of a kernel's own time limit
_LONGEST_LOG = 1 << 16  # bytes
_EXIT_SECONDS = 10  # from closing its pipe
_NO_MEMORY = ("bad_alloc", "out of memory", "Cannot allocate memory")  # last words of C++
# Clang prints this for each build that is tried, apart from the log that lists them.
_ERROR_COUNT = re.compile(r"^\d+ errors? generated\.\n", re.MULTILINE)

_in_worker = False
_alarm = -1  # in the worker: the file that gets a line when the time is up
_modified: dict[str, int] = {}  # in the worker: when each of the user's modules was last saved
_deadline: float | None = None  # in the worker: of the kernel that is running
_seen: set[str] = set()


class _Stale(Exception):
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


class Worker:
    """The caller talks to it directly: an executor's queues and threads cost more than a small case."""

    def __init__(self, environment: dict[str, str] | None = None) -> None:
        self._environment = environment or {}
        self._lock = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._pipe: Any = None
        self._log: Any = None
        self._alarm: Any = None
        self._is_killed = False
        self.calls = 0  # that the present process has served
        atexit.register(self.stop)

    def call(self, task: bytes, timeout: float) -> tuple[Any, str]:
        """The outcome of a pickled function of no arguments, and what it printed."""
        with self._lock:
            process = self._process or self._start()
            self._log.truncate(0)
            self.calls += 1
            try:
                self._pipe.send((task, sys.path, _folder()))
                if not self._pipe.poll(timeout + _BUILD_SECONDS):
                    raise death(0, True, timeout, self._printed())
                outcome, error = self._pipe.recv()
            except (EOFError, ConnectionError):
                with suppress(subprocess.TimeoutExpired):  # a kernel may only have closed the pipe
                    process.wait(_EXIT_SECONDS)
                # Not by its status: faulthandler may fault as it reads a running thread's frames.
                is_late = os.fstat(self._alarm.fileno()).st_size > 0
                log, was_used, was_killed = self._printed(), self.calls > 1, self._is_killed
                self.stop()
                if was_killed:
                    raise CancelledError from None
                if was_used and process.returncode == -signal.SIGKILL:  # perhaps while it was idle
                    return self.call(task, timeout)
                raise death(process.returncode, is_late, timeout, log) from None
            except (
                BaseException
            ):  # an interrupt or a hang: its answer must not go to the next caller
                self.stop()
                raise
            if isinstance(error, _Stale):
                self.stop()
                return self.call(task, timeout)
            if isinstance(error, Crashed):
                log = self._printed() + error.log
                if error.bad_address:  # a GPU's driver does nothing more for this process
                    self.stop()
                raise type(error)(error.cause, log, error.bad_address)
            if error is not None:
                raise error
            return outcome, self._printed()

    def stop(self) -> None:
        with self._lock, held():
            self.kill()
            process, self._process, self.calls = self._process, None, 0
            if process is not None:
                with suppress(subprocess.TimeoutExpired):  # a driver can be slow to let go
                    process.wait(_EXIT_SECONDS)
                self._pipe.close()
                self._log.close()
                self._alarm.close()

    def kill(self) -> None:
        """With whatever it started. Also from another thread than the one that is waiting for it."""
        if (process := self._process) and process.poll() is None:
            self._is_killed = True
            process.terminate()

    def _start(self) -> subprocess.Popen[bytes]:
        """Whatever goes wrong before it has answered is no kernel's doing."""
        self._is_killed = False
        try:
            with held():
                process = self._process = self._spawned()
            self._pipe.recv_bytes()
        except (EOFError, OSError) as error:
            log = "\n".join(self._printed().splitlines()[-5:]) if self._process else str(error)
            was_killed = self._is_killed
            self.stop()
            if was_killed:
                raise CancelledError from None
            raise WorkbenchError(
                f"The worker process, in which kernels run, did not start.{memory_limit()}"
                f" wb.backend(kernel, isolate=False) does without it.\n{log}"
            ) from None
        except BaseException:
            self.stop()
            raise
        return process

    def _spawned(self) -> subprocess.Popen[bytes]:
        self._log, self._alarm = _log_file(), _log_file()
        self._pipe, theirs = Pipe()
        script = (
            f"import runpy, sys; sys.path[:] = sys.argv[1:];"
            f" runpy.run_path({keeper.__file__!r})['keep']({os.getpid()});"
            f" import {__name__} as w; w._main({theirs.fileno()}, {self._alarm.fileno()})"
        )
        with theirs:
            return subprocess.Popen(
                [sys.executable, "-c", script, *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno(), self._alarm.fileno()],
                env=os.environ | self._environment,
                start_new_session=True,  # this process decides what an interrupt stops
            )

    def _printed(self) -> str:
        text = os.pread(self._log.fileno(), _LONGEST_LOG, 0).decode(errors="replace")
        return _ERROR_COUNT.sub("", text)


def death(status: int, is_late: bool, timeout: float, log: str) -> Crashed:
    if is_late:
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
    if memory_limit() and any(sign in log for sign in _NO_MEMORY):
        raise out_of_memory(MemoryError(log.strip().splitlines()[-1]))
    cause = f"The kernel died of {name} ({signal.strsignal(-status)})."
    cause += " The system sends that when it runs out of memory." * (name == "SIGKILL")
    return Crashed(cause, log, bad_address=name in ("SIGSEGV", "SIGBUS"))


def _log_file() -> Any:
    try:
        log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    except OSError:  # no folder can be written to
        log = os.fdopen(os.memfd_create("log"), "r+b", buffering=0)
    fcntl.fcntl(log, fcntl.F_SETFL, os.O_APPEND)
    return log


def _folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # it has been deleted
        return os.sep


def _main(descriptor: int, alarm: int) -> None:
    global _in_worker, _alarm
    _in_worker, _alarm = True, alarm
    del sys.argv[1:]
    follow_parent(os.getppid())
    os.set_inheritable(descriptor, False)
    pipe, log = Connection(descriptor), os.dup(1)
    with suppress(EOFError, ConnectionError):
        pipe.send_bytes(b"ready")
        while True:
            request = pipe.recv()
            _reopen_output(log)
            # A context of its own, so that a kernel's np.seterr does not reach the next one.
            pipe.send_bytes(contextvars.copy_context().run(_answer, *request))
    os._exit(1)


def _reopen_output(log: int) -> None:
    """The last kernel may have closed, replaced or redirected either stream."""
    for number, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(log, number)
        stream = os.fdopen(number, "w", 1, "utf-8", "backslashreplace", closefd=False)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def _answer(task: bytes, path: list[str], folder: str) -> bytes:
    try:
        return pickle.dumps((_serve(task, path, folder), None))
    except BaseException as error:
        return pickle.dumps((None, error))


def follow_parent(parent: int) -> None:
    """End this process when its parent ends, however that happens."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what an interrupt stops

    def wait() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def _serve(task: bytes, path: list[str], folder: str) -> Any:
    faulthandler.disable()  # its traceback would be of our code, not of the kernel
    if any(_saved_at(file) != saved for file, saved in _modified.items()):
        raise _Stale
    sys.path[:] = path
    with suppress(OSError):  # the caller may be in a folder that it could not enter again
        os.chdir(folder)
    try:
        return guarded_call(_loaded(task))
    finally:
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):  # the kernel may have left anything there
                stream.flush()
        ctypes.CDLL(None).fflush(None)
        if len(sys.modules) != len(_seen):
            _note_new_modules()


def _loaded(task: bytes) -> Any:
    try:
        return pickle.loads(task)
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


WORKER = Worker()
