"""A spawned process, kept warm, in which kernels can crash or hang without harm to the notebook."""

import atexit
import fcntl
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

from workbench.backends.process import keeper, serving
from workbench.backends.process.serving import Stale
from workbench.backends.process.transfer import receive, roomy_pipe, send
from workbench.errors import Crashed, WorkbenchError, memory_limit, out_of_memory
from workbench.interrupts import held

_BUILD_SECONDS = 600  # on top of a kernel's own time limit
_LONGEST_LOG = 1 << 16  # bytes
_EXIT_SECONDS = 10  # from closing its pipe
_NO_MEMORY = ("bad_alloc", "out of memory", "Cannot allocate memory")  # last words of C++
# Clang prints this for each build that is tried, apart from the log that lists them.
_ERROR_COUNT = re.compile(r"^\d+ errors? generated\.\n", re.MULTILINE)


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

    def call(
        self, task: bytes, timeout: float, beside: Sequence[memoryview] = ()
    ) -> tuple[Any, str]:
        """The outcome of a pickled function of no arguments, and what it printed."""
        with self._lock:
            process = self._process or self._start()
            self._log.truncate(0)
            self.calls += 1
            try:
                send(self._pipe, (task, sys.path, _folder()), beside)
                if not self._pipe.poll(timeout + _BUILD_SECONDS):
                    raise death(0, True, timeout, self._printed())
                answer, buffers = receive(self._pipe)
                outcome, error = pickle.loads(answer, buffers=buffers)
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
                    return self.call(task, timeout, beside)
                raise death(process.returncode, is_late, timeout, log) from None
            except BaseException:
                # An interrupt or a hang: its answer must not go to the next caller.
                self.stop()
                raise
            if isinstance(error, Stale):
                self.stop()
                return self.call(task, timeout, beside)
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
        self._pipe, theirs = roomy_pipe()
        script = (
            f"import runpy, sys; sys.path[:] = sys.argv[1:];"
            f" runpy.run_path({keeper.__file__!r})['keep']({os.getpid()});"
            f" import {serving.__name__} as w; w.main({theirs.fileno()}, {self._alarm.fileno()})"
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


WORKER = Worker()
