import struct
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from workbench.files.ncnn_param import Line, format_line, parse_line

PARAM = """7767517
3 3
Input data 0 1 data 0=5 1=5 2=1
Convolution conv 1 1 data a 0=3 1=1 5=1 6=3 9=2 -23310=1,0.25
ReLU relu 1 1 a out
"""
WEIGHTS, BIAS = np.array([0.5, -2, 3], np.float32), np.array([1, 2, 3], np.float32)
BIN = bytes(4) + WEIGHTS.tobytes() + BIAS.tobytes()
X = np.linspace(-1, 1, 25, dtype=np.float32).reshape(1, 5, 5)
EXPECTED = np.maximum(X * WEIGHTS[:, None, None] + BIAS[:, None, None], 0)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def load(folder, param=PARAM, weights=BIN, **keywords):
    (folder / "net.param").write_bytes(param if isinstance(param, bytes) else param.encode())
    (folder / "net.bin").write_bytes(weights)
    return wb.load_model(folder / "net.param", **keywords)


@pytest.mark.parametrize(
    "stored",
    [
        bytes(4) + WEIGHTS.tobytes(),
        struct.pack("<I", 0x0002C056) + WEIGHTS.tobytes(),
        struct.pack("<I", 0x01306B47) + WEIGHTS.astype(np.float16).tobytes() + bytes(2),
        struct.pack("<I", 1) + np.resize(WEIGHTS[::-1], 256).tobytes() + bytes([2, 1, 0, 0]),
    ],
    ids=["fp32", "tagged fp32", "fp16", "table"],
)
@pytest.mark.parametrize("backend", ["reference", "ncnn"])
def test_every_weight_tag(tmp_path, stored, backend):
    model = load(tmp_path, weights=stored + BIAS.tobytes())
    np.testing.assert_allclose(wb.run_model(model, X, backend)["out"], EXPECTED, atol=1e-6)


@pytest.mark.parametrize(
    "stored", [bytes(4) + WEIGHTS.tobytes(), struct.pack("<I4b", 0x000D4B38, 13, -50, 75, 0)]
)
def test_int8_weights_are_stored_or_quantised_on_load(tmp_path, stored):
    scales = np.array([25, 25, 25, 127], np.float32).tobytes()
    model = load(tmp_path, PARAM.replace("6=3", "6=3 8=2"), stored + BIAS.tobytes() + scales)
    assert list(model.node("conv").weights["weight_data"].ravel()) == [13, -50, 75]
    np.testing.assert_allclose(
        wb.run_model(model, X)["out"], wb.run_model(model, X, "ncnn")["out"], atol=1e-5
    )


@pytest.mark.parametrize(
    "text",
    [
        PARAM.replace("\n", "\r\n"),
        PARAM.replace("\n", "\r"),
        "\ufeff" + PARAM,
        PARAM.replace(" ", "\t"),
        "\n" + PARAM.replace("\n", " \n\n\t\n"),
        PARAM.rstrip(),
        PARAM.replace("-23310=1,0.25", "10=0.25,"),
        PARAM.replace("3 3", "3 9"),
        PARAM.replace("ReLU relu", "ReLU conv"),
    ],
)
def test_a_param_as_people_save_it(tmp_path, text):
    np.testing.assert_allclose(wb.run_model(load(tmp_path, text), X)["out"], EXPECTED, atol=1e-6)


