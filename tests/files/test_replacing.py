"""Nothing that we write may cost the user a file."""

import os
import stat
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from workbench.cli import main

PARAM = "7767517\n2 2\nInput x 0 1 x\nConvolution conv 1 1 x y 0=4 1=3 6=108\n"
X = np.random.default_rng(0).normal(size=(3, 8, 8)).astype(np.float32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.param").write_text(PARAM)
    np.save("x.npy", X)


def contents():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def save_result(path):
    wb.save(wb.case("ReLU", (2,)), path)


def save_report(path):
    if main(["compare", "x.npy", "x.npy", "--html", str(path)]):
        raise wb.WorkbenchError("refused")


def save_model(path):
    wb.save_model(wb.load_model("net.param", seed=0), path)


every_writer = pytest.mark.parametrize(
    ("save", "path"),
    [(save_result, Path("a.out")), (save_report, Path("a.html")), (save_model, Path("a.param"))],
)


@pytest.mark.parametrize("save", [save_result, save_report])
@pytest.mark.parametrize("name", ["net.param", "x.npy", "x.npz", "index.html", "link.wb"])
def test_a_file_of_another_kind_is_kept(save, name, capsys):
    np.savez("x.npz", X)
    Path("index.html").write_text("<!doctype html><p>mine")
    Path("link.wb").symlink_to("net.param")
    before = contents()
    with pytest.raises(wb.WorkbenchError) as error:
        save(name)
    printed = capsys.readouterr()
    assert f"{name}: it exists, and is not" in str(error.value) + printed.err
    assert contents() == before and not printed.out  # refused before the work


def test_a_damaged_result_is_replaced():
    Path("a.wb").write_bytes(b"PK")
    save_result("a.wb")
    assert wb.load("a.wb").layer == "ReLU"


@every_writer
def test_our_own_file_is_replaced_and_keeps_its_mode(save, path):
    path.touch(0o600)  # as tempfile leaves one
    for _ in range(2):
        save(path)
        assert path.stat().st_size and stat.S_IMODE(path.stat().st_mode) == 0o600
    assert not list(Path().glob(".*"))


@every_writer
@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_a_link_stays_a_link(save, path, link):
    Path("target").touch()
    link(path, "target")
    save(path)
    assert path.samefile("target") and path.stat().st_size


@every_writer
@pytest.mark.parametrize(
    ("make", "message"),
    [(lambda path: path.touch(0o444), "read-only"), (os.mkfifo, "a pipe"), (os.mkdir, "a folder")],
)
def test_what_is_not_to_be_written_is_left(save, path, make, message, capsys):
    make(path)
    before, files = path.stat(), contents()
    with pytest.raises(wb.WorkbenchError) as error:
        save(path)
    assert message in str(error.value) + capsys.readouterr().err
    assert (path.stat().st_ino, contents()) == (before.st_ino, files)


def test_a_full_disk_leaves_the_old_file(monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    wb.save(wb.case("Sigmoid", (2,)), "a.wb")
    before = contents()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(wb.WorkbenchError, match=r"a\.wb: No space"):
        save_result("a.wb")
    assert contents() == before


@pytest.mark.parametrize(
    "files",
    [
        {"a.bin": "a dump"},
        {"a.param": PARAM.replace("conv", "other")},
        {"a.param": PARAM, "a.bin": "trained weights"},
    ],
)
def test_a_model_is_not_saved_over_unrelated_files(files):
    for name, text in files.items():
        Path(name).write_text(text)
    before = contents()
    with pytest.raises(wb.WorkbenchError, match=r"a\.(bin|param): it exists"):
        save_model("a.param")
    assert contents() == before


def test_a_model_is_not_saved_over_itself_through_a_link():
    Path("a.param").hardlink_to("net.param")
    with pytest.raises(wb.WorkbenchError, match="belongs to the model that was loaded"):
        save_model("a.param")


def test_a_new_plan_replaces_an_earlier_one():
    save_model("a.param")
    for seed in (0, 1):
        model = wb.load_model("net.param", seed=seed)
        wb.save_model(model, "a.param", plan=wb.plan(model, X, precision="bf16s", target=1e-3))
        assert "31=23" in Path("a.param").read_text()
        assert Path("a.bin").read_bytes() == model.weight_bytes()


def test_an_onnx_model_replaces_only_the_same_network():
    onnx = pytest.importorskip("onnx")

    def model(operator, weight):
        text = (
            f"g (float[1] x) => (float[1] y) <float[1] w = {{{weight}}}> {{ y = {operator}(x, w) }}"
        )
        onnx.save(onnx.parser.parse_model(f'<opset_import: ["": 17]> {text}'), "g.onnx")
        return wb.load_model("g.onnx")

    for weight in (2, 3):
        wb.save_model(model("Mul", weight), "a.onnx")
        assert wb.run_model(wb.load_model("a.onnx"), np.ones(1))["y"] == weight
    Path("b.onnx").write_text("notes")
    for name in ("a.onnx", "b.onnx"):
        with pytest.raises(wb.WorkbenchError, match=f"{name}: it exists"):
            wb.save_model(model("Add", 3), name)
