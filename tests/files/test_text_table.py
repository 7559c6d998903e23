"""Tables and nested lists, as pandas, numpy and PyTorch really write them."""

import json
from itertools import product

import numpy as np
import pandas as pd
import pytest

import workbench as wb

TABLE = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)
HEADERS = [True, False, ["a", "conv 1", "出力"]]


def read(folder, name, text, *arguments, **keywords):
    (folder / name).write_text(text, "utf-8")
    return wb.read_tensor(folder / name, *arguments, **keywords)


@pytest.mark.parametrize(("name", "sep"), [("x.csv", ","), ("x.csv", ";"), ("x.tsv", "\t")])
@pytest.mark.parametrize(("header", "index"), list(product(HEADERS, [True, False])))
def test_what_pandas_writes(tmp_path, name, sep, header, index):
    text = pd.DataFrame(TABLE).to_csv(sep=sep, header=header, index=index)
    np.testing.assert_array_equal(read(tmp_path, name, text, TABLE.shape), TABLE)
    if index and not header:
        with pytest.raises(wb.WorkbenchError, match="data or an index"):
            read(tmp_path, name, text)
    else:
        np.testing.assert_array_equal(read(tmp_path, name, text), TABLE)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("x.txt", pd.DataFrame(TABLE).to_string(float_format="%.9g")),
        ("x.csv", "\ufeffsep=;\r\n" + pd.DataFrame(TABLE).to_csv(sep=";", lineterminator="\r\n")),
        ("x.csv", pd.DataFrame(TABLE, range(7, 47, 2)).to_csv()),
        ("x.csv", pd.DataFrame(TABLE, columns=list("abc")).to_csv(quoting=2)),
        ("x.csv", pd.DataFrame(TABLE, columns=list("abc")).to_csv(index_label=False)),
    ],
    ids=range(5),
)
def test_other_labelled_tables(tmp_path, name, text):
    np.testing.assert_array_equal(read(tmp_path, name, text), TABLE)


@pytest.mark.parametrize("hole", [(1, 0), (1, 1), (1, -1), 0, 1, -1, (slice(None), -1)])
def test_labels_never_stand_in_for_missing_values(tmp_path, hole):
    """pandas writes a NaN as nothing, so a header of 3 and 3 NaN leave the count as it was."""
    x = TABLE[:3].copy()
    x[hole] = np.nan
    for header, index, sep in product(HEADERS, [True, False], ",\t"):
        form = {"header": header, "index": index, "sep": sep}
        with pytest.raises(wb.WorkbenchError):
            read(tmp_path, "x.csv", pd.DataFrame(x).to_csv(**form), x.shape)
        text = pd.DataFrame(x).to_csv(**form, na_rep="nan")
        np.testing.assert_array_equal(read(tmp_path, "x.csv", text, x.shape), x, text)


@pytest.mark.parametrize(
    ("text", "message", "expected"),
    [
        ("0,1,2\n7,3,9\n4,4,1\n", "data or a header", [[7, 3, 9], [4, 4, 1]]),
        ("0,1,2\n7,3,9\n4,4,1\n", "data or a header", [[0, 1, 2], [7, 3, 9], [4, 4, 1]]),
        ("0\n1.5\n2.5\n", "data or a header", [1.5, 2.5]),
        ("i,value\n0,1.5\n1,2.5\n", "data or an index", [1.5, 2.5]),
    ],
)
def test_a_shape_settles_what_the_text_leaves_open(tmp_path, text, message, expected):
    with pytest.raises(wb.WorkbenchError, match=message):
        read(tmp_path, "x.csv", text)
    assert read(tmp_path, "x.csv", text, np.shape(expected)).tolist() == expected


def test_data_that_counts_up_is_data(tmp_path):
    assert read(tmp_path, "x.csv", "0,1,2\n3,4,5\n").tolist() == [[0, 1, 2], [3, 4, 5]]
    assert read(tmp_path, "x.csv", "0,1,2,\n3,4,5,\n6,\n", (7,)).tolist() == list(range(7))
    assert read(tmp_path, "x.csv", "0\n1.5\n2.5\n", (3,)).tolist() == [0, 1.5, 2.5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("NA,NA\n1.5,2.5", "line 1 has 'NA'"),
        ("True,False\n1.5,2.5", "line 1 has 'True'"),
        ("about 1.5\n2.5", "line 1 has 'about'"),
        ("My results\n1.5,2.5", "line 2 has 2 values, and line 1 has 1 names"),
        ("Results,,\n,,\na,b,c\n1.5,2.5,3.5", "line 1 has 'Results'.*start it with #"),
        ("a,b\n", "no numbers"),
        ("1.5,2.5\n3.5,\n5.5,6.5", "line 2 has 1 values.*Write nan"),
    ],
)
def test_what_is_no_header_is_refused(tmp_path, text, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        read(tmp_path, "x.csv", text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("x.csv", pd.DataFrame(TABLE).to_csv()),
        ("x.txt", pd.DataFrame(TABLE).to_csv(sep=" ", header=False, index=False)),
        ("x.txt", str(TABLE.tolist())),
    ],
    ids=range(3),
)
def test_a_table_is_not_reshaped_against_its_axes(tmp_path, name, text):
    with pytest.raises(wb.WorkbenchError, match=r'shape \(20, 3\).*layout="NHWC" would fit'):
        read(tmp_path, name, text, (3, 20))
    np.testing.assert_array_equal(read(tmp_path, name, text, (3, 20), layout="NHWC"), TABLE.T)
    np.testing.assert_array_equal(read(tmp_path, name, text, (4, 5, 3)), TABLE.reshape(4, 5, 3))


def test_lines_may_wrap_anywhere(tmp_path):
    text = "\n".join(" ".join(map(str, row)) for row in TABLE.reshape(6, 10))
    np.testing.assert_array_equal(read(tmp_path, "x.txt", text, (20, 3)), TABLE)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "int64"])
@pytest.mark.parametrize(
    "printer",
    [
        lambda x: str(list(x)),
        lambda x: str([[list(row) for row in plane] for plane in x]),
        lambda x: json.dumps(x.tolist(), indent=1),
        repr,
    ],
    ids=range(4),
)
def test_brackets_give_the_shape(tmp_path, dtype, printer):
    x = (np.arange(24).reshape(2, 3, 4) * 1.5 - 7).astype(dtype)
    np.testing.assert_array_equal(read(tmp_path, "x.txt", printer(x)), x)
    np.testing.assert_array_equal(read(tmp_path, "x.txt", str(list(x.ravel()))), x.ravel())


@pytest.mark.parametrize(
    ("text", "message"),
    [("[[1.5, 2.5], [3.5", "never closed"), ("2.5]", "not open"), ("[0] 1.5", "more brackets")],
)
def test_a_cut_or_indexed_list_is_refused(tmp_path, text, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        read(tmp_path, "x.txt", text)
