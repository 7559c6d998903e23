"""Every word in a picture can be read: it is inside the edges, in a font that has its letters."""

import numpy as np
import pytest
from matplotlib.text import Text

import workbench as wb
from workbench.views.figures import METRICS

pytestmark = pytest.mark.filterwarnings("error")
full = pytest.mark.full
NAME = "卷积_层\t한글😀"


def clipped(figure, monkeypatch):
    drawn, draw = {}, Text.draw

    def noted(label, renderer):
        draw(label, renderer)
        if label.get_visible() and label.get_text():
            drawn[label] = label.get_window_extent(renderer).padded(-1)

    with monkeypatch.context() as patch:
        patch.setattr(Text, "draw", noted)
        figure.png()
    assert drawn
    return [
        label.get_text()
        for label, box in drawn.items()
        if not all(figure.bbox.contains(*corner) for corner in box.corners())
    ]


def sweep(name="mine", scale=1.0, **options):
    case = wb.case(name, np.linspace(-scale, scale, 96).reshape(8, 3, 4), reference=lambda x: x * 3)
    kernel = wb.backend(lambda case, _: case.inputs[0] * 3.000123, name=name, isolate=False)
    return wb.sweep(case, kernel, keep="all", **options)


@pytest.mark.parametrize(
    ("metric", "scale"),
    [
        ("signed", 1e-9),
        *(pytest.param(metric, scale, marks=full) for metric in METRICS for scale in (1e-4, 1e9)),
    ],
)
def test_no_label_is_clipped(metric, scale, monkeypatch):
    small = sweep(scale=scale)
    for result in (small[0], small, sweep(scale=scale, pack=[1, 4], precision=["fp32", "bf16s"])):
        assert clipped(wb.heatmap(result, metric=metric), monkeypatch) == []


@pytest.mark.parametrize("scale", [7.7, pytest.param(1e9, marks=full)])
def test_long_numbers_push_no_label_onto_a_map(scale):
    view = wb.explore(sweep(scale=scale)[0]).view
    view.metric.value = "signed"
    right = view.panels.plane.bbox.x1
    for axes in (view.panels.lanes, view.panels.points):
        assert axes.yaxis.label.get_window_extent().x0 > right


@pytest.mark.parametrize("name", [NAME, pytest.param(NAME * 9, marks=full)], ids=["short", "long"])
def test_any_name_is_drawn_without_a_warning(name, monkeypatch, tmp_path):
    result = sweep(name)
    for figure in (wb.heatmap(result[0]), wb.heatmap(result), wb.heatmap(result, metric="time")):
        assert clipped(figure, monkeypatch) == []
    wb.heatmap(result[0]).savefig(tmp_path / "report.svg", bbox_inches="tight")


@full
def test_a_models_pictures_take_any_name(monkeypatch, tmp_path):
    name = NAME.replace("\t", "") * 3
    lines = f"7767517\n2 2\nInput x 0 1 x\nConvolution {name} 1 1 x y 0=8 1=3 6=216\n"
    (tmp_path / "模型.param").write_text(lines, "utf-8")
    model = wb.load_model(tmp_path / "模型.param", seed=0)
    x = np.random.default_rng(0).normal(size=(3, 9, 9))
    trace, plan = wb.trace(model, x), wb.plan(model, x, target=1e-5)
    for figure in (
        wb.heatmap(trace),
        wb.heatmap(trace, metric="accumulated"),
        wb.heatmap(trace, layer=name),
        wb.heatmap(plan),
        wb.heatmap(wb.Mat.from_array(x, pack=1)),
    ):
        assert clipped(figure, monkeypatch) == []


def test_a_letter_is_taken_from_another_font_or_else_spelled_out():
    figure = wb.heatmap(sweep("\u210a\ue123")[0])
    figure.png()
    assert "\u210a\\ue123" in figure.texts[0].get_text()
    assert len(figure.texts[0].get_fontfamily()) > 1
