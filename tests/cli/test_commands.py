import json
import re

import numpy as np
import pytest

import workbench as wb
from workbench.cli import main

QUICK = ["--backend", "reference", "--pack", "4", "--precision", "fp16s"]


def test_a_sweep_prints_its_table_or_json(capsys, tmp_path):
    assert main(["sweep", "Softmax", *QUICK, "--html", str(tmp_path / "it.html")]) == 0
    assert "reference  4     pass" in capsys.readouterr().out
    page = (tmp_path / "it.html").read_text()
    assert "data:image/png;base64" in page and "http" not in page.split("base64")[0]
    assert (
        main(["sweep", "Convolution c 1 1 a b 0=4 1=3 6=72", "--shape", "2x5x5", *QUICK, "--json"])
        == 0
    )
    (cell,) = json.loads(capsys.readouterr().out)["cells"]
    assert (cell["layer"], cell["verdict"], cell["ran_pack"]) == ("Convolution", "pass", 4)


def test_a_warning_fails_only_with_strict():
    overflows = [
        "sweep",
        "Convolution",
        "--shape",
        "1024,3,3",
        "--params",
        "num_output=64, kernel_w=3",
        "--data",
        "offset",
        *QUICK,
    ]
    assert (main(overflows), main([*overflows, "--strict"])) == (0, 1)


def test_nothing_ran_is_a_failure(capsys):
    assert main(["sweep", "ReLU", "--backend", "opencl", "--device", "no such device"]) == 1
    assert "Nothing ran" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["sweep", "Relu"], "Did you mean 'ReLU'"),
        (["sweep", "ReLU", "--shape", "a,b"], "whole numbers"),
        (["sweep", "ReLU", "--shape", "4", "--params", "slope"], "name=value"),
        (["sweep", "ReLU", "--shape", "4", "--threads", "0"], "threads=0"),
        (["compare", "missing.npy", "missing.npy"], "missing.npy"),
        (["audit", "ncnn", "--layer", "Nope"], "Nope"),
    ],
)
def test_bad_input_is_a_message(arguments, words, capsys):
    assert main(arguments) == 2
    assert words in capsys.readouterr().err


def test_compare_reads_a_device_dump(tmp_path, capsys):
    x = wb.case("ReLU", (3, 4, 5)).inputs[0]
    np.save(tmp_path / "expected.npy", x)
    wb.convert_layout(x[None], "NCHW", "NC4HW4").astype(np.float16).tofile(tmp_path / "phone.bin")
    arguments = [
        "compare",
        str(tmp_path / "expected.npy"),
        str(tmp_path / "phone.bin"),
        "--dtype",
        "float16",
        "--layout",
        "NC4HW4",
    ]
    assert main(arguments) == 0
    assert main([*arguments, "--epsilon", "1e-5"]) == 1
    assert "Worst at c=" in capsys.readouterr().out


def test_devices(capsys):
    assert main(["devices", "--json"]) == 0
    assert [row["backend"] for row in json.loads(capsys.readouterr().out)][:2] == [
        "reference",
        "numba",
    ]


def test_notebooks_are_copied_and_never_overwritten(tmp_path):
    assert main(["notebooks", str(tmp_path / "mine")]) == 0
    (tmp_path / "mine" / "01_tour.ipynb").write_text("edited")
    assert main(["notebooks", str(tmp_path / "mine")]) == 2
    assert (tmp_path / "mine" / "01_tour.ipynb").read_text() == "edited"


def test_every_link_in_the_copy_leads_to_a_file_inside_it(tmp_path):
    assert main(["notebooks", str(tmp_path)]) == 0
    targets = {
        (page.parent / link).resolve()
        for page in [*tmp_path.glob("*.ipynb"), *tmp_path.rglob("*.md")]
        for link in re.findall(r"\]\((?!https:)([\w./-]+\.\w+)[#)]", page.read_text("utf-8"))
    }
    assert {each.suffix for each in targets} >= {".md", ".ipynb", ".png"}
    assert targets <= set(tmp_path.rglob("*"))


@pytest.mark.full
def test_the_demo(tmp_path, capsys):
    assert main(["demo", "--html", str(tmp_path / "demo.html")]) == 0
    assert "lane: every bad element has c mod 8 = 7" in capsys.readouterr().out
    assert (tmp_path / "demo.html").read_text().count("<img") == 4


def test_compare_reads_archives_by_key(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    x = wb.case("ReLU", (3, 4, 5)).inputs[0]
    np.savez("a.npz", x)
    np.savez_compressed("b.npz", x)
    np.savez("both.npz", same=x, other=x + 1)
    np.save("x.npy", x)
    for arguments, status, words in [
        ("a.npz b.npz", 0, "PASS"),
        ("x.npy both.npz --key same", 0, "PASS"),
        ("both.npz x.npy --key other", 1, "FAIL"),
        ("both.npz both.npz --key same --key other", 1, "FAIL"),
        ("a.npz both.npz", 2, "'same', 'other'"),
        ("x.npy x.npy --key same", 2, "a key is for"),
    ]:
        assert main(["compare", *arguments.split()]) == status, arguments
        assert words in "".join(capsys.readouterr())
