import numpy as np
import pytest
from matplotlib.colors import to_rgba

import workbench as wb
from workbench.views.figures import METRICS, SPECIAL_COLOURS
from workbench.views.page import sweep_sections, write_page

CASE = wb.case("TanH", (8, 3, 4, 5))


def spoilt(value):
    (y,) = wb.run(CASE, "reference")
    y[5, 2, 1, 3] = value
    return wb.judge(CASE, y, pack=4)


def tiles(figure):
    return np.asarray(figure.axes[0].images[0].get_array())


def test_rounding_is_blue_and_a_fault_is_not():
    colours = tiles(wb.heatmap(spoilt(7)))
    is_warm = colours[..., 0] > colours[..., 2]
    assert np.argwhere(is_warm).tolist() == [[5, 2]]


@pytest.mark.parametrize(("value", "name"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_special_values_have_colours_of_their_own(value, name):
    np.testing.assert_allclose(
        tiles(wb.heatmap(spoilt(value)))[5, 2], to_rgba(SPECIAL_COLOURS[name])
    )


@pytest.mark.parametrize(
    ("shape", "metric"),
    list(zip([(1,), (300,), (5, 99), (3, 1, 70), (2, 3, 4, 5)], METRICS, strict=True)),
)
def test_every_rank_and_metric_draws_with_labels(shape, metric):
    report = wb.check(
        wb.case("TanH", shape, data="special"), "reference", pack=4, precision="fp16s"
    )
    figure = wb.heatmap(report, metric=metric)
    assert figure.png().startswith(b"\x89PNG")
    panels = [axes for axes in figure.axes[:4] if axes.get_visible()]
    assert len(panels) == 3 + (len(shape) > 1)  # a vector has no planes
    assert all(axes.get_xlabel() and axes.get_ylabel() for axes in panels)


def test_the_heatmap_marks_what_the_finding_names():
    case = wb.case("TanH", (16, 4, 5))
    (y,) = wb.run(case, "reference")
    y[3::4] = 9
    (marks,) = wb.heatmap(wb.judge(case, y, pack=4)).axes[0].lines
    assert list(marks.get_ydata()) == [3, 7, 11, 15]


def test_a_sweep_plots_error_against_time():
    figure = wb.heatmap(wb.sweep(CASE, "reference", precision=["fp16s", "bf16s"]), metric="time")
    half, brain = (line.get_ydata()[0] for line in figure.axes[0].lines)
    assert 4 * half < brain < 16 * half


def test_names_stay_text(tmp_path):
    name = "<script>$x^$</script>"
    case = wb.case(name, (4,), reference=np.sin)
    sweep = wb.sweep(
        case, wb.backend(lambda case, options: case.inputs[0], name=name, isolate=False)
    )
    write_page(tmp_path / "page.html", name, sweep_sections(sweep, name))
    for text in ((tmp_path / "page.html").read_text(), sweep._repr_html_(), sweep[0]._repr_html_()):
        assert "<script>" not in text
        assert "&lt;script&gt;" in text


def wrong_at_pack_8(case, options):
    return wb.run(case, "reference", **vars(options))[0] + (options.pack == 8)


@pytest.fixture
def explorer():
    return wb.explore(CASE, wb.backend(wrong_at_pack_8, isolate=False))


def test_a_cell_opens_its_heatmap(explorer):
    before = explorer.view.image.value
    assert [explorer.cells[pack, "fp32"].description for pack in (1, 4, 8)] == [
        "pass",
        "pass",
        "fail",
    ]
    explorer.cells[8, "bf16s"].click()
    assert (explorer.pack.value, explorer.precision.value, explorer.report.verdict) == (
        8,
        "bf16s",
        "fail",
    )
    assert explorer.view.image.value != before


def test_the_controls_make_a_new_case(explorer):
    explorer.layer.value = "Pooling"
    explorer.shape.value = "4x6x6"
    explorer.params.value = "kernel_w=2, stride_w=2"
    explorer.data.value = "ramp"
    assert (
        repr(explorer.report.case)
        == 'wb.case("Pooling", (4, 6, 6), kernel_w=2, stride_w=2, data="ramp")'
    )


@pytest.mark.parametrize(
    ("control", "text"), [("shape", "8, <b>"), ("params", "slope=1"), ("params", "print(1)")]
)
def test_a_bad_value_shows_a_message_and_no_verdict(explorer, control, text):
    good = getattr(explorer, control).value
    getattr(explorer, control).value = text
    for pack in (1, 4):  # another control must not bring the old case back
        explorer.pack.value = pack
        assert "alert" in explorer.message.value and "<b>" not in explorer.message.value
        assert explorer.report is None and not explorer.view.text.value
        assert {each.description for each in explorer.cells.values()} == {"…"}
    assert getattr(explorer, control).value == text
    getattr(explorer, control).value = good
    assert (explorer.report.options.pack, explorer.message.value) == (4, "")


def test_an_interrupt_leaves_no_old_verdict():
    def kernel(case, options):
        if case.input_shapes == ((4,),):
            raise KeyboardInterrupt
        return np.tanh(case.inputs[0])

    explorer = wb.explore(wb.check(CASE, wb.backend(kernel, isolate=False)))
    with pytest.raises(KeyboardInterrupt):
        explorer.shape.value = "4"
    assert explorer.report is None and "Interrupted" in explorer.message.value
    assert {each.description for each in explorer.cells.values()} == {"…"}


def test_the_list_of_cases_names_only_the_case_on_show():
    own = wb.case("Mine", (4,), reference=np.sin)
    explorer = wb.explore(wb.sweep([CASE, own], "reference"))
    explorer.layer.value = "Mine"
    explorer.layer.value = "TanH"
    assert explorer.variant.value is None
    explorer.layer.value = "Mine"
    assert explorer.variant.value[0] is explorer.report.case is own


def test_pointing_reads_an_element_of_the_picture_on_show():
    view = wb.explore(spoilt(7)).view
    x, y = view.panels.plane.transData.transform((3, 1))
    place = {"dataX": x, "dataY": view.panels.figure.bbox.height - y}
    for leave in (
        lambda: view.pointed({"type": "mouseleave", **place}),
        lambda: setattr(view.channel, "value", 2),
    ):
        view.pointed({"type": "mousemove", **place})
        assert "c=5 d=2 h=1 w=3: expected" in view.readout.value
        assert "actual 7, budget" in view.readout.value
        leave()
        assert "expected" not in view.readout.value
    assert view.panels.plane.get_title() == "Plane c=2 d=2"


def test_a_sweep_without_times_says_so():
    with pytest.raises(wb.WorkbenchError, match="both a time and an error"):
        wb.heatmap(wb.sweep(wb.case("ReLU", (4,)), "reference", precision="int8"), metric="time")
