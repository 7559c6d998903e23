"""ncnn's .bin files: each layer's weights in turn, with no names or lengths."""

import math
import struct
import zlib
from collections.abc import Mapping

import numpy as np

from workbench.errors import require
from workbench.layers.quantization import scaled_rows
from workbench.layers.record import Weight
from workbench.numerics.arrays import Array

_TAGS = {"float32": 0, "float16": 0x01306B47, "int8": 0x000D4B38}
_TYPES = {tag: dtype for dtype, tag in _TAGS.items()} | {0x0002C056: "float32"}
_TABLE_LENGTH = 256  # any other tag starts a table of this many floats, and then byte indices
_TYPICAL_PEAK = 8.0  # of an activation, for made-up quantisation scales


def encode_weights(specs: Mapping[str, Weight], weights: Mapping[str, Array]) -> bytes:
    parts = []
    for name, spec in specs.items():
        data = weights[name].astype(spec.dtype, copy=False).tobytes()
        tag = struct.pack("<I", _TAGS[spec.dtype]) if spec.tagged else b""
        parts += [tag, data, bytes(-len(data) % 4)]
    return b"".join(parts)


class WeightReader:
    """Walks through the bytes of a .bin file, one layer at a time."""

    def __init__(self, data: bytes) -> None:
        self.data, self.offset = data, 0

    def layer(self, specs: Mapping[str, Weight]) -> dict[str, Array]:
        weights = {name: self._weight(name, spec) for name, spec in specs.items()}
        for name, spec in specs.items():
            if spec.dtype == "int8" and weights[name].dtype != np.int8:
                weights[name] = _quantized_on_load(name, weights)
            require(
                (weights[name].dtype == np.int8) == (spec.dtype == "int8"),
                f"{name} is stored as int8, but the layer has no int8_scale_term.",
            )
        return weights

    def _weight(self, name: str, spec: Weight) -> Array:
        count = math.prod(spec.shape)
        dtype = _TYPES.get(int(self._take(name, "uint32", 1)[0])) if spec.tagged else spec.dtype
        if dtype is None:
            values = self._take(name, "float32", _TABLE_LENGTH)[self._take(name, "uint8", count)]
        else:
            values = self._take(name, dtype, count)
        return (values.astype(np.float32) if dtype == "float16" else values).reshape(spec.shape)

    def _take(self, name: str, dtype: str, count: int) -> Array:
        size, left = count * np.dtype(dtype).itemsize, len(self.data) - self.offset
        size += -size % 4
        require(
            size <= left,
            f"{name} needs {size:,} bytes at offset {self.offset:,}, but only {left:,} are left."
            " The file is truncated, or belongs to another .param.",
        )
        values = np.frombuffer(self.data, dtype, count, self.offset)
        self.offset += size
        return values


def _quantized_on_load(name: str, weights: Mapping[str, Array]) -> Array:
    """ncnn lets an int8 convolution keep float weights, and quantises them by its scales."""
    scales = weights.get(f"{name}_int8_scales")
    require(scales is not None, f"{name} is stored as floats, but the layer needs int8.")
    assert scales is not None
    return scaled_rows(weights[name], scales)


def seeded_weights(specs: Mapping[str, Weight], seed: int, layer_name: str) -> dict[str, Array]:
    """Random weights, scaled so that activations stay near 1 through a deep network."""
    rng = np.random.default_rng([seed, zlib.crc32(layer_name.encode())])
    weights, largest = {}, 1.0
    for name, spec in specs.items():
        values: Array = rng.random(spec.shape, np.float32) * 2 - 1
        if spec.tagged and len(spec.shape) > 1:
            largest = math.sqrt(4.5 / math.prod(spec.shape[1:]))
            values *= 127 if spec.dtype == "int8" else largest
        elif "int8_scale" in name:
            values[...] = 127 / (_TYPICAL_PEAK if "blob" in name else largest)
        else:
            is_offset = any(word in name for word in ("bias", "beta", "mean"))
            values = values / 10 if is_offset else 1 + values / 4
        weights[name] = values.astype(spec.dtype, copy=False)
    return weights
