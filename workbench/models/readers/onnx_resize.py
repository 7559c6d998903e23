"""ONNX's Resize and Upsample, one axis at a time.

Sizes and places are worked out in float32, as engines do. In float64, 10 times a scale of 0.7 is
under 7, and a nearest neighbour may be the one before.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.errors import one_of, require
from workbench.models.readers.onnx_call import Call
from workbench.numerics.arrays import Array, checked_shape

_TIE = 0.5 + 1e-6  # as in onnxruntime, a tie that float32 has just missed is still one
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda place: np.ceil(place.astype(float) - _TIE),
    "round_prefer_ceil": lambda place: np.floor(place.astype(float) + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}
_POLICIES = {"stretch": None, "not_larger": np.min, "not_smaller": np.max}
_CROP = "tf_crop_and_resize"


@dataclass(frozen=True)
class _Axis:
    index: int
    length: int
    outputs: int
    scale: np.float32
    roi: Array  # its start and end, as fractions

    def places(self, mode: str) -> Array:
        """Where each output lies in the input."""
        at, last, (start, end) = np.arange(self.outputs, dtype="f"), self.length - 1, self.roi
        centred, steps = (at + 0.5) / self.scale, max(self.outputs - 1, 1)
        slack = self.length / 2 * (1 - self.outputs / (self.scale * self.length))
        cropped = start * last + at * (end - start) * last / steps
        modes = {
            "half_pixel": centred - 0.5,
            "half_pixel_symmetric": slack + centred - 0.5,
            "pytorch_half_pixel": centred - 0.5 if self.outputs > 1 else at,
            "tf_half_pixel_for_nn": centred,
            "asymmetric": at / self.scale,
            "align_corners": at * last / steps,
            _CROP: cropped if self.outputs > 1 else at + (start + end) / 2 * last,
        }
        return modes[one_of("coordinate_transformation_mode", mode, modes)]


def resize(call: Call) -> Array:
    x, given = call[0], call.attributes
    is_early = call.operator == "Upsample" or call.opset < 11
    roi, scales, sizes = call[1], call[2], call[3]
    if is_early:
        roi, scales = None, given.get("scales", call[1])
    mode = given.get("coordinate_transformation_mode", "asymmetric" if is_early else "half_pixel")
    axes = list(_axes(x, given, roi if mode == _CROP else None, scales, sizes))
    lengths = {axis.index: axis.outputs for axis in axes}
    checked_shape("the output", [max(lengths.get(i, n), 1) for i, n in enumerate(x.shape)])
    if mode != _CROP and all(axis.outputs == axis.length for axis in axes):
        return x
    y, outside = x, np.array(False)
    for axis in axes:
        if axis.scale == 1 and mode != _CROP:
            continue
        places, along = axis.places(mode), (-1, *[1] * (x.ndim - 1 - axis.index))
        if given.get("mode", "nearest") == "nearest":
            usual = "round_prefer_floor" if not is_early else "ceil" if axis.scale < 1 else "floor"
            rounding = one_of("nearest_mode", given.get("nearest_mode", usual), _ROUNDINGS)
            y = y.take(_ROUNDINGS[rounding](places).astype(int), axis.index, mode="clip")
        else:
            terms = zip(*_filter(axis, places, given), strict=True)
            y = sum(y.take(at, axis.index, mode="clip") * w.reshape(along) for at, w in terms)
        outside = outside | ((places < 0) | (places > axis.length - 1)).reshape(along)
    if mode == _CROP:
        y = np.where(outside, given.get("extrapolation_value", 0), y)
    if x.dtype.kind in "iu" and y.dtype != x.dtype:
        # onnxruntime cuts off the fraction, except with antialiasing.
        y = y.round(0 if given.get("antialias") else 4).clip(
            np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
        )
    return y.astype(x.dtype)


def _axes(x: Array, given: Mapping[str, Any], roi: Any, scales: Any, sizes: Any) -> Iterator[_Axis]:
    indices = [range(x.ndim)[index] for index in given.get("axes", range(x.ndim))]
    lengths = np.array([x.shape[index] for index in indices], "f")
    has_sizes = sizes is not None and sizes.size
    require(
        np.size(sizes if has_sizes else scales) == len(indices),
        f"it needs a scale or a size for each of {len(indices)} axes.",
    )
    if has_sizes:
        scales = sizes.astype("f") / lengths
        policy = given.get("keep_aspect_ratio_policy", "stretch")
        if choose := _POLICIES[one_of("keep_aspect_ratio_policy", policy, _POLICIES)]:
            scales = np.full_like(scales, choose(scales))
            sizes = np.floor(scales * lengths + 0.5)
    else:
        scales = np.asarray(scales, "f")
        sizes = scales * lengths
    ends = np.asarray(np.repeat([0, 1], len(indices)) if roi is None else roi, "f").reshape(2, -1)
    for index, size, scale, each in zip(indices, sizes, scales, ends.T, strict=True):
        yield _Axis(index, x.shape[index], int(size), scale, each)


def _filter(axis: _Axis, places: Array, given: Mapping[str, Any]) -> tuple[Array, Array]:
    """For each tap, the input that each output reads, and its weight."""
    mode = one_of("mode", given["mode"], ("nearest", "linear", "bilinear", "cubic"))
    squeeze = min(float(axis.scale), 1) if given.get("antialias") else 1
    reach = int(np.ceil((2 if mode == "cubic" else 1) / squeeze))
    at = np.floor(places).astype(int) + np.arange(1 - reach, reach + 1)[:, None]
    d, a = np.abs(at - places) * squeeze, float(given.get("cubic_coeff_a", -0.75))
    weights = np.maximum(1 - d, 0)
    if mode == "cubic":
        far = a * (d - 1) * np.minimum(d - 2, 0) ** 2
        weights = np.where(d < 1, ((a + 2) * d - (a + 3)) * d * d + 1, far)
    if given.get("exclude_outside"):
        weights *= (at >= 0) & (at < axis.length)
    return at, weights / weights.sum(0)
