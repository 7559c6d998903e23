import numpy as np
import pytest

import workbench as wb

SMALL = """7767517
11 12
Input data 0 1 data
Convolution conv1 1 1 data a 0=16 1=3 4=1 5=1 6=432
ReLU relu1 1 1 a b
Split split 1 2 b b0 b1
Convolution conv2 1 1 b0 c/0 0=16 1=1 5=1 6=256 9=1
Convolution conv3 1 1 c/0 d 0=16 1=3 4=1 5=1 6=2304
BinaryOp add 2 1 d b1 e 0=0
Pooling pool 1 1 e f 0=0 1=2 2=2
Convolution conv4 1 1 f g 0=8 1=1 5=1 6=128
Flatten flat 1 1 g h
InnerProduct fc 1 1 h out 0=64 1=1 2=18432
"""


@pytest.fixture
def written(tmp_path):
    """A model with random weights, from its layers' lines."""

    def load(*lines, **keywords):
        blobs = sum(int(line.split()[3]) for line in lines)
        path = tmp_path / "net.param"
        path.write_text("\n".join(["7767517", f"{len(lines)} {blobs}", *lines]))
        return wb.load_model(path, seed=0, **keywords)

    return load


@pytest.fixture
def small(written):
    return written(*SMALL.splitlines()[2:])


@pytest.fixture
def x():
    return np.random.default_rng(0).normal(size=(3, 12, 12)).astype(np.float32)


# By name: the file, the input's shape, and how a photograph becomes that input.
_REAL = {
    "det1": ("ncnn_mtcnn/det1.param", (3, 48, 48), 127.5, 1 / 128),
    "det2": ("ncnn_mtcnn/det2.param", (3, 24, 24), 127.5, 1 / 128),
    "det3": ("ncnn_mtcnn/det3.param", (3, 48, 48), 127.5, 1 / 128),
    "ultraface": ("ncnn_ultraface_rfb320/RFB-320.param", (3, 240, 320), 127, 1 / 128),
    "realcugan": ("ncnn_realcugan_up2x/up2x-no-denoise.param", (3, 64, 64), 0, 1 / 255),
    "ppocr": ("ncnn_ppocrv5_det/PP_OCRv5_mobile_det.param", (3, 192, 384), 114, 0.0173),
    "nanodet": ("ncnn_nanodet_plus_int8/nanodet-plus-m_416_int8.param", (3, 416, 416), 114, 0.0173),
    "ultraface.onnx": (
        "onnx_ultraface_rfb320/version-RFB-320.onnx",
        (1, 3, 240, 320),
        127,
        1 / 128,
    ),
    "yunet.onnx": ("onnx_yunet/yunet_n_320_320.onnx", (1, 3, 320, 320), 0, 1),
    "svtr": ("ncnn_svtr_attention/svtr.ncnn.param", (40, 120), None, None),
    "svtr.onnx": ("onnx_svtr_attention/svtr.onnx", (1, 40, 120), None, None),
}


@pytest.fixture
def real(models):
    """A real model, and its real inputs."""

    def load(name):
        file, shape, mean, norm = _REAL[name]
        path = models / file
        if mean is None:
            return wb.load_model(path), [wb.read_tensor(path.with_name("input.npy"), shape)]
        photos = sorted((models / "photos").glob("*.png"))
        inputs = [wb.read_tensor(photo, shape, mean=mean, norm=norm) for photo in photos]
        if name == "ppocr":  # with no text to find, its output is nothing but noise around zero
            from PIL import Image, ImageDraw

            page = Image.new("RGB", shape[:0:-1], "white")
            ImageDraw.Draw(page).text((20, 20), "Is it rounding\nor a bug?", "black", font_size=40)
            inputs = [(np.moveaxis(np.float32(page), 2, 0) - mean) * norm]
        return wb.load_model(path), inputs

    return load
