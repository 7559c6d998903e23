"""A trace as a widget: a click on a layer opens its channel heatmaps."""

from collections.abc import Iterator
from typing import Any

import ipywidgets as widgets

from workbench.models.trace import Row, Trace
from workbench.reports.report import preformatted
from workbench.views.along_layers import ERRORS
from workbench.views.controls import PICTURE, STALE, Controls, labelled, on_pointer, paragraph, row
from workbench.views.layer_errors import layer_figure
from workbench.views.still import display_with_still
from workbench.views.trace import TracePanels

_HINT = paragraph("Point at a layer to read it. Click to open its channels.")


class TraceExplorer(Controls):
    """It opens on the first fault or overflow, or else on the largest own error."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace
        labels = [(f"{each.name} ({each.layer})", each.name) for each in trace]
        worst = max(trace, key=lambda each: each.own_error).name
        opened = trace.first_fault or trace.first_overflow or worst
        self.layer = labelled(widgets.Dropdown, "layer", 400, options=labels, value=opened)
        self.metric = labelled(widgets.Dropdown, "heatmap of", 220, options=ERRORS)
        self.image, self.detail = (widgets.Image(format="png", layout=PICTURE) for _ in range(2))
        self.readout, self.text = widgets.HTML(_HINT), widgets.HTML()
        self.children = [
            row(self.layer, self.metric, self.message),
            self.image,
            self.readout,
            self.detail,
            self.text,
        ]
        self._pointer = on_pointer(self.image, self.pointed)
        self.on_change(self.layer, self.metric)
        self._drawn_metric = None
        self.refresh()

    @property
    def row(self) -> Row:
        """The one on show."""
        return self.trace[self.layer.value]

    def __repr__(self) -> str:
        return f"<Explorer: {self.trace.headline}>"

    def _ipython_display_(self) -> None:
        display_with_still(self, [self.image, self.detail])

    def pointed(self, event: dict[str, Any]) -> None:
        is_over = self._drawn_metric and event["type"] != "mouseleave"
        index = self.panels.layer_at(event["dataX"], event["dataY"]) if is_over else None
        self.readout.value = _HINT if index is None else paragraph(self.trace.rows[index].headline)
        if event["type"] == "click":
            with self.updating():
                self.layer.index = self.layer.index if index is None else index
            self.refresh()

    def withdraw(self) -> None:
        self.detail.layout.visibility, self.text.value, self.readout.value = "hidden", "", _HINT
        self.image.add_class(STALE)

    def steps(self) -> Iterator[str]:
        chosen, index, metric = self.row, self.layer.index, self.metric.value
        if metric != self._drawn_metric:
            self._drawn_metric, self.panels = None, TracePanels(self.trace, metric, is_compact=True)
        self.detail.value = layer_figure(chosen, [metric]).png()
        self.image.value = self.panels.mark(index).png()
        self.panels.figure.set_layout_engine("none")  # laid out once, which is most of a drawing
        self._drawn_metric = metric
        yield "Working…"
        text = "\n".join(map(str, filter(None, (chosen, self.trace.reports.get(chosen.name)))))
        self.text.value = f'<div style="line-height: 1.35">{preformatted(text)}</div>'
        self.detail.layout.visibility = None
        self.image.remove_class(STALE)
