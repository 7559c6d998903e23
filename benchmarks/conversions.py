"""Errors planted in conversions, and whether `wb.diff` names the layer: `python -m benchmarks.conversions`.

It needs WORKBENCH_TEST_MODELS. Layers are drawn at random, from the seed on the command line.
"""

import os
import random
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

import workbench as wb
from workbench.models.readers.onnx_model import from_proto
from workbench.numerics.formats import FLOAT16


def twins(folder):
    """By name: a source, a correct conversion of it, and an input."""

    def photo(*shape, mean=127, norm=1 / 128):
        return wb.read_tensor(folder / "photos/astronaut.png", shape, mean=mean, norm=norm)

    def load(pattern):
        return wb.load_model(next(folder.glob(pattern)))

    tokens = np.load(folder / "onnx_svtr_attention/input.npy").reshape(1, 40, 120)
    face, face_ncnn = load("onnx_ultraface*/*.onnx"), load("ncnn_ultraface*/*.param")
    svtr, svtr_ncnn = load("onnx_svtr*/*.onnx"), load("ncnn_svtr*/*.param")
    yunet, cugan = load("onnx_yunet/*.onnx"), load("ncnn_realcugan*/*.param")
    return {
        "UltraFace, ONNX to ncnn": (face, face_ncnn, photo(1, 3, 240, 320)),
        "UltraFace, ncnn to ONNX": (face_ncnn, face, photo(3, 240, 320)),
        "UltraFace, truncated": (face, narrowed(face_ncnn, "truncate"), photo(1, 3, 240, 320)),
        "SVTR, ONNX to ncnn": (svtr, svtr_ncnn, tokens),
        "SVTR, ncnn to ONNX": (svtr_ncnn, svtr, tokens[0]),
        "SVTR, rounded": (svtr, narrowed(svtr_ncnn, "nearest"), tokens),
        "YuNet": (yunet, yunet, photo(1, 3, 320, 320, mean=0, norm=1)),
        "Real-CUGAN": (cugan, cugan, photo(3, 64, 64, mean=0, norm=1 / 255)),
    }


def narrowed(model, rounding):
    def narrow(node):
        matrices = {k: FLOAT16.round(w, rounding) for k, w in node.weights.items() if w.ndim > 1}
        return replace(node, weights={**node.weights, **matrices})

    return replace(model, nodes=tuple(map(narrow, model.nodes)))


def with_node(model, node, **changes):
    nodes = (replace(node, **changes) if each is node else each for each in model.nodes)
    return replace(model, nodes=tuple(nodes))


def with_operator(model, node, op_type=None, **attributes):
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    found = next(each for each in proto.graph.node if each.name == node.name)
    found.op_type = op_type or found.op_type
    kept = [each for each in found.attribute if each.name not in attributes]
    del found.attribute[:]
    found.attribute.extend([*kept, *(onnx.helper.make_attribute(*x) for x in attributes.items())])
    return from_proto(proto, Path(model.name))


def slips(model, node):
    """By kind, functions that give the model with that slip in this node."""
    p, found = node.params, {}

    def params(**changes):
        return lambda: with_node(model, node, params={**p, **changes})

    def operator(op_type=None, **attributes):
        return lambda: with_operator(model, node, op_type, **attributes)

    def swapped(name, w, axis):
        order = np.arange(w.shape[axis])
        a, b = np.argsort(-np.abs(np.moveaxis(w, axis, 0)).reshape(len(order), -1).sum(1))[:2]
        order[[a, b]] = b, a
        return with_node(model, node, weights={**node.weights, name: w.take(order, axis)})

    for name, w in node.weights.items():
        if w.ndim > 1 and len(w) > 1 and node.layer != "ConvTranspose":
            found["channels"] = lambda name=name, w=w: swapped(name, w, 0)
    if node.layer.startswith("Convolution") and p.get("kernel_w") == 3:
        pad, dilation = p.get("pad_left", 0), p.get("dilation_w", 1)
        pads = dict.fromkeys(("pad_left", "pad_right", "pad_top", "pad_bottom"), pad + 1)
        found["dilation"] = params(dilation_w=dilation + 1, dilation_h=dilation + 1, **pads)
        found["padding"] = params(**pads | {"pad_right": pad, "pad_bottom": pad})
        if pad:
            found["padding"] = params(**pads | {"pad_right": pad - 1, "pad_bottom": pad - 1})
    if node.layer == "Conv" and list(p["kernel_shape"]) == [3, 3]:
        pad, dilation = p["pads"][0], p["dilations"][0]
        found["dilation"] = operator(dilations=[dilation + 1] * 2, pads=[pad + 1] * 4)
        found["padding"] = operator(pads=[pad + 1, pad + 1, pad - 1, pad - 1])
    if p.get("activation_type"):
        found["activation"] = params(activation_type=0, activation_params=())
    if node.layer == "ReLU":
        found["activation"] = params(slope=0.01)
    if node.layer == "Swish":
        found["activation"] = lambda: with_node(model, node, layer="GELU")
    if node.layer == "Relu":
        found["activation"] = operator("Elu")
    if node.layer == "LayerNorm":
        found["eps"] = params(eps=1e-3)
    if node.layer == "BatchNormalization":
        found["eps"] = operator(epsilon=1e-3)
    if node.layer == "Add" and [w.size for w in node.weights.values()] == [1]:
        found["eps"] = lambda: with_node(
            model, node, weights={k: np.full_like(w, 1e-3) for k, w in node.weights.items()}
        )
    return found


def planted(model, count, seed):
    """That many (kind, layer, model), with the kinds in turn."""
    chance, by_kind = random.Random(seed), {}
    for node in model.nodes:
        for kind, make in slips(model, node).items():
            by_kind.setdefault(kind, []).append((node.name, make))
    for kind in (sorted(by_kind) * count)[:count]:
        name, make = chance.choice(by_kind[kind])
        yield kind, name, make()


def main(seed):
    right = total = 0
    for title, (source, twin, x) in twins(Path(os.environ["WORKBENCH_TEST_MODELS"])).items():
        for kind, name, model in [("correct", None, twin), *planted(twin, 5, f"{seed}{title}")]:
            start = time.process_time()
            found = wb.diff(source, model, x)
            is_right = found.first_divergence == name
            right, total = right + (is_right and name is not None), total + (name is not None)
            print(f"{title}, {kind}: {is_right}, {time.process_time() - start:.1f} s", flush=True)
            if not is_right:
                print(f"It was planted in {name}.\n{found}")
    print(f"{right} of {total} at the right layer")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "0")
