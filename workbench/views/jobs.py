"""Where a widget's work runs: a step at a time, on the main thread of the notebook's kernel.

JupyterLab delivers a control's change on another thread, which no interrupt can reach. And between
two steps the kernel can take the next change, so that work on the last one is dropped.
"""

import asyncio
import signal
from collections import deque
from collections.abc import Generator
from contextlib import suppress
from typing import Any

from workbench.progress import notebook_kernel

Job = Generator[None, None, None]
_PAUSE = 0.005  # seconds, in which a waiting message gets its turn
_jobs: deque[Job] = deque()


def submit(job: Job) -> None:
    """Its first step runs at once. So do the rest, unless the browser asked for it."""
    next(job)
    kernel = notebook_kernel()
    if hasattr(kernel, "io_loop") and kernel.get_parent().get("msg_type") == "comm_msg":
        kernel.io_loop.add_callback(_take_turns, job)
    else:
        deque(job, 0)


async def _take_turns(job: Job) -> None:
    _jobs.append(job)
    if len(_jobs) > 1:
        return
    is_stepping = is_interrupted = False

    def interrupt(*_: Any) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        if is_stepping:
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGINT, interrupt)  # an idle kernel ignores it
    try:
        while _jobs:
            await asyncio.sleep(_PAUSE)
            try:
                is_stepping = not is_interrupted
                _jobs[0].throw(KeyboardInterrupt) if is_interrupted else next(_jobs[0])
                is_stepping = False
            except (Exception, KeyboardInterrupt):  # it has ended, or has shown why it stopped
                is_stepping = False
                with suppress(KeyboardInterrupt, StopIteration):
                    _jobs.popleft().throw(KeyboardInterrupt)  # if that came just after its step
            else:
                _jobs.rotate(-1)
    finally:
        signal.signal(signal.SIGINT, before)
