"""Where each element, padding lane and channel gap of a Mat sits in memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.collections import PatchCollection
from matplotlib.patches import Patch, Rectangle

from workbench.errors import require
from workbench.numerics.arrays import Array, axis_names
from workbench.tensors.layout import Layout
from workbench.tensors.mat import Mat
from workbench.views.figures import Picture

GAP, PADDING = -1, -2
_FILLERS: dict[int, tuple[str, dict[str, Any]]] = {
    GAP: ("channel gap: belongs to no element", {"facecolor": "#dddddd", "hatch": "////"}),
    PADDING: ("padding lane: zero", {"facecolor": "white", "hatch": "...."}),
}
_COLUMNS, _ROWS = 16, 32  # elements in a row of the picture, and the most rows
_ROW_HEIGHT, _MARGIN = 0.36, 1.0  # inches
_HUES = colormaps["Set3"](range(8))  # its ninth is the grey of a gap


def occupants(layout: Layout, count: int) -> Array:
    """For the first `count` places: the flat index of the element there, or GAP, or PADDING."""
    place = np.arange(min(count, layout.nbytes * layout.pack // layout.elemsize))
    block, position = np.divmod(place // layout.pack, layout.cstep)
    channel = block * layout.pack + place % layout.pack
    index = np.where(channel < layout.channels, channel * layout.size + position, PADDING)
    return np.where(position < layout.size, index, GAP)


def memory_map(mats: Sequence[Mat]) -> Picture:
    """One panel for each Mat. A large one shows its start."""
    require(
        0 < len(mats) <= 8 and all(isinstance(mat, Mat) for mat in mats),
        "heatmap draws a list only if it holds 1 to 8 Mats.",
    )
    cells = [occupants(mat.layout, _COLUMNS * _ROWS) for mat in mats]
    rows = [-(-len(each) // _COLUMNS) for each in cells]
    height = sum(rows) * _ROW_HEIGHT + len(mats) * _MARGIN + 0.4
    figure = Picture(figsize=(10, height), layout="constrained")
    panels = figure.subplots(len(mats), height_ratios=rows, squeeze=False)[:, 0]
    for axes, mat, each, count in zip(panels, mats, cells, rows, strict=True):
        _draw(axes, mat, each, count)
    handles = [Patch(facecolor=_HUES[0], label="element: a colour for each outermost index")]
    handles += [Patch(label=name, edgecolor="grey", **look) for name, look in _FILLERS.values()]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    return figure


def _draw(axes: Any, mat: Mat, cells: Array, rows: int) -> None:
    layout, itemsize = mat.layout, mat.dtype.itemsize
    corners = [(place % _COLUMNS, place // _COLUMNS) for place in range(len(cells))]
    for (x, y), index in zip(corners, cells, strict=True):
        if index < 0:
            axes.add_patch(Rectangle((x, y), 1, 1, edgecolor="grey", lw=0.3, **_FILLERS[index][1]))
            continue
        colour = _HUES[index // layout.size % len(_HUES)]
        axes.add_patch(Rectangle((x, y), 1, 1, facecolor=colour, edgecolor="grey", lw=0.3))
        label = ",".join(map(str, np.unravel_index(index, mat.shape)))
        size = 8.5 if len(label) < 8 else 6.5
        axes.text(x + 0.5, y + 0.5, label, ha="center", va="center", size=size, in_layout=False)
    if layout.pack > 1:
        packs = [Rectangle(corner, layout.pack, 1) for corner in corners[:: layout.pack]]
        axes.add_collection(PatchCollection(packs, facecolor="none", edgecolor="black", lw=1.3))
    shown = len(cells) * itemsize
    extent = f"{shown:,}" if shown == layout.nbytes else f"the first {shown:,} of {layout.nbytes:,}"
    axes.set_title(
        f"{mat.shape} {mat.dtype}: elempack {mat.elempack}, elemsize {mat.elemsize},"
        f" cstep {mat.cstep}, {extent} bytes. Cells say {','.join(axis_names(mat.dims))}.",
        loc="left",
        fontsize=10,
    )
    axes.set(xlim=(0, _COLUMNS), ylim=(rows, 0), xlabel="+ bytes", ylabel="address")
    axes.set_xticks(range(0, _COLUMNS + 1, 4), range(0, (_COLUMNS + 1) * itemsize, 4 * itemsize))
    axes.set_yticks(np.arange(rows) + 0.5, np.arange(rows) * _COLUMNS * itemsize)
    axes.spines[:].set_visible(False)
