"""ncnn's detection post-processors. A detection is a row: label, score, left, top, right, bottom."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from workbench.errors import require
from workbench.layers.record import Param, Params, flag
from workbench.models.graph import Outputs
from workbench.models.readers.ncnn_whole import WholeLayer, expit
from workbench.numerics.arrays import Array, Shape

_UNSET = -233
_DETECTIONS: list[Shape] = [(1, 6)]  # how many there are depends on the values


def _corners(centres: Array, sizes: Array) -> Array:
    return np.concatenate(np.broadcast_arrays(centres - sizes / 2, centres + sizes / 2), -1)


def _cells(height: int, width: int) -> Array:
    """The (x, y) of each."""
    return np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1)


def _variances(p: Params) -> Array:
    return np.array([p[f"variance_{i}"] for i in range(4)])


def _by_score(rows: Array) -> Array:
    return rows[np.argsort(-rows[:, 1], kind="stable")]


def _suppressed(rows: Array, threshold: float) -> Array:
    """Of rows in order, those that overlap no earlier survivor by more than the threshold."""
    low, high, is_left = rows[:, 2:4], rows[:, 4:], np.ones(len(rows), bool)
    areas = (high - low).prod(1)
    for i in range(len(rows)):
        if is_left[i]:
            sides = np.minimum(high[i], high[i + 1 :]) - np.maximum(low[i], low[i + 1 :])
            shared = sides.clip(0).prod(1)
            is_left[i + 1 :] &= ~(shared > threshold * (areas[i] + areas[i + 1 :] - shared))
    return rows[is_left]


def _prior_sizes(p: Params) -> list[tuple[float, float]]:
    sizes = []
    for index, side in enumerate(p.min_sizes):
        sizes += [(side, side)]
        sizes += [(math.sqrt(side * each),) * 2 for each in p.max_sizes[index : index + 1]]
        for root in map(math.sqrt, p.aspect_ratios):
            sizes += [(side * root, side / root), (side / root, side * root)][: 1 + p.flip]
    return sizes


def _prior_shapes(p: Params, shapes: Sequence[Shape], outputs: int) -> list[Shape]:
    require(
        len(shapes) > 1 or min(p.image_width, p.image_height) > 0,
        "it needs the image as a second input, or its size. MXNet's form is not supported.",
    )
    require(all(len(shape) == 3 for shape in shapes), "its inputs must be (c, h, w).")
    require(
        p.min_sizes
        and len(p.max_sizes) in (0, len(p.min_sizes))
        and min((*p.min_sizes, *p.max_sizes, *p.aspect_ratios)) > 0,
        "it needs positive sizes and ratios, and a max_size for each min_size or for none.",
    )
    return [(2, 4 * math.prod(shapes[0][1:]) * len(_prior_sizes(p)))]


def _priors(p: Params, inputs: Outputs, weights: Mapping[str, Array]) -> Outputs:
    image, steps = (
        np.array([p.image_width, p.image_height]),
        np.array([p.step_width, p.step_height]),
    )
    image = np.where(image == _UNSET, inputs[-1].shape[:0:-1], image)
    even = image / inputs[0].shape[:0:-1]
    steps = np.where(steps == _UNSET, np.ceil(even) if p.step_mmdetection else even, steps)
    centres = _cells(*inputs[0].shape[1:]) * steps + p.offset * (steps - p.center_mmdetection)
    boxes = _corners(centres[:, :, None] / image, np.array(_prior_sizes(p)) / image).ravel()
    return [np.stack([boxes.clip(0, 1) if p.clip else boxes, np.resize(_variances(p), boxes.size)])]


def _ssd_shapes(p: Params, shapes: Sequence[Shape], outputs: int) -> list[Shape]:
    sizes = [math.prod(shape) for shape in shapes]
    require(
        len(sizes) == 3 and sizes[1:] == [sizes[0] // 4 * p.num_class, 2 * sizes[0]],
        f"its inputs have shapes {list(shapes)}, but each prior needs 4 offsets, {p.num_class}"
        " scores, and 4 corners with their variances. MXNet's form is not supported.",
    )
    return _DETECTIONS


def _ssd(p: Params, inputs: Outputs, weights: Mapping[str, Array]) -> Outputs:
    priors, variances = inputs[2].reshape(2, -1, 4)
    offsets, scores = inputs[0].reshape(-1, 4) * variances, inputs[1].reshape(len(priors), -1)
    sizes, centres = priors[:, 2:] - priors[:, :2], (priors[:, 2:] + priors[:, :2]) / 2
    boxes = _corners(centres + offsets[:, :2] * sizes, np.exp(offsets[:, 2:]) * sizes)
    found = [np.empty((0, 6))]
    for label in range(1, p.num_class):
        rows = np.column_stack([np.full(len(boxes), label), scores[:, label], boxes])
        rows = _by_score(rows[rows[:, 1] > p.confidence_threshold])[: p.nms_top_k]
        found.append(_suppressed(rows, p.nms_threshold))
    return [_by_score(np.concatenate(found))[: p.keep_top_k]]


def _anchors(p: Params) -> Array:
    """ncnn reads the mask as floats, and its optimiser writes their bits as whole numbers."""
    mask = np.array(p.mask)
    is_bits = mask.max(initial=0) >= 2**23
    return (mask.astype(np.int32).view(np.float32) if is_bits else mask).astype(int)


def _yolo_shapes(p: Params, shapes: Sequence[Shape], outputs: int) -> list[Shape]:
    channels = p.num_box * (5 + p.num_class)
    require(
        all(len(shape) == 3 and shape[0] == channels for shape in shapes),
        f"its inputs have shapes {list(shapes)}, but must each be ({channels}, h, w).",
    )
    require(
        len(p.mask) >= p.num_box * len(shapes)
        and len(p.anchors_scale) >= len(shapes)
        and all(0 <= each < len(p.biases) // 2 for each in _anchors(p)),
        "it needs an anchors_scale for each input, and a mask that names an anchor for each box.",
    )
    return _DETECTIONS


def _yolo(p: Params, inputs: Outputs, weights: Mapping[str, Array]) -> Outputs:
    anchors, found = np.array([p.biases[2 * i : 2 * i + 2] for i in _anchors(p)]), []
    for index, x in enumerate(inputs):
        grid = np.array(x.shape[:0:-1])
        image = (np.float32(p.anchors_scale[index]) * grid.astype(np.float32)).astype(int)
        x = np.moveaxis(x.reshape(p.num_box, -1, *x.shape[1:]), 1, -1)
        sizes = np.exp(x[..., 2:4]) * anchors[index * p.num_box :][: p.num_box, None, None] / image
        boxes = _corners((_cells(*grid[::-1]) + expit(x[..., :2])) / grid, sizes)
        # As ncnn brackets it, which is not the product of the two sigmoids.
        scores = 1 / (1 + np.exp(-x[..., 4]) * (1 + np.exp(-x[..., 5:].max(-1))))
        labels = x[..., 5:].argmax(-1) + 1
        found.append(np.column_stack([labels.ravel(), scores.ravel(), boxes.reshape(-1, 4)]))
    rows = np.concatenate(found)
    return [_suppressed(_by_score(rows[rows[:, 1] >= p.confidence_threshold]), p.nms_threshold)]


def _float(name: str, id: int, default: float) -> Param:
    return Param(name, id, default, kind="float")


def _floats(first: int, *names: str) -> list[Param]:
    return [Param(name, id, (), kind="floats") for id, name in enumerate(names, first)]


def _variance_params(first: int) -> list[Param]:
    return [_float(f"variance_{i}", first + i, 0.1 if i < 2 else 0.2) for i in range(4)]


_PRIOR = (
    *_floats(0, "min_sizes", "max_sizes", "aspect_ratios"),
    *_variance_params(3),
    flag("flip", 7, 1),
    flag("clip", 8),
    Param("image_width", 9),
    Param("image_height", 10),
    _float("step_width", 11, _UNSET),
    _float("step_height", 12, _UNSET),
    _float("offset", 13, 0),
    flag("step_mmdetection", 14),
    flag("center_mmdetection", 15),
)
_SSD = (
    Param("num_class", 0),
    _float("nms_threshold", 1, 0.05),
    Param("nms_top_k", 2, 300, least=0),
    Param("keep_top_k", 3, 100, least=0),
    _float("confidence_threshold", 4, 0.5),
    *_variance_params(5),
)
_YOLO = (
    Param("num_class", 0, 20, least=1),
    Param("num_box", 1, 5, least=1),
    _float("confidence_threshold", 2, 0.01),
    _float("nms_threshold", 3, 0.45),
    *_floats(4, "biases", "mask", "anchors_scale"),
)

LAYERS = (
    WholeLayer("PriorBox", _PRIOR, _prior_shapes, _priors, is_narrowed=False),
    WholeLayer("DetectionOutput", _SSD, _ssd_shapes, _ssd, is_narrowed=False),
    WholeLayer("Yolov3DetectionOutput", _YOLO, _yolo_shapes, _yolo, is_narrowed=False),
)
