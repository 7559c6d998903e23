"""The forms in which people have a model's inputs."""

import json

import numpy as np
import pytest

import workbench as wb
from workbench.cli import main

TWO = ("Input a 0 1 a", "Input b 0 1 b", "BinaryOp sub 2 1 a b y 0=1")


@pytest.mark.parametrize("backend", ["reference", "ncnn"])
def test_an_ncnn_model_takes_a_batch_of_one(small, x, backend):
    if backend == "ncnn":
        pytest.importorskip("ncnn")
    batched, plain = (wb.run_model(small, each, backend)["out"] for each in (x[None], x))
    np.testing.assert_array_equal(batched, plain, strict=True)


@pytest.mark.parametrize(
    ("hint", "shape"),
    [("0=224 1=224 2=3", (3, 12, 12)), ("0=12 1=12 11=3 2=1", (1, 3, 12, 12))],
)
def test_the_input_line_tells_a_batch_from_a_depth(written, x, hint, shape):
    model = written(f"Input x 0 1 x {hint}", "ReLU relu 1 1 x y")
    assert wb.run_model(model, x[None])["y"].shape == shape


def test_a_batch_of_one_that_does_not_fit_is_told_why(small):
    with pytest.raises(wb.WorkbenchError, match=r"InnerProduct 'fc'.*\(1, 3, 14, 12\)"):
        wb.run_model(small, np.zeros((1, 3, 14, 12)))


def test_an_archive_feeds_inputs_by_name(written, x, tmp_path):
    np.savez(tmp_path / "in.npz", b=x, a=3 * x, label=x[0])
    np.savez(tmp_path / "one.npz", a=x)
    model = written(*TWO)
    for inputs in (tmp_path / "in.npz", {"a": tmp_path / "in.npz", "b": tmp_path / "one.npz"}):
        np.testing.assert_allclose(wb.run_model(model, inputs)["y"], 2 * x, 1e-6)
    with pytest.raises(wb.WorkbenchError, match="key 'b'"):
        wb.run_model(model, tmp_path / "one.npz")


def test_the_command_takes_archives(written, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    written(*TWO)
    np.savez("in.npz", a=[5.0], b=[2.0], other=[9.0])
    np.save("b.npy", [1.0])
    command = ["trace", "net.param"]
    for inputs, y in [(["in.npz"], 3), (["a=in.npz", "b=b.npy", "--key", "other"], 8)]:
        assert main([*command, *inputs, "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["layers"][-1]["high"] == y
    for inputs in (["in.npz"], ["a=b.npy", "b=b.npy"]):
        assert main([*command, *inputs, "--key", "other"]) == 2
        assert "--key is for" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["net.pt", "net.safetensors", "net.tflite"])
def test_another_kind_of_model_is_refused_by_name(name):
    with pytest.raises(wb.WorkbenchError, match="not read as a model"):
        wb.load_model(name)
