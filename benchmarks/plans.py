"""How few layers a plan keeps, and how fast: `python -m benchmarks.plans [size] [ncnn] [speed]`.

`size` and `ncnn` need WORKBENCH_TEST_MODELS, and `speed` downloads MiniLM. Times are CPU time.
"""

import os
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image, ImageDraw

import workbench as wb
from workbench.backends.choose import NAMED
from workbench.models.load import samples
from workbench.models.measure import worst_error
from workbench.models.run import Runs
from workbench.models.steps import model_options

DETECTORS = ("P-Net", "O-Net", "UltraFace", "PP-OCRv5", "YuNet")


def real(name):
    """A model and an input."""
    folder = Path(os.environ["WORKBENCH_TEST_MODELS"])

    def face(*shape, mean=127, norm=1 / 128):
        return wb.read_tensor(folder / "photos/astronaut.png", shape, mean=mean, norm=norm)

    page = Image.new("RGB", (384, 192), "white")
    ImageDraw.Draw(page).text((20, 20), "Is it rounding\nor a bug?", "black", font_size=40)
    pattern, x = {
        "P-Net": ("ncnn_mtcnn/det1.param", face(3, 48, 48)),
        "O-Net": ("ncnn_mtcnn/det3.param", face(3, 48, 48)),
        "UltraFace": ("ncnn_ultraface*/*.param", face(3, 240, 320)),
        "PP-OCRv5": ("ncnn_ppocrv5*/*.param", (np.moveaxis(np.float32(page), 2, 0) - 114) / 58),
        "YuNet": ("onnx_yunet/*.onnx", face(1, 3, 320, 320, mean=0, norm=1)),
        "SVTR": ("ncnn_svtr*/*.param", np.load(folder / "ncnn_svtr_attention/input.npy")),
        "Real-CUGAN": ("ncnn_realcugan*/*.param", face(3, 64, 64, mean=0, norm=1 / 255)),
    }[name]
    return wb.load_model(next(folder.glob(pattern))), x


def error(model, x, *backend, **options):
    exact = wb.run_model(model, [x], precision="fp64")
    return worst_error(exact, wb.run_model(model, [x], *backend, **options), model.outputs)


def ncnn():
    """Emulation against real ncnn; then plans that halve the error, saved and run there."""
    for name in ("P-Net", "SVTR", "Real-CUGAN", "UltraFace", "PP-OCRv5"):
        model, x = real(name)
        emulated, actual = (error(model, x, on, precision="bf16s") for on in ("reference", "ncnn"))
        print(
            f"{name}, {len(model.nodes)} layers: fp32 {error(model, x, 'ncnn'):.0e};"
            f" bf16 {emulated:.2%} emulated, {actual:.2%} on ncnn",
            flush=True,
        )
    for name, backend, precision in (
        ("UltraFace", "ncnn", "bf16s"),
        ("P-Net", "ncnn-vulkan", "fp16s"),
        ("P-Net", "ncnn-vulkan", "fp16a"),
    ):
        model, x = real(name)
        before = error(model, x, backend, precision=precision)
        plan = wb.plan(model, x, precision=precision, target=before / 2, backend=backend)
        with TemporaryDirectory() as folder:
            wb.save_model(model, f"{folder}/planned.param", plan=plan)
            saved = wb.load_model(f"{folder}/planned.param")
            print(
                f"{name} on {backend}, {precision}: {before:.3%}; with {len(plan.keep)} of"
                f" {plan.layers} kept, {error(saved, x, backend, precision=precision):.3%};"
                f" traced {wb.trace(saved, x, precision=precision).error:.3%}",
                flush=True,
            )


def size():
    """To cut the bf16 error to a half and a quarter, against the ranking's shortest prefix."""
    for name in DETECTORS:
        model, x = real(name)
        backend = NAMED["ncnn" if model.suffix == ".param" else "reference"]
        exact = [wb.run_model(model, x, precision="fp64")]
        options = model_options(backend, {"precision": "bf16s"})
        runs = Runs(model, samples(model, x), backend, options)
        for share in (0.5, 0.25):
            target = share * worst_error(exact, runs.outputs(), model.outputs)
            plan = wb.plan(model, x, precision="bf16s", target=target, backend=backend.name)
            ranked = sorted(plan.effects, key=lambda layer: -plan.effects[layer])
            plain = next(
                count
                for count in range(len(ranked) + 1)
                if worst_error(exact, runs.outputs(ranked[:count]), model.outputs) <= target
            )
            print(
                f"{name}, to {share} of {plan.error_before:.2%}: {len(plan.keep)} layers in"
                f" {plan.runs} runs; the ranking needs {plain}",
                flush=True,
            )


def speed():
    import onnxruntime
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    model, settings = wb.load_model(path), onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, settings)
    for shape in ((1, 16), (1, 128), (8, 64)):
        words = np.random.default_rng(0).integers(1000, 20000, shape)
        x = {"input_ids": words, "attention_mask": words * 0 + 1, "token_type_ids": words * 0}
        session.run(None, x)
        start = time.process_time()
        for _ in range(36):
            session.run(None, x)
        theirs = time.process_time() - start
        for precision, target in (("fp16s", 6e-4), ("bf16s", 6e-3), ("q4_0", 0.1)):
            start = time.process_time()
            plan = wb.plan(model, x, precision=precision, target=target)
            ours = time.process_time() - start
            print(
                f"{shape} tokens, {precision}: {ours:.1f} s, {ours / theirs:.1f} times 36 runs;"
                f" keeps {len(plan.kept_units)} of {len(plan.effects)}, in {plan.runs} runs",
                flush=True,
            )


if __name__ == "__main__":
    for name in sys.argv[1:] or ("size", "ncnn", "speed"):
        {"size": size, "ncnn": ncnn, "speed": speed}[name]()
