"""Progress bars that leave nothing behind for nbval to compare."""

import sys
from typing import Any


def progress_bar(total: int, label: str) -> Any:
    """A widget in a notebook, a line on a terminal's standard error, and otherwise nothing."""
    from tqdm import tqdm

    if not hasattr(getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)(), "kernel"):
        return tqdm(total=total, desc=label, leave=False, disable=None)
    from tqdm.notebook import tqdm as widget

    class Bar(widget):
        def __init__(self) -> None:
            from IPython.display import display

            super().__init__(total=total, desc=label, leave=False, display=False)
            self.displayed = True
            view = self.container._repr_mimebundle_()
            self.shown = display(view | {"text/plain": ""}, raw=True, display_id=True)

        def close(self) -> None:
            if not self.disable:
                self.shown.update({"text/plain": ""}, raw=True)
            super().close()

    return Bar()