@pytest.mark.parametrize(
    ("param", "weights", "message"),
    [
        (
            PARAM,
            BIN[:-4],
            r"net.bin: .*net.param, line 4, Convolution 'conv': bias_data needs 12 bytes.*truncated",
        ),
        (PARAM, BIN + bytes(8), "net.bin: 8 bytes are left over"),
        (PARAM, struct.pack("<I", 0x000D4B38) + bytes(16), "line 4.*stored as int8"),
        (PARAM.replace("3 3", "4 4"), BIN, "net.param, line 2: .*4 layers, but 3"),
        (PARAM.replace("3 3", "2 3"), BIN, "net.param, line 2: .*2 layers, but 3"),
        (PARAM.replace("3 3", "3 2"), BIN, "line 2: .*2 blobs, but the layers make 3"),
        (PARAM.replace("3 3", "2000000000 3"), BIN, "limit of 1 to 100,000"),
        (
            PARAM.replace("ReLU", "Relu"),
            BIN,
            "line 5, Relu 'relu': Unknown layer 'Relu'. Did you mean 'ReLU'",
        ),
        (PARAM.replace("ReLU", "YoloDetectionOutput"), BIN, r"post-processor.*outputs=.*\['a'\]"),
        (
            PARAM.replace("1 1 a out", "1 1 b out"),
            BIN,
            "line 5.*no earlier layer makes its input 'b'",
        ),
        (PARAM.replace("a out", "a data"), BIN, "line 3 already makes"),
        (PARAM.replace("6=3", "6=4"), BIN, "line 4.*weight_data_size=4"),
        (PARAM.replace("6=3", "6=3 29=1"), BIN, "line 4.*no parameter 29"),
        (PARAM.replace("=1,0.25", "=2,0.25"), BIN, "line 4: .*has 2 values, but has 1"),
        (PARAM.replace("7767517\n", ""), BIN, "starts with a line that holds 7767517"),
        (PARAM.encode("utf-16"), BIN, "UTF-16"),
        ("", BIN, "7767517"),
    ],
)
def test_a_bad_file_is_named_with_its_line_and_cause(tmp_path, param, weights, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        load(tmp_path, param, weights)


@pytest.mark.parametrize(("size", "keywords"), [(900_000_000, {}), (2_100_000_000, {"seed": 0})])
def test_a_huge_claim_is_refused_before_memory_is_taken(tmp_path, size, keywords):
    tracemalloc.start()
    with pytest.raises(wb.WorkbenchError, match=r"truncated|over the limit"):
        load(tmp_path, PARAM.replace("6=3", f"6={size}"), **keywords)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e7


def test_seeded_weights_come_only_when_asked_for(tmp_path):
    load(tmp_path)
    (tmp_path / "net.bin").rename(tmp_path / "other.bin")
    with pytest.raises(wb.WorkbenchError, match=r"net.bin: there is no such file.*seed=0"):
        wb.load_model(tmp_path / "net.param")
    assert wb.load_model(tmp_path / "net.param", weights=tmp_path / "other.bin").data == BIN
    a, b, c = (wb.load_model(tmp_path / "net.param", seed=seed).data for seed in (1, 1, 2))
    assert a == b != c


def test_outputs_stop_before_a_post_processor(tmp_path):
    model = load(tmp_path, PARAM.replace("ReLU", "DetectionOutput"), outputs=["a"])
    assert list(wb.run_model(model, X)) == ["a"]


names = st.text(st.characters(categories=("L", "N", "P", "S"), exclude_characters="="), min_size=1)
numbers = st.integers(-(2**31), 2**31 - 1) | st.floats(width=32, allow_nan=False)
strings = st.text(st.characters(categories=("L", "N"), include_characters=" ,=+"))


@seeded
@given(
    names,
    st.lists(names, max_size=3),
    st.dictionaries(st.integers(0, 31), numbers | strings | st.lists(numbers).map(tuple)),
)
def test_a_written_line_reads_back(name, blobs, values):
    line = parse_line(format_line(Line("Noop", name, tuple(blobs), (name,), values)))
    assert (line.name, line.bottoms, line.tops) == (name, tuple(blobs), (name,))
    assert line.values.keys() == values.keys()
    for id, value in values.items():
        assert type(line.values[id]) is type(value)
        assert line.values[id] == (value if isinstance(value, str) else pytest.approx(value, 1e-8))


words = st.sampled_from(
    [
        *PARAM.split(),
        *wb.layer_names(),
        "",
        "\n",
        '"',
        "0=-1",
        "1=0",
        "31=x",
        "6=1e9",
        "0=2147483647",
    ]
)


@seeded
@given(
    st.lists(st.tuples(st.integers(0, 24), words | st.text(max_size=5)), max_size=3),
    st.integers(0, len(BIN)),
)
def test_a_damaged_model_runs_or_is_refused(tmp_path_factory, changes, length):
    parts = PARAM.split(" ")
    for index, word in changes:
        parts[index % len(parts)] = word
    with suppress(wb.WorkbenchError):
        wb.run_model(
            load(tmp_path_factory.getbasetemp(), " ".join(parts), BIN[: length or None]), X
        )


@pytest.mark.parametrize("layer", wb.layer_names())
def test_a_line_without_parameters_runs_or_is_refused(tmp_path, layer):
    with suppress(wb.WorkbenchError):
        wb.run_model(load(tmp_path, f"7767517\n2 2\nInput x 0 1 x\n{layer} y 1 1 x y", seed=0), X)
