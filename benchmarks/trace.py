"""A whole trace command, beside Polygraphy comparing every tensor of the model in fp32 and fp16."""

import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx

from benchmarks.timing import best_of


def without_weight_inputs(model):
    """This old export lists its weights as inputs too, which the converter leaves in float32."""
    weights = {each.name for each in model.graph.initializer}
    for each in [each for each in model.graph.input if each.name in weights]:
        model.graph.input.remove(each)
    model.ir_version = max(model.ir_version, 4)
    return model


def measurements():
    model = (
        Path(os.environ.get("WORKBENCH_TEST_MODELS", ""))
        / "onnx_ultraface_rfb320"
        / "version-RFB-320.onnx"
    )
    if not model.exists():
        print(
            f"The trace is not measured: WORKBENCH_TEST_MODELS does not lead to {model}.",
            file=sys.stderr,
        )
        return
    from onnxconverter_common.float16 import convert_float_to_float16

    with tempfile.TemporaryDirectory() as folder:

        def run(module, *arguments):
            script = f"import sys; from {module} import main; sys.exit(main())"
            return subprocess.run(
                [sys.executable, "-c", script, *map(str, arguments)],
                cwd=folder,
                capture_output=True,
                text=True,
            )

        def ours():
            done = run("workbench.cli", "trace", model, "x.npy", "--precision", "fp16s")
            assert done.returncode == 0, done.stderr

        def polygraphy():
            every_tensor = ("--onnxrt", "--onnx-outputs", "mark", "all")
            run(
                "polygraphy.tools",
                "run",
                model,
                *every_tensor,
                "--save-inputs",
                "in.json",
                "--save-outputs",
                "out.json",
            )
            done = run(
                "polygraphy.tools",
                "run",
                "half.onnx",
                *every_tensor,
                "--load-inputs",
                "in.json",
                "--load-outputs",
                "out.json",
            )
            assert "Accuracy Summary" in done.stdout, done.stdout[-2000:] + done.stderr[-2000:]

        np.save(
            Path(folder) / "x.npy", np.random.default_rng(0).random((1, 3, 240, 320), np.float32)
        )
        with warnings.catch_warnings(action="ignore"):  # it lists each weight that it clamps
            onnx.save(
                convert_float_to_float16(
                    without_weight_inputs(onnx.load(model)), keep_io_types=True
                ),
                Path(folder) / "half.onnx",
            )
        yield (
            "workbench trace of UltraFace (ONNX)",
            "Polygraphy on all tensors, fp32 and fp16",
            *best_of(2, ours, polygraphy),
            3.0,
        )
