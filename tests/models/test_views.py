import json
import re

import numpy as np
import pytest

import workbench as wb
from workbench.cli import main

AWKWARD = "<img/src=x>$\\bad{$'\"&"


def test_a_click_on_a_layer_opens_its_channels(small, x):
    explorer = wb.explore(wb.trace(small, x, precision="bf16s"))
    before, panels = explorer.detail.value, explorer.panels
    across, up = panels.axes[1].transData.transform((7, 0.5))
    explorer.pointed({"type": "click", "dataX": across, "dataY": panels.figure.bbox.height - up})
    assert explorer.row.name == "pool"
    assert explorer.detail.value != before


def test_one_bad_element_survives_reduction(written):
    model = written("Input x 0 1 x", "ReLU r 1 1 x y")
    x = np.ones((300, 70, 40))
    x[299, 69, 39] = 1.001
    maps = wb.trace(model, x, precision="bf16s")["r"].own
    assert maps.worst == (299,)
    for each in (maps.channels, maps.overview, maps.plane):
        assert list(np.flatnonzero(each)) == [each.size - 1]


@pytest.mark.parametrize("value", [0, 1e5, np.nan])
def test_any_values_and_names_can_be_drawn(written, value):
    model = written("Input x 0 1 x", f"ReLU {AWKWARD} 1 1 x y")
    trace = wb.trace(model, np.array([value] * 3 + [0]))
    explorer = wb.explore(trace)
    explorer.layer.value = AWKWARD
    assert explorer.row.name == AWKWARD
    assert "<img" not in explorer.text.value + trace._repr_html_()


def test_the_commands_write_json_html_and_a_model(written, x, tmp_path, capsys):
    written("Input x 0 1 x", f"Convolution {AWKWARD} 1 1 x a 0=8 1=3 6=216", "ReLU r 1 1 a y")
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "big.npy", x * 1e5)
    common = [str(tmp_path / "net.param"), f"x={tmp_path / 'x.npy'}", "--seed", "0", "--json"]
    page, saved = tmp_path / "page.html", tmp_path / "out.param"
    assert main(["trace", *common, "--html", str(page)]) == 0
    assert [row["name"] for row in json.loads(capsys.readouterr().out)["layers"]] == [
        "x",
        AWKWARD,
        "r",
    ]
    assert "<img/src" not in page.read_text()
    assert "&lt;img/src" in page.read_text()
    assert (
        main(["plan", *common, "--target", "3e-4", "--save", str(saved), "--html", str(page)]) == 0
    )
    assert json.loads(capsys.readouterr().out)["keep"] == [AWKWARD]
    assert wb.load_model(saved).node(AWKWARD).mask == 23
    assert main(["plan", *common, "--target", "0"]) == 1
    assert main(["trace", common[0], str(tmp_path / "big.npy"), "--seed", "0"]) == 1
    assert main(["trace", *common[:2]]) == 2
    assert "seed=0" in capsys.readouterr().err


def test_a_model_is_never_saved_over_its_own_files(written, tmp_path):
    model = written("Input x 0 1 x", "Convolution c 1 1 x y 0=8 1=3 6=216")
    (tmp_path / "net.bin").write_bytes(b"trained")
    with pytest.raises(wb.WorkbenchError, match="belongs to the model"):
        wb.save_model(model, tmp_path / "net.param")
    assert (tmp_path / "net.bin").read_bytes() == b"trained"


def test_a_model_on_which_nothing_ran_is_a_failure_and_not_bad_input(written, x, tmp_path, capsys):
    written("Input x 0 1 x", "ReLU r 1 1 x y")
    np.save(tmp_path / "x.npy", x)
    rest = [
        str(tmp_path / "net.param"),
        str(tmp_path / "x.npy"),
        "--backend",
        "ncnn-vulkan",
        "--pack",
        "1",
    ]
    assert [main([command, *rest]) for command in ("trace", "plan")] == [1, 1]
    assert "ncnn" in capsys.readouterr().err


@pytest.mark.parametrize("measure", [wb.trace, wb.plan])
def test_an_input_of_nothing_but_nan_is_not_reported_as_free_of_error(written, measure):
    with pytest.raises(wb.WorkbenchError, match="all NaN"):
        measure(written("Input x 0 1 x", "ReLU r 1 1 x y"), np.full(4, np.nan))


def test_a_notebook_can_write_the_page(written, x, tmp_path):
    trace, page = wb.trace(written("Input x 0 1 x", "ReLU r 1 1 x y"), x), tmp_path / "page.html"
    page.write_text("mine")
    with pytest.raises(wb.WorkbenchError, match="report of ours"):
        wb.save_page(trace, page)
    page.unlink()
    wb.save_page(trace, page)
    assert page.read_text().index("<th>own error") < page.read_text().index("<th>layer")
    assert re.findall("<dt>(.*?)<", page.read_text()) == [
        "own error",
        "accumulated",
        "effect",
        "fp16s",
    ]
