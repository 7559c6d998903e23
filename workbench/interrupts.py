"""An interrupt at the wrong moment is lost, or breaks something. This makes it wait."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def held() -> Iterator[None]:
    """Around a short step that must not be cut. An interrupt takes effect when the step ends.

    Inside a compiler's callback it would be swallowed, and leave a half-built kernel. Threads and
    processes that start here never get it, so a worker or a linker does not die of it.
    """
    handler, arrived = signal.getsignal(signal.SIGINT), []
    can_wait = callable(handler) and threading.current_thread() is threading.main_thread()
    if can_wait:
        signal.signal(signal.SIGINT, lambda *_: arrived.append(True))
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if can_wait:
            signal.signal(signal.SIGINT, handler)
        if arrived and callable(handler):
            handler(signal.SIGINT, None)
