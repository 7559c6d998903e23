"""A widget dies with its kernel. Its last picture is an ordinary output, which the notebook saves."""

import io
from collections.abc import Sequence
from typing import Any

from IPython.display import display
from PIL import Image

from workbench.progress import notebook_kernel

_CLASS = "workbench-explorer"
_OUTPUT = ".jp-OutputArea-child"
_IS_LIVE = f":has(.{_CLASS}:not(.jupyter-widgets-disconnected))"
# There are three outputs. Either the widget shows, or else this note and the picture do.
_NOTE = f"""<p class="workbench-still">The explorer's last picture. Run the cell to use it.</p>
<style>
{_OUTPUT}{_IS_LIVE} + :has(.workbench-still),
{_OUTPUT}{_IS_LIVE} + :has(.workbench-still) + *,
{_OUTPUT}:has(+ * .workbench-still):not({_IS_LIVE}) {{ display: none !important }}
</style>"""


def display_with_still(widget: Any, pictures: Sequence[Any]) -> None:
    """`pictures` are its Image widgets, from the top. The first must be the last to change."""
    if notebook_kernel() is None:
        display({"text/plain": repr(widget)}, raw=True)
        return

    def still() -> dict[str, Any]:
        drawn = [bytes(each.value) for each in pictures if each.value]
        return {"text/plain": repr(widget)} | ({"image/png": _stacked(drawn)} if drawn else {})

    widget.add_class(_CLASS)
    display(widget._repr_mimebundle_() | {"text/plain": ""}, raw=True)
    display({"text/html": _NOTE, "text/plain": ""}, raw=True)
    shown = display(still(), raw=True, display_id=True)
    pictures[0].observe(lambda change: shown.update(still(), raw=True), "value")


def _stacked(pngs: Sequence[bytes]) -> bytes:
    if len(pngs) == 1:
        return pngs[0]
    images = [Image.open(io.BytesIO(each)) for each in pngs]
    whole, top = Image.new("RGB", (images[0].width, sum(each.height for each in images))), 0
    for image in images:
        whole.paste(image, (0, top))
        top += image.height
    file = io.BytesIO()
    whole.save(file, "png", compress_level=1)
    return file.getvalue()
