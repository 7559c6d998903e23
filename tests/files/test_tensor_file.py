import io
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import workbench as wb
from workbench.files.text_dump import parse_numbers

X = (np.arange(6 * 3 * 5, dtype=np.float32).reshape(6, 3, 5) - 40) / 4
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def read(folder, name, content, *arguments, **keywords):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return wb.read_tensor(folder / name, *arguments, **keywords)


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int8"])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC", "NC4HW4", "NC8HW8"])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_raw_layouts(tmp_path, dtype, layout, batch):
    x = np.broadcast_to(X * 4, batch + X.shape)
    stored = wb.convert_layout(x.reshape(-1, *X.shape), "NCHW", layout).astype(dtype)
    actual = read(tmp_path, "x.bin", stored.tobytes(), x.shape, dtype, layout)
    np.testing.assert_array_equal(actual, x)
    assert actual.dtype == ("int8" if dtype == "int8" else "float32")


@pytest.mark.parametrize("tail", [0, 1])
def test_ncnns_channel_stride(tmp_path, tail):
    stored = np.pad(X.reshape(6, 15), [(0, 0), (0, 1)], constant_values=np.nan).ravel()
    np.testing.assert_array_equal(
        read(tmp_path, "x", stored[: 95 + tail].tobytes(), X.shape, layout="ncnn"), X
    )


def test_ncnns_packs(tmp_path):
    x = np.concatenate([X, X[:2]])
    packs = x.reshape(2, 4, 15).transpose(0, 2, 1).astype(np.float16)
    stored = np.pad(packs, [(0, 0), (0, 1), (0, 0)])  # 15 packs of 8 bytes, aligned to 16 bytes
    np.testing.assert_array_equal(
        read(tmp_path, "x", stored.tobytes(), x.shape, "float16", "ncnn", pack=4), x
    )


@pytest.mark.parametrize(
    ("size", "advice"),
    [
        (180, 'would fit: dtype="float16", layout="NCHW"'),
        (480, 'dtype="float32", layout="NC4HW4"'),
        (384, 'dtype="float32", layout="ncnn"'),
        (420, r"shape=\(7, 3, 5\) would"),
        (7, "No other type or layout"),
    ],
)
def test_a_size_that_does_not_fit_says_which_reading_would(tmp_path, size, advice):
    with pytest.raises(wb.WorkbenchError, match=f"x.bin: it has {size} bytes.*needs 360.*{advice}"):
        read(tmp_path, "x.bin", bytes(size), X.shape)


def test_npy_files(tmp_path):
    for stored in (
        X,
        np.asfortranarray(X),
        X.astype(">f4"),
        X.astype(np.float16),
        X[None],
        X.ravel(),
    ):
        np.testing.assert_array_equal(read(tmp_path, "x.npy", npy(stored), X.shape), X)
    np.testing.assert_array_equal(
        read(tmp_path, "x.npy", npy(X.astype("bfloat16")), dtype="bfloat16"), X
    )
    np.testing.assert_array_equal(
        read(tmp_path, "x.npy", npy(X.transpose(1, 2, 0)), X.shape, layout="NHWC"), X
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (npy(X.transpose(1, 2, 0)), 'layout="NHWC" would fit'),
        (npy(X)[:-4], "truncated"),
        (
            npy(X).replace(b"(6, 3, 5), }" + b" " * 14, b"(99999, 99999, 99999999),}"),
            "header is wrong",
        ),
        (npy(np.array([None])), "not a whole .npy file of numbers"),
        (npy(np.array(["a"])), "real numbers"),
        (npy(np.zeros((0, 3))), "1 or more|not a whole"),
        (b"", "not a whole"),
    ],
    ids=range(7),
)
def test_bad_npy_files(tmp_path, content, message):
    with pytest.raises(wb.WorkbenchError, match=f"x.npy: .*({message})"):
        read(tmp_path, "x.npy", content, X.shape)


ROWS = ["".join(f"{value:f} " for value in row) for row in X.reshape(-1, 5)]


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(ROWS),
        "\ufeff# a blob\r\n" + "\r\n\r\n".join(ROWS).replace(" ", "\t"),
        "\n------------------------\n".join(ROWS),
        "\n".join(ROWS).replace(" ", ","),
        "\n".join(ROWS).replace(" ", ";"),
        "{" + "\n".join(ROWS).replace(" ", "f, ") + "};",
        "\n".join(f"{value:E}" for value in X.flat),
        str(X),
        repr(X),
        str(X.tolist()),
        f"tensor({X.tolist()}, device='cuda:0', grad_fn=<AddBackward0>)",
    ],
    ids=range(11),
)
def test_printed_numbers(tmp_path, text):
    np.testing.assert_array_equal(read(tmp_path, "x.txt", text, X.shape), X)


def test_printed_specials(tmp_path):
    actual = read(tmp_path, "x.txt", "nan -nan(ind) inf -Infinity 1.#INF00 -1.#IND00 1e99")
    np.testing.assert_array_equal(actual, [np.nan, np.nan, np.inf, -np.inf, np.inf, np.nan, np.inf])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 2\nconv1: 3", "line 2 has 'conv1:'"),
        ("[1. 2. ... 9.]", "left values out"),
        ("1,5 2,5", "decimal or thousands commas"),
        ("1,5;2,5", "decimal or thousands commas"),
        ("0,50\n-2,25", "decimal or thousands commas"),
        ("1.5,,2.5", "empty field"),
        (",2.5", "empty field"),
        ("1.5,(2.5)", "minus sign"),
        ("#DIV/0!,2.5", "not a number"),
        ("# nothing", "no numbers"),
        ("1 2".encode("utf-16"), "UTF-16"),
    ],
)
def test_text_that_would_be_misread_is_refused(tmp_path, text, message):
    with pytest.raises(wb.WorkbenchError, match=f"x.txt: .*{message}"):
        read(tmp_path, "x.txt", text)


@seeded
@given(
    st.lists(st.floats(width=32), min_size=1),
    st.sampled_from(["%f", "%g", "%.3e", "%.9g"]),
    st.sampled_from([" ", ", ", "\n", "\t"]),
)
def test_a_printed_value_is_within_its_resolution(values, form, separator):
    printed, values = (
        parse_numbers(separator.join(form % value for value in values)),
        np.array(values),
    )
    finite = np.isfinite(values)
    np.testing.assert_array_equal(printed.values[~finite], values[~finite])
    read = printed.values[finite]
    assert (np.abs(read - values[finite]) <= printed.resolution(read) * 1.001).all()


@seeded
@given(st.text("0123456789.,;eE+-naif()[]# \n") | st.text())
def test_any_text_is_read_or_refused(text):
    with suppress(wb.WorkbenchError):
        assert parse_numbers(text).values.size


def test_an_image_with_mean_and_norm(tmp_path):
    Image.new("RGB", (8, 6), (10, 20, 30)).save(tmp_path / "x.png")
    x = wb.read_tensor(tmp_path / "x.png", (1, 3, 4, 2), mean=[0, 10, 20], norm=0.5, bgr=True)
    np.testing.assert_array_equal(
        x, np.broadcast_to(np.reshape([15, 5, -5], (3, 1, 1)), (1, 3, 4, 2))
    )
    with pytest.raises(wb.WorkbenchError, match="one for each channel"):
        wb.read_tensor(tmp_path / "x.png", mean=[1, 2])
    with pytest.raises(wb.WorkbenchError, match=r"bad\.png"):
        read(tmp_path, "bad.png", b"not a picture")
    with pytest.raises(wb.WorkbenchError, match="are for images"):
        read(tmp_path, "x.npy", npy(X), mean=1)
