"""A folder of blobs from real ncnn stands in for a phone's."""

from itertools import product

import numpy as np
import pytest

import workbench as wb

pytest.importorskip("ncnn")


def blobs_from_ncnn(model, folder, x, precision, backend="ncnn"):
    wb.save_model(model, folder / "device.param")
    every = [blob for node in model.nodes for blob in node.outputs]
    return wb.run_model(
        wb.load_model(folder / "device.param", outputs=every), x, backend, precision=precision
    )


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "dumps").mkdir()
    return tmp_path / "dumps"


WRITERS = {
    "npy": lambda path, y: np.save(f"{path}.npy", y),
    "raw": lambda path, y: y.tofile(f"{path}.bin"),
    "%f": lambda path, y: np.savetxt(f"{path}.txt", y.ravel(), "%f"),
    "%.4g": lambda path, y: np.savetxt(f"{path}.txt", y.ravel(), "%.4g"),
}
QUICK = (("fp32", "%.4g"), ("bf16s", "raw"))


def dump(blobs, folder, form="npy"):
    for name, y in blobs.items():
        WRITERS[form](folder / name.replace("/", "_"), y)


@pytest.mark.parametrize(
    ("precision", "form"),
    [
        pytest.param(*each, marks=() if each in QUICK else pytest.mark.full)
        for each in product(("fp32", "bf16s"), WRITERS)
    ],
)
def test_only_the_layer_that_went_wrong_fails(small, x, tmp_path, folder, precision, form):
    blobs = blobs_from_ncnn(small, tmp_path, x, precision)
    dump(blobs, folder, form)
    trace = wb.trace(small, x, precision=precision, dumps=folder)
    assert {row.verdict for row in trace.rows[1:]} <= {"pass", "warn"}, trace
    blobs["c/0"][3::4] *= 0.5
    dump(blobs, folder, form)
    trace = wb.trace(small, x, precision=precision, dumps=folder)
    assert (trace.first_fault, trace["conv2"].verdict) == ("conv2", "fail")
    assert trace["conv2"].finding.startswith(("lane", "scale"))
    assert trace["conv2"].own_error > 0.1 > trace["relu1"].own_error
    assert {channel % 4 for channel in trace["conv2"].worst_channels} == {3}


@pytest.mark.parametrize(
    "name",
    ["svtr", *(pytest.param(x, marks=pytest.mark.full) for x in ("det3", "ultraface", "ppocr"))],
)
@pytest.mark.parametrize(
    ("backend", "precision"),
    [
        ("ncnn", "fp32"),
        ("ncnn", "bf16s"),
        pytest.param("ncnn-vulkan", "fp16s", marks=pytest.mark.full),
    ],
)
def test_a_real_model_gets_no_false_fault(real, name, tmp_path, folder, backend, precision):
    if backend not in [each.name for each in wb.devices()]:
        pytest.skip("no Vulkan device")
    model, (x, *_) = real(name)
    dump(blobs_from_ncnn(model, tmp_path, x, precision, backend), folder)
    trace = wb.trace(model, precision=precision, dumps=folder)
    assert trace.first_fault is None, trace


def test_with_few_dumps_a_fault_is_narrowed_to_a_stretch(small, x, tmp_path, folder):
    blobs = blobs_from_ncnn(small, tmp_path, x, "bf16s")
    dump({name: blobs[name] for name in ("b", "f", "out")} | {"notes": x}, folder)
    trace = wb.trace(small, x, precision="bf16s", dumps=folder)
    assert trace.first_fault is None
    assert "notes.npy" in str(trace)
    dump({"f": blobs["f"] * 1.2}, folder)
    trace = wb.trace(small, x, precision="bf16s", dumps=folder)
    assert (trace.first_fault, trace["pool"].verdict) == ("pool", "suspect")


def test_packed_16_bit_dumps(small, x, tmp_path, folder):
    for name, y in blobs_from_ncnn(small, tmp_path, x, "bf16s").items():
        packed = wb.convert_layout(y.reshape(1, len(y), -1, 1), "NCHW", "NC4HW4")
        packed.astype("bfloat16").tofile(folder / f"{name.replace('/', '_')}.raw")
    trace = wb.trace(small, x, precision="bf16s", dumps=folder, dtype="bfloat16", layout="NC4HW4")
    assert trace.first_fault is None
    assert 0 < trace.error < 0.02
    with pytest.raises(wb.WorkbenchError, match=r'data\.raw.*dtype="bfloat16", layout="NC4HW4"'):
        wb.trace(small, x, precision="bf16s", dumps=folder, layout="NC4HW4")


def test_a_folder_with_no_blob_is_refused(small, x, folder):
    with pytest.raises(wb.WorkbenchError, match="no file is named after a blob"):
        wb.trace(small, x, dumps=folder)


def test_files_may_be_named_otherwise_and_one_may_be_bad(small, x, tmp_path, folder):
    blobs = blobs_from_ncnn(small, tmp_path, x, "fp32")
    blobs["g"][2] = 0
    dump({f"t{i}": y for i, y in enumerate(blobs.values())}, folder, "raw")
    (folder / "t1.bin").write_bytes(b"cut short")
    names = {f"t{i}": blob for i, blob in enumerate(blobs)} | {"t11": "fc"}
    for given in (names, names.get):
        trace = wb.trace(small, x, precision="fp32", dumps=folder, names=given)
        assert (trace.first_fault, trace["conv1"].verdict) == ("conv4", "")
        assert "t1.bin" in trace.notes[-1]
    with pytest.raises(wb.WorkbenchError, match="Unknown blob or layer 'conv9'"):
        wb.trace(small, x, dumps=folder, names={"t0": "conv9"})
