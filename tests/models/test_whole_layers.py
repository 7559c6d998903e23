"""The layers that only a model has, against real ncnn."""

import numpy as np
import pytest

import workbench as wb

pytest.importorskip("ncnn")


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def agrees(model, inputs):
    ours, theirs = (wb.run_model(model, inputs, each) for each in ("reference", "ncnn"))
    for name, y in ours.items():
        np.testing.assert_allclose(y, theirs[name].reshape(y.shape), atol=2e-5, rtol=1e-4)
    return ours


@pytest.mark.parametrize("direction", [0, 1, 2])
@pytest.mark.parametrize(("layer", "hidden"), [("GRU", 8), ("LSTM", 8), ("LSTM", 12)])
def test_recurrent_layers(written, layer, hidden, direction):
    ways, states = 1 + (direction == 2), ["h", "c"] if layer == "LSTM" else ["h"]
    settings = f"0=8 1={ways * (2 + len(states)) * hidden * 6} 2={direction}"
    settings += f" 3={hidden}" * (layer == "LSTM")
    embedded = ["Input x 0 1 x", "Embed e 1 1 x a 0=6 1=20 2=1 3=120"]
    words = np.array([3, 19, 0, 25, -1])
    model = written(*embedded, f"{layer} r 1 1 a y {settings}")
    agrees(model, words)
    assert 1e-5 < wb.trace(model, words)["r"].own_error < 2e-3
    blobs = " ".join(["a", *states, "y", *(f"{name}2" for name in states)])
    count = 1 + len(states)
    inputs = [f"Input {name} 0 1 {name}" for name in states]
    given = dict(zip(states, (normal(ways, 8), normal(ways, hidden)), strict=False))
    agrees(
        written(*embedded, *inputs, f"{layer} r {count} {count} {blobs} {settings}"),
        {"x": words, **given},
    )


@pytest.mark.parametrize("more", ["", "7=0 8=1 14=1 15=1"])
def test_an_ssd_head(written, more):
    model = written(
        *(f"Input {name} 0 1 {name}" for name in ("map", "image", "offsets", "scores")),
        "PriorBox p 2 1 map image priors -23300=1,20.0 -23301=1,30.0 -23302=1,2.0 9=-233 10=-233"
        f" 13=0.5 {more}",
        "Softmax s 1 1 scores chances 0=1 1=1",
        "DetectionOutput d 3 1 offsets chances priors y 0=3 1=0.3 2=25 3=30 4=0.3",
    )
    count = 5 * 7 * (3 if more else 4)
    inputs = {"map": normal(1, 5, 7), "image": normal(1, 48, 64)}
    found = agrees(model, inputs | {"offsets": normal(4 * count), "scores": normal(count, 3)})
    assert len(found["y"]) > 10


@pytest.mark.parametrize("mask", ["2.0,1.0,0.0,1.0", "1073741824,1065353216,0,1065353216"])
def test_a_yolo_head(written, mask):
    model = written(
        "Input a 0 1 a",
        "Input b 0 1 b",
        "Yolov3DetectionOutput d 2 1 a b y 0=3 1=2 2=0.4 -23304=6,10.0,14.0,23.0,27.0,37.0,58.0"
        f" -23305=4,{mask} -23306=2,33.6,16.8",
    )
    inputs = {"a": normal(16, 3, 4), "b": normal(16, 6, 8)}
    assert len(agrees(model, inputs)["y"]) > 10
    assert wb.trace(model, inputs)["d"].precision == "fp32"
    with pytest.raises(wb.WorkbenchError, match=r"must each be \(16, h, w\)"):
        wb.run_model(model, inputs | {"a": normal(15, 3, 4)})
