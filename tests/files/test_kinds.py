"""Files written by other programs are read as what they are, or refused by name."""

import bz2
import gzip
import json
import lzma
import pickle
import shutil
import sys

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

import workbench as wb

X = (np.arange(24, dtype=np.float32).reshape(2, 3, 4) - 7) / 4


def torch_save(tensors, path, **keywords):
    torch = pytest.importorskip("torch")
    torch.save({key: torch.from_numpy(x) for key, x in tensors.items()}, path, **keywords)


WRITERS = [
    ("x.npz", lambda tensors, path: np.savez(path, **tensors)),
    ("x.npz", lambda tensors, path: np.savez_compressed(path, **tensors)),
    ("x.safetensors", save_file),
    ("x.pt", torch_save),
    ("x.pth", lambda *arguments: torch_save(*arguments, _use_new_zipfile_serialization=False)),
]
every_archive = pytest.mark.parametrize(("name", "write"), WRITERS, ids=range(len(WRITERS)))


@every_archive
def test_an_archive_of_one_needs_no_key_whatever_its_name(tmp_path, name, write):
    write({"x": X}, tmp_path / name)
    for other in (name, name.upper(), "model.bin"):
        path = (tmp_path / name).rename(tmp_path / other)
        np.testing.assert_array_equal(wb.read_tensor(path), X, strict=True)
        path.rename(tmp_path / name)


