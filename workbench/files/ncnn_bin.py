"""ncnn's .bin files: each layer's weights in turn, with no names or lengths."""

import struct
from collections.abc import Mapping

from workbench.layers.record import Weight
from workbench.tensors.arrays import Array

_TAGS = {"float32": 0, "float16": 0x01306B47, "int8": 0x000D4B38}


def encode_weights(specs: Mapping[str, Weight], weights: Mapping[str, Array]) -> bytes:
    parts = []
    for name, spec in specs.items():
        data = weights[name].astype(spec.dtype, copy=False).tobytes()
        tag = struct.pack("<I", _TAGS[spec.dtype]) if spec.tagged else b""
        parts += [tag, data, bytes(-len(data) % 4)]
    return b"".join(parts)
