"""The worker's parent. It outlives the worker, and ends every process that a kernel has started.

It is run by its path before the package loads, so it stays small, and has no threads when it forks.
"""

import ctypes
import os
import resource
import signal
import sys
import threading
import time
from contextlib import suppress

_SET_CHILD_SUBREAPER = 36  # orphans become its children, even those in a session of their own


def keep(caller: int) -> None:
    """Returns only in the worker. The keeper ends as the worker did, which SIGTERM brings about."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    worker = os.fork()
    if not worker:
        os.setpgid(0, 0)  # a kernel that signals its group must not reach the keeper
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        return
    signal.signal(signal.SIGTERM, lambda *_: os.kill(worker, signal.SIGKILL))
    threading.Thread(target=_follow, args=(caller,), daemon=True).start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    ended = 0
    while ended != worker:
        ended, status = os.wait()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _end_descendants()
    if os.WIFSIGNALED(status):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(os.WTERMSIG(status), signal.SIG_DFL)
        signal.raise_signal(os.WTERMSIG(status))
    os._exit(os.WEXITSTATUS(status))


def _follow(caller: int) -> None:
    while os.getppid() == caller:
        time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGTERM)


def _end_descendants() -> None:
    with suppress(ChildProcessError):  # none is left
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                import psutil

                for child in psutil.Process().children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
                os.wait()
