"""Progress bars that leave nothing behind, for nbval to compare or for a reopened notebook to miss."""

import io
import sys
from typing import Any


def notebook_kernel() -> Any:
    """The Jupyter kernel that this runs in, or None."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return getattr(shell, "kernel", None)


def progress_bar(total: int, label: str) -> Any:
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
