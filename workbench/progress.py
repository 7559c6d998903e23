"""Progress bars that leave nothing behind, for nbval to compare or for a reopened notebook to miss."""

import io
import sys
import threading
import time
from typing import Any

_PATIENCE = 2.0  # seconds


def notebook_kernel() -> Any:
    """The Jupyter kernel that this runs in, or None."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return getattr(shell, "kernel", None)


def progress_bar(total: int | None, label: str) -> Any:
    """A line in a notebook or on a terminal's standard error, and otherwise nothing."""
    from tqdm import tqdm

    if notebook_kernel() is None:
        return tqdm(total=total, desc=label, leave=False, disable=None)
    from IPython.display import display

    shown = display({"text/plain": ""}, raw=True, display_id=True)

    class Bar(tqdm):
        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            shown.update({"text/plain": str(self) if msg is None else msg}, raw=True)

    return Bar(total=total, desc=label, leave=False, ncols=80, file=io.StringIO(), ascii=False)


class Progress:
    """Counts the steps of one check, once it has taken long. A sweep's threads have its own bar."""

    def __init__(self, label: str) -> None:
        self._label, self._start, self._steps = label, time.monotonic(), 0
        self._bar: Any = None

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def step(self) -> None:
        self._steps += 1
        is_long = time.monotonic() - self._start > _PATIENCE
        if self._bar is None and is_long and threading.current_thread() is threading.main_thread():
            self._bar = progress_bar(None, self._label)
        if self._bar is not None:
            self._bar.update(self._steps - self._bar.n)