@every_archive
def test_an_archive_of_several_is_read_by_key(tmp_path, name, write):
    write({"bias": X[0].astype(np.int64), "fc.weight": X.astype(np.float16)}, tmp_path / name)
    np.testing.assert_array_equal(wb.read_tensor(tmp_path / name, key="fc.weight"), X, strict=True)
    assert wb.read_tensor(tmp_path / name, key="bias").dtype == np.int64
    for keywords, message in [
        ({}, r"2 tensors: 'bias', 'fc\.weight'.*key="),
        ({"key": "fc.weigth"}, r"Did you mean 'fc\.weight'"),
        ({"key": "fc.weight", "shape": (4, 3, 2)}, r"it has shape \(2, 3, 4\)"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.read_tensor(tmp_path / name, **keywords)


@every_archive
@pytest.mark.parametrize("kept", [0, 0.5, 0.9])
def test_a_cut_archive_is_refused(tmp_path, name, write, kept):
    path = tmp_path / name
    write({"x": X}, path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(wb.WorkbenchError, match=f"{name}: .*(truncated|damaged)"):
        wb.read_tensor(path)


def test_pytorchs_own_kinds_of_tensor(tmp_path):
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(X)
    strided = x.transpose(0, 2).contiguous().transpose(0, 2)
    for tensor in (x.bfloat16(), strided.bfloat16(), torch.nn.Parameter(x), x.to_sparse()):
        torch.save(tensor, tmp_path / "x.pt")
        np.testing.assert_array_equal(wb.read_tensor(tmp_path / "x.pt"), X, strict=True)
    torch.save({"epoch": 3, "state": {"w": [-x, x]}}, tmp_path / "x.ckpt")
    np.testing.assert_array_equal(wb.read_tensor(tmp_path / "x.ckpt", key="state.w.1"), X)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_narrow_floats_are_widened_as_pytorch_widens_them(tmp_path, dtype):
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(X / 3).to(getattr(torch, dtype))
    torch.save(x, tmp_path / "x.pt")
    pytest.importorskip("safetensors.torch").save_file({"x": x}, tmp_path / "x.safetensors")
    np.testing.assert_array_equal(wb.read_tensor(tmp_path / "x.pt"), x.float(), strict=True)
    if dtype == "bfloat16":
        np.testing.assert_array_equal(wb.read_tensor(tmp_path / "x.safetensors"), x.float())
    else:
        with pytest.raises(wb.WorkbenchError, match=r"F8_E.*float16 or wider"):
            wb.read_tensor(tmp_path / "x.safetensors")


def test_objects_are_never_unpickled(tmp_path):
    np.savez(tmp_path / "x.npz", x=np.array([None]))
    with pytest.raises(wb.WorkbenchError, match="Object arrays"):
        wb.read_tensor(tmp_path / "x.npz")
    torch = pytest.importorskip("torch")
    torch.save(torch.nn.Linear(2, 2), tmp_path / "x.pt")
    with pytest.raises(wb.WorkbenchError, match=r"more than tensors.*state_dict"):
        wb.read_tensor(tmp_path / "x.pt")


def test_pytorch_is_optional(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    (tmp_path / "x.pt").touch()
    with pytest.raises(wb.WorkbenchError, match=r"x\.pt: reading it needs PyTorch"):
        wb.read_tensor(tmp_path / "x.pt")


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("x.pkl", lambda path: path.write_bytes(pickle.dumps(X)), "a pickle"),
        ("x.pkl", lambda path: path.write_bytes(pickle.dumps(X, 2)), "a pickle"),
        ("x.txt.gz", lambda path: np.savetxt(path, X[0]), "unpack it"),
        ("x.bin.gz", lambda path: path.write_bytes(gzip.compress(X)), "unpack it"),
        ("x.bz2", lambda path: path.write_bytes(bz2.compress(X)), "unpack it"),
        ("x.xz", lambda path: path.write_bytes(lzma.compress(X)), "unpack it"),
        ("x.gif", lambda path: Image.new("L", (4, 4)).save(path), "a picture"),
        ("x.json", lambda path: path.write_text(json.dumps(X.tolist())), "a document|text"),
        ("x.param", lambda path: path.write_text("7767517\n1 1\nInput x 0 1 x\n"), "a model"),
        ("x.wb", lambda path: wb.save(wb.case("ReLU", (2,)), path), "saved result|archive"),
    ],
    ids=range(10),
)
def test_other_kinds_are_refused_by_suffix_and_by_content(tmp_path, name, write, message):
    path = tmp_path / name
    write(path)
    for arguments in ([path], [path, (path.stat().st_size,), "uint8"]):
        with pytest.raises(wb.WorkbenchError, match=f"{name}: .*({message})"):
            wb.read_tensor(*arguments)
    with pytest.raises(wb.WorkbenchError, match=f"x.bin: .*({message})"):
        wb.read_tensor(shutil.copy(path, tmp_path / "x.bin"))


@pytest.mark.parametrize("name", ["conv1.weight", "x.fp16", "x.mat"])
def test_an_unknown_suffix_is_raw_only_with_a_shape_or_a_type(tmp_path, name):
    X.tofile(tmp_path / name)
    with pytest.raises(wb.WorkbenchError, match=r"is not known.*give its shape or dtype"):
        wb.read_tensor(tmp_path / name)
    np.testing.assert_array_equal(wb.read_tensor(tmp_path / name, X.shape), X)
    np.testing.assert_array_equal(wb.read_tensor(tmp_path / name, dtype="float32"), X.ravel())


def test_raw_bytes_that_fit_may_start_like_anything(tmp_path):
    (tmp_path / "x.bin").write_bytes(b"GIF89a")
    assert wb.read_tensor(tmp_path / "x.bin", (6,), "uint8").tobytes() == b"GIF89a"


def test_text_that_happens_to_fit_is_not_raw(tmp_path):
    (tmp_path / "x.out").write_text("1.5\n2.5\n3.5\n")
    with pytest.raises(wb.WorkbenchError, match="looks like text"):
        wb.read_tensor(tmp_path / "x.out", (3,))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("stored", [">u2", "<u2", ">i2"])
def test_bits_in_either_byte_order(tmp_path, dtype, stored):
    bits = X.astype(dtype).view(np.uint16).astype(stored)
    np.save(tmp_path / "x.npy", bits)
    np.savez(tmp_path / "x.npz", bits)
    for name in ("x.npy", "x.npz"):
        np.testing.assert_array_equal(wb.read_tensor(tmp_path / name, dtype=dtype), X)


@pytest.mark.parametrize("dtype", [np.dtype(">f4"), np.dtype(">f2")])
def test_big_endian_raw_bytes(tmp_path, dtype):
    X.astype(dtype).tofile(tmp_path / "x.bin")
    np.testing.assert_array_equal(wb.read_tensor(tmp_path / "x.bin", X.shape, dtype), X)


def test_a_picture_with_several_frames_is_refused(tmp_path):
    first, second = (Image.new("L", (4, 4), grey) for grey in (0, 9))
    first.save(tmp_path / "x.tif", save_all=True, append_images=[second])
    with pytest.raises(wb.WorkbenchError, match="2 frames"):
        wb.read_tensor(tmp_path / "x.tif")


@pytest.mark.parametrize("name", ["x.bin", "x.safetensors", "x.npy", "x.csv"])
def test_a_git_lfs_pointer_is_named(tmp_path, name):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\nsize 96\n")
    with pytest.raises(wb.WorkbenchError, match="git lfs pull"):
        wb.read_tensor(tmp_path / name)
