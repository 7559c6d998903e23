"""Forms of ONNX's operators. A list holds alternatives, and None leaves the argument out.

A form is tried at every version of its operator whose schema admits it.
"""

from itertools import product

import numpy as np
from onnx.parser import parse_graph

_rng = np.random.default_rng(0)
FORMS = {}


def form(names, *inputs, outputs=1, opsets=range(1, 99), **attributes):
    choices = [
        each if isinstance(each, list) else [each] for each in (*inputs, *attributes.values())
    ]
    for name, chosen in product(names.split(), product(*choices)):
        arrays = [_array(each) for each in chosen[: len(inputs)]]
        while arrays and arrays[-1] is None:
            arrays.pop()
        given = zip(attributes, chosen[len(inputs) :], strict=True)
        given = {key: value for key, value in given if value is not None}
        FORMS.setdefault(name, []).append((arrays, given, outputs, opsets))


def _array(value):
    if value is None or isinstance(value, np.ndarray | np.generic):
        return value if value is None else np.asarray(value)
    array = np.array(value)
    return array.astype(np.float32) if array.dtype.kind == "f" else array


def f(*shape, low=-2, high=2):
    return np.asarray(_rng.uniform(low, high, shape), np.float32)


def p(*shape):
    return f(*shape, low=0.1, high=0.9)


def i(*shape, low=-9, high=9, dtype="int64"):
    return np.asarray(_rng.integers(low, high, shape), dtype)


def u8(*shape):
    return i(*shape, low=0, high=256, dtype="uint8")


def s8(*shape):
    return i(*shape, low=-60, high=60, dtype="int8")


def b(*shape):
    return i(*shape) > 0


def since(opset):
    return range(opset, 99)


X, LINE, CUBE, ROWS = f(2, 4, 7, 6), f(2, 4, 7), f(1, 4, 3, 5, 4), f(3, 4)
TIES, NOTHING = np.rint(f(2, 3, 4, 5) * 2) / 2, f(0)
ODD = np.array([np.nan, np.inf, -np.inf, 0, -1, 1], np.float32)
AXES, FLAG = [None, 0, 1, 2, -1], [None, 1]
SAME = ["SAME_UPPER", "SAME_LOWER", "VALID"]

# Pointwise
form("Abs Neg Sign Ceil Floor Round Relu Identity", [TIES, f()])
form("Abs Neg Sign", i(3, 4, dtype="int32"))
form("Asinh Atan Cos Cosh Sin Sinh Tan Tanh Erf Exp Sigmoid Softplus Softsign", [X, f()])
form("HardSwish Mish Gelu Swish Elu Selu Celu HardSigmoid LeakyRelu ThresholdedRelu Shrink", X * 3)
form("Sigmoid Softplus Tanh Mish Elu", X * 500)
form("Acos Asin Atanh Log Sqrt Reciprocal", p(3, 4))
form("Acosh", p(3, 4) + 1)
form("Elu Selu Celu HardSigmoid LeakyRelu ThresholdedRelu Swish", X, alpha=0.3)
form("Selu", X, gamma=2.0)
form("HardSigmoid", X, beta=0.2)
form("Shrink", X, bias=0.3, lambd=0.7)
form("Gelu", X, approximate="tanh")
form("IsNaN IsInf", ODD)
form("IsInf", ODD, detect_negative=[0, 1], detect_positive=[0, 1])
form("Clip", X, min=[None, -0.5], max=[None, 0.7])
form("Clip", X, [None, -0.5, 1.0], [None, 0.7])
form("Dropout", X, ratio=[None, 0.3])
form("Dropout", X, 0.3, [None, False], outputs=2)
form("Cast", [TIES * 3, i(5), b(5)], to=[1, 3, 6, 7, 9, 10, 11])
form("CastLike", TIES * 3, [i(1), f(1), b(1)])
form("BitCast", X, to=6)
form("BitCast", i(5, low=10**9, high=11 * 10**8, dtype="int32"), to=1)
form("Add Sub Mul Div PRelu", X, [f(), f(6), f(4, 1, 1), f(2, 4, 7, 6)], opsets=since(7))
form("PRelu", f(2, 4, 4, 4), f(4), opsets=since(7))
form("Add Sub Mul Div", i(3, 4), i(4, low=1) * np.array([1, -1, 1, -1]))
form("Pow", p(3, 4), [f(4), f(), i(4, low=-2, high=3)])
form("Pow", i(3, 4, low=1), [i(4, low=0, high=3), 2.0])
form("Mod", i(3, 4), (3, -3, 4, -4), fmod=[None, 1])
form("Mod", X, f(6), fmod=1)
form("Max Min Sum Mean", X, [None, X[::-1]])
form("Max Min Sum Mean", f(6), X, f(7, 1), opsets=since(8))
form("Equal Greater Less GreaterOrEqual LessOrEqual", TIES, TIES[0, 0])
form("Equal", i(3, 4, high=-6), i(4, high=-6))
form("And Or Xor", b(3, 4), b(4))
form("Not", b(3, 4))
form("BitwiseAnd BitwiseOr BitwiseXor", i(3, 4), i(4))
form("BitwiseNot", i(3, 4))
form("BitShift", u8(3, 4), u8(4) % 8, direction=["LEFT", "RIGHT"])
form("Where", b(7, 1), X, f(6))

# Along axes
REDUCE = "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin"
REDUCE += " ReduceProd ReduceSum ReduceSumSquare"
form("Softmax LogSoftmax Hardmax", [TIES, LINE, X * 300], axis=AXES)
form("Softmax LogSoftmax Hardmax", ROWS, axis=[None, 0])
form(REDUCE, p(2, 3, 4), axes=[None, (1,), (-1, 0)], keepdims=[None, 0])
form(REDUCE, p(2, 3, 4), [None, i(0), (1,), (-1, 0)], keepdims=[None, 0], noop_with_empty_axes=FLAG)
form("ReduceL1 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum", i(3, 4, dtype="int32"))
form("ArgMax ArgMin", TIES, axis=AXES, keepdims=[None, 0], select_last_index=FLAG)
form("CumSum CumProd", LINE, [0, -1], exclusive=FLAG, reverse=FLAG)
form("TopK", [X, TIES], k=2, axis=[None, 1], outputs=2)
form("TopK", [X, TIES], (2,), axis=[None, 1], largest=[None, 0], outputs=2)
form("LpNormalization", [X, TIES * 0], axis=[None, 1], p=[None, 1])
form("MeanVarianceNormalization", X, axes=[None, (2, 3), (1, 2, 3)])
form("LRN", [X, f(1, 7, 2, 3)], size=[1, 3, 5], alpha=[None, 0.5], beta=[None, 0.5], bias=2.0)
form(
    "BatchNormalization", [X, LINE, ROWS], f(4), f(4), f(4), p(4), epsilon=[None, 0.1], momentum=0.9
)
form("BatchNormalization", LINE, f(4, 7), f(4, 7), f(4, 7), p(4, 7), spatial=0)
form("BatchNormalization", X, f(4), f(4), f(4), p(4), training_mode=1, outputs=3)
form("InstanceNormalization", [X, LINE, CUBE], f(4), f(4), epsilon=[None, 0.1])
form(
    "GroupNormalization",
    [X, LINE],
    f(4),
    f(4),
    num_groups=[1, 2, 4],
    epsilon=[None, 0.1],
    opsets=since(21),
)
form("LayerNormalization", X, f(6), [None, f(6)], epsilon=[None, 0.1], outputs=3)
form("LayerNormalization RMSNormalization", X, f(7, 6), axis=[2, -2])
form("RMSNormalization", X, f(6), epsilon=[None, 0.1])
form(
    "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss",
    LINE,
    i(2, 7, low=0, high=4),
    [None, p(4)],
    reduction=[None, "none", "sum"],
    ignore_index=FLAG,
)

# Products
form("MatMul", [X, f(6), f(5, 6)], [f(6), f(6, 3), f(4, 6, 3)])
form(
    "Gemm",
    ROWS,
    f(4, 5),
    [None, f(5), f(3, 1), f(3, 5), f()],
    alpha=[None, 0.5, 0.0],
    beta=[None, 2.0],
)
form("Gemm", f(4, 4), f(4, 4), f(4), transA=FLAG, transB=FLAG)
form("Einsum", LINE, f(7, 3), equation=["bij,jk->bik", "...j,jk", "bij, jk -> k"])
form("Det", [f(3, 3), f(2, 3, 3)])

# Windows
for x, kernel in ((LINE, (3,)), (X, (3, 2)), (CUBE, (2, 3, 2))):
    rank = len(kernel)
    steps = {"strides": [None, (2, 2, 2)[:rank]]}
    spread = {"dilations": [None, (2, 1, 2)[:rank]]}
    pads = {"pads": [None, (1, 0, 1, 0, 1, 1)[: 2 * rank], (1,) * 2 * rank]}
    for group, outputs in ((1, 3), (2, 6), (4, 4)):
        operands = x, f(outputs, 4 // group, *kernel), [None, f(outputs)]
        form("Conv", *operands, group=group, **steps, **spread, **pads)
        form("Conv", *operands, group=group, **steps, auto_pad=SAME)
        operands = x, f(4, outputs // group, *kernel), [None, f(outputs)]
        form("ConvTranspose", *operands, group=group, **steps, **spread, **pads)
        form("ConvTranspose", *operands, group=group, **steps, **spread, auto_pad=SAME)
        form("ConvTranspose", *operands, group=group, strides=(4,) * rank, auto_pad=[None, *SAME])
        twice = {"group": group, "strides": (2,) * rank}
        form("ConvTranspose", *operands, **twice, **pads, output_padding=(1, 0, 1)[:rank])
        form("ConvTranspose", *operands, **twice, auto_pad=SAME, output_padding=(1,) * rank)
        whole = [2 * (n - 1) + k for n, k in zip(x.shape[2:], kernel, strict=True)]
        sizes = [tuple(n + more for n in whole) for more in (-3, -2, -1, 0, 1)]
        form("ConvTranspose", *operands, **twice, output_shape=sizes, auto_pad=[None, *SAME[:2]])
    window = {"kernel_shape": kernel, "ceil_mode": FLAG, **steps}
    form("MaxPool LpPool", x, **window, **spread, **pads)
    form(
        "MaxPool LpPool AveragePool",
        x,
        kernel_shape=kernel,
        strides=(3, 4, 2)[:rank],
        ceil_mode=FLAG,
    )
    form("MaxPool LpPool", x, **window, auto_pad=SAME)
    form("MaxPool", x, **window, **spread, **pads, storage_order=FLAG, outputs=2)
    form("LpPool", x, **window, p=[1, 3])
    form("AveragePool", x, **window, **spread, **pads, count_include_pad=FLAG)
    form("AveragePool", x, **window, auto_pad=SAME, count_include_pad=FLAG)
    form("GlobalAveragePool GlobalMaxPool GlobalLpPool", x)
form(
    "AveragePool",
    X,
    kernel_shape=(3, 3),
    strides=[(2, 2), (3, 4)],
    pads=[None, (1, 1, 1, 1), (0, 0, 2, 2)],
    ceil_mode=1,
    count_include_pad=FLAG,
)
form(
    "MaxPool",
    [s8(1, 2, 5, 5), X],
    kernel_shape=(2, 2),
    pads=[None, (1, 1, 1, 1)],
    strides=[None, (2, 2)],
)
form("AveragePool MaxPool LpPool", f(1, 1, 2, 5), kernel_shape=(3, 2), strides=(2, 2), ceil_mode=1)
form("GlobalLpPool", X, p=[1, 3])
form(
    "MaxUnpool",
    f(1, 1, 2, 2),
    np.array([[[[1, 3], [9, 14]]]]),
    [None, (1, 1, 5, 5)],
    kernel_shape=(2, 2),
    strides=(2, 2),
)
form("DeformConv", f(1, 4, 4, 4), f(2, 4, 2, 2), f(1, 8, 3, 3), [None, f(2)], [None, p(1, 4, 3, 3)])
form("Col2Im", f(2, 8, 12), (4, 5), (2, 2))
form("Col2Im", f(1, 8, 6), (4, 5), (2, 2), strides=(2, 2), pads=(1, 1, 1, 0), dilations=(2, 1))
BOXES, BATCH = np.array([[0.5, 1, 4, 5.2], [2, 2, 2.4, 2.3]], np.float32), (1, 0)
form(
    "RoiAlign",
    X,
    BOXES,
    BATCH,
    output_height=2,
    output_width=3,
    sampling_ratio=[None, 2],
    spatial_scale=[None, 0.5],
    mode=[None, "max"],
    coordinate_transformation_mode=[None, "output_half_pixel"],
)

# Resampling
SMALL = f(1, 2, 4, 5)
SCALES = [(1.0, 1.0, 2.0, 3.0), (1.0, 1.0, 1.5, 1.7), (1.0, 1.0, 0.6, 0.5)]
SIZES = [(1, 2, 8, 7), (1, 2, 3, 1)]
PLACE = "coordinate_transformation_mode"
PLACES = {PLACE: [None, "asymmetric", "align_corners", "pytorch_half_pixel"]}
NEAREST = {**PLACES, "nearest_mode": [None, "floor", "ceil", "round_prefer_ceil"]}
form("Upsample", SMALL, scales=SCALES[:2], mode=[None, "linear"])
form("Upsample", SMALL, SCALES[:2], mode=[None, "linear"], opsets=[9])
form("Resize", SMALL, SCALES, mode=[None, "linear"], opsets=[10])
form("Resize", SMALL, NOTHING, SCALES, **NEAREST)
form("Resize", SMALL, NOTHING, SCALES, **PLACES, mode=["linear", "cubic"])
form("Resize", SMALL, NOTHING, NOTHING, SIZES, **PLACES, mode=[None, "linear", "cubic"])
form("Resize", SMALL, NOTHING, SCALES, **NEAREST | {PLACE: "tf_half_pixel_for_nn"}, opsets=[11])
form(
    "Resize",
    SMALL,
    None,
    SCALES,
    **{PLACE: "half_pixel_symmetric"},
    mode="linear",
    opsets=since(19),
)
form(
    "Resize",
    SMALL,
    None,
    SCALES,
    mode="cubic",
    cubic_coeff_a=-0.5,
    exclude_outside=1,
    opsets=since(13),
)
form("Resize", SMALL, None, SCALES, mode=["linear", "cubic"], antialias=1)
form(
    "Resize",
    SMALL,
    None,
    None,
    (6, 6),
    axes=[(2, 3), (3, 2)],
    keep_aspect_ratio_policy=[None, "not_larger", "not_smaller"],
)
form(
    "Resize",
    SMALL,
    (0.0, 0.0, 0.2, 0.3, 1.0, 1.0, 1.2, 0.8),
    NOTHING,
    SIZES,
    mode="linear",
    coordinate_transformation_mode="tf_crop_and_resize",
    extrapolation_value=7.0,
)
form("Resize", [LINE[:1], u8(1, 4, 7)], NOTHING, (1.0, 1.0, 2.0))
form("Resize", u8(1, 1, 4, 5), NOTHING, (1.0, 1.0, 2.0, 4.0), mode="linear")
form("Resize", CUBE, NOTHING, (1.0, 1.0, 2.0, 0.6, 1.5), mode=[None, "linear"])
# Sizes and places that float32 and float64 round to different sides
NEAR = [(1.0, 1.0, 0.7, 0.9), (1.0, 1.0, 1.05, 1.05), (1.0, 1.0, 1.05, 2.0)]
form("Resize", f(1, 1, 10, 10), NOTHING, NEAR, mode=[None, "linear", "cubic"])
for n, size in product((3, 6, 7, 10, 14), (1, 5, 9, 20, 21, 46)):
    form("Resize", f(1, 1, 2, n), None, None, (1, 1, 2, size), **NEAREST, opsets=[13])
GRID = {"padding_mode": [None, "border", "reflection"], "align_corners": FLAG}
form("GridSample", SMALL, f(1, 3, 2, 2), mode=[None, "nearest", "bicubic"], **GRID, opsets=[16])
form("GridSample", SMALL, f(1, 3, 2, 2), mode=[None, "nearest", "cubic"], **GRID, opsets=since(20))
form("AffineGrid", f(2, 2, 3), (2, 1, 3, 4), align_corners=FLAG)

# Moves
form("Concat", X, X[::-1], axis=[0, 1, -1])
form("Flatten", X, axis=[None, 0, 2, 4])
form("Flatten", X, axis=-1, opsets=since(11))
form("Reshape", X, [(0, -1), (4, 0, -1, 3)])
form("Reshape", f(0, 3), (3, 0), allowzero=1)
form("Transpose", X, perm=[None, (0, 2, 3, 1)])
form("Squeeze", f(1, 3, 1, 2, 1), axes=[None, (0,), (2, 0), (-1, 0), (-3, -1)])
form("Squeeze", f(1, 3, 1, 2, 1), [(0,), (2, 0), (-1, 0), (-3, -1)])
form("Unsqueeze", ROWS, axes=[(0,), (1, 3), (3, 0), (-1, 0), (-1, -2)])
form("Unsqueeze", ROWS, [(0,), (1, 3), (3, 0), (-1, 0), (-1, -2)])
form("Shape Size NonZero", [TIES, f(1)])
form("Shape", X, start=[None, 1, -2, -9], end=[None, 0, -1, 9])
form("Slice", X, starts=(1, -3), ends=[(99, -1), (0, 2)], axes=[None, (3, 2)])
form("Slice", X, (1, -3), (2**62, -1), [None, (-1, 2)], [None, (2, 1)])
form("Slice", X, [(-1,), (99,), (-99,)], [(-(2**62),), (1,)], (2,), [(-1,), (-2,)])
form("Split", X, axis=[None, 1, -1], outputs=2, opsets=range(18))
form("Split", X, split=(1, 3), axis=1, outputs=2)
form("Split", X, (2, 0, 5), axis=-2, outputs=3, opsets=since(13))
form("Split", X, num_outputs=3, axis=[2, 3], outputs=3)
form(
    "Pad",
    ROWS,
    pads=[(1, 0, 2, 3), (0, -1, 1, 2)],
    mode=[None, "reflect", "edge"],
    value=[None, 1.5],
)
form("Pad", ROWS, [(1, 0, 2, 2), (0, -1, -1, 2)], [None, 1.5], mode=[None, "reflect", "edge"])
form("Pad", X, (1, 2), None, [(1,), (-1,)], mode=[None, "wrap"], opsets=since(19))
form("Pad", X, (1, 2), 1.5, (-1,))
form("CenterCropPad", X, [(4, 9), (10, 3)], axes=[(2, 3), (-1, 1)])
form("Tile", ROWS, (2, 3))
form("Expand", f(3, 1), [(2, 1, 4), (1,)])
form("DepthToSpace", f(1, 8, 2, 3), blocksize=2, mode=[None, "CRD"])
form("SpaceToDepth", f(1, 2, 4, 6), blocksize=2)
form("Trilu", LINE, [None, 1, -2], upper=[None, 0])
form("ReverseSequence", f(3, 3, 2), (1, 3, 2), batch_axis=0, time_axis=1)
form("ReverseSequence", f(3, 3, 2), (1, 3, 2))
form("Gather", X, [1, -1, i(2, 3, low=-2, high=2)], axis=AXES)
form("GatherElements", X, [i(2, 4, 7, 6, low=-2, high=2), i(1, 2, 3, 2, low=0, high=2)], axis=AXES)
form("GatherND", X, [i(2, 3, 2, low=-2, high=2), i(2, 1, low=0, high=2)], batch_dims=FLAG)
form("Scatter ScatterElements", ROWS, np.array([[1, 0, 2], [0, 2, 1]]), f(2, 3), axis=[None, 1, -1])
form("ScatterND", X, np.array([[1, 0], [0, -1]]), f(2, 7, 6))
for reductions, opset in ((["add", "mul"], 16), (["max", "min"], 18)):
    form(
        "ScatterElements",
        ROWS,
        np.array([[1, 1, -1]]),
        f(1, 3),
        axis=1,
        reduction=reductions,
        opsets=since(opset),
    )
    form(
        "ScatterND", ROWS, np.array([[1], [1]]), f(2, 4), reduction=reductions, opsets=since(opset)
    )
form("TensorScatter", X, f(2, 4, 2, 6), [None, (1, 4)])
form("Compress", ROWS, (True, False, True), axis=[None, 0, -1])
form("Unique", [TIES.ravel(), TIES[0, 0]], sorted=[None, 0], axis=[None, 0], outputs=4)
form("Unique", TIES, sorted=[None, 0])
form("OneHot", i(2, 3, low=0, high=7), 5, (0.5, 2.0), axis=[None, 0, 1])
form("OneHot", (-1, -7, 2), 5, (0.5, 2.0), opsets=since(11))
form(
    "NonMaxSuppression",
    np.sort(p(1, 9, 4)),
    p(1, 2, 9),
    [None, (4,)],
    (0.1,),
    [None, (0.4,)],
    center_point_box=FLAG,
)

# Sources
form("Constant", value=[ROWS, i(3)])
form("Constant", value_float=1.5)
form("Constant", value_ints=(1, 2))
form("ConstantOfShape", [(2, 3), i(0)], value=[None, f(1), i(1)])
form("EyeLike", ROWS, k=[None, 1, -1], dtype=[None, 7])
form("Range", 1, [9, -4], [3, -2])
form("Range", 0.5, 3.1, 0.25)
form("BlackmanWindow HammingWindow HannWindow", 9, periodic=[None, 0])
form("MelWeightMatrix", 4, 32, 8000, 100.0, 3000.0)
form("DFT", [f(2, 6, 4, 1), f(2, 6, 4, 2)], [None, 4], inverse=FLAG, axis=[None, 2])
form("DFT", f(2, 6, 4, 1), None, [None, 1], onesided=FLAG)
form("STFT", f(1, 20, 1), 4, [None, p(8)], 8, onesided=[None, 0])

# Quantisation
form("QuantizeLinear", [TIES * 40, X], [0.5, 0.013], [None, u8(), s8()])
form("QuantizeLinear", X * 50, p(4), [None, u8(4), s8(4)], axis=[None, -3], opsets=since(13))
form("QuantizeLinear", ROWS * 50, p(3, 2), s8(3, 2), block_size=2)
for q in (u8, s8):
    form("DequantizeLinear", q(3, 4), [p(), p(1)], [None, q()])
    form("DequantizeLinear", q(4, 4, 2), p(4), [None, q(4)], axis=[None, 0, -2], opsets=since(13))
    form("DequantizeLinear", q(3, 4), p(3, 2), q(3, 2), block_size=2)
    form("MatMulInteger", u8(2, 3, 4), q(4, 5), [None, u8()], [None, q(), q(5)])
    form("QLinearMatMul", u8(3, 4), 0.02, u8(), q(4, 5), 0.013, q(), 0.11, u8())
    form(
        "QLinearConv",
        u8(1, 4, 5, 5),
        0.02,
        u8(),
        q(4, 2, 3, 2),
        [0.013, p(4) / 30],
        q(),
        0.3,
        u8(),
        [None, i(4, dtype="int32") * 99],
        group=2,
        pads=[None, (1, 0, 1, 1)],
    )
form("DequantizeLinear", i(4, dtype="int32") * 9999, p())
form("DynamicQuantizeLinear", [X, p(5), -p(5), f(3) * 0], outputs=3)
form(
    "ConvInteger",
    u8(1, 4, 5, 5),
    u8(4, 2, 3, 2),
    [None, u8()],
    [None, u8()],
    group=2,
    pads=[None, (1, 0, 1, 1)],
)

# Sequences of tokens
for name, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
    for direction, n in ((None, 1), ("reverse", 1), ("bidirectional", 2)):
        operands = f(5, 2, 4), f(n, gates * 3, 4) / 2, f(n, gates * 3, 3) / 2
        bias, state = f(n, gates * 6), f(n, 2, 3)
        common = {"hidden_size": 3, "direction": direction, "outputs": 2 + (name == "LSTM")}
        lengths = [None, np.array([5, 5], np.int32), np.array([3, 5], np.int32)]
        form(name, *operands, [None, bias], lengths, [None, state], **common)
        form(name, *operands, bias, **common, clip=0.5)
        form(
            name,
            *operands,
            bias,
            **common,
            activations=("Relu", "Softsign", "Tanh")[: min(gates, gates // 2 + 1)] * n,
        )
        if name == "GRU":
            form(name, *operands, bias, **common, linear_before_reset=1)
        if name == "LSTM":
            form(
                name,
                *operands,
                bias,
                None,
                state,
                f(n, 2, 3),
                [None, f(n, 9)],
                **common,
                input_forget=FLAG,
            )
PAIRS = [("LeakyRelu", "HardSigmoid"), ("Affine", "ScaledTanh"), ("Elu", "ThresholdedRelu")]
form(
    "RNN",
    f(5, 2, 4),
    f(2, 3, 4),
    f(2, 3, 3),
    hidden_size=3,
    direction="bidirectional",
    activations=[*PAIRS, ("Softplus", "Sigmoid")],
    activation_alpha=(0.3, 0.6),
    activation_beta=(0.4, 0.2),
)
form(
    "GRU",
    f(5, 2, 4),
    f(1, 9, 4),
    f(1, 9, 3),
    None,
    np.array([0, 2], np.int32),
    f(1, 2, 3),
    hidden_size=3,
    activations=("HardSigmoid", "Tanh"),
    outputs=2,
)
form(
    "CausalConvWithState",
    LINE,
    f(4, 1, 3),
    f(4),
    [None, f(2, 4, 2)],
    activation=[None, "silu"],
    outputs=2,
)
form(
    "LinearAttention",
    f(2, 3, 8),
    f(2, 3, 8),
    f(2, 3, 8),
    q_num_heads=2,
    kv_num_heads=2,
    update_rule="linear",
    outputs=2,
)
form(
    "Attention",
    f(2, 4, 3, 8),
    f(2, 2, 5, 8),
    f(2, 2, 5, 6),
    [None, f(3, 5)],
    is_causal=FLAG,
    scale=[None, 0.2],
    softcap=[None, 1.5],
)
form(
    "Attention",
    f(2, 3, 16),
    f(2, 3, 16),
    f(2, 3, 8),
    [None, np.tri(3, dtype=bool)],
    q_num_heads=2,
    kv_num_heads=2,
)
form("RotaryEmbedding", f(2, 2, 3, 8), f(9, 4), f(9, 4), i(2, 3, low=0), interleaved=FLAG)
form("RotaryEmbedding", f(2, 3, 16), f(2, 3, 2), f(2, 3, 2), num_heads=2, rotary_embedding_dim=4)
form(
    "TfIdfVectorizer",
    i(2, 6, low=1, high=4),
    mode="TF",
    min_gram_length=1,
    max_gram_length=2,
    max_skip_count=0,
    ngram_counts=(0, 2),
    ngram_indexes=(0, 1, 2),
    pool_int64s=(1, 2, 2, 3),
)

# Subgraphs. Their x2 is the node's third operand.
TURN = """g (int64 n, bool on, float[3,4] s) => (bool more, float[3,4] t, float[3,4] u, int64 m) {
    t = Add(s, x2) u = Neg(s) m = Identity(n) two = Constant<value = float {2}>()
    turn = Cast<to=1>(n) more = %s }"""
form("Loop", [None, 2, 9], True, ROWS, body=parse_graph(TURN % "Less(turn, two)"), outputs=3)
form("Loop", 3, None, ROWS, body=parse_graph(TURN % "Identity(on)"), outputs=3)
SUM = parse_graph(
    "g (float[4] s, float[4] a) => (float[4] t, float[4] u) { t = Add(s, a) u = Neg(t) }"
)
WAYS = {
    f"scan_{side}_{way}": [None, (1,)]
    for side in ("input", "output")
    for way in ("axes", "directions")
}
form("Scan", f(4), f(4, 4), body=SUM, num_scan_inputs=1, **WAYS, outputs=2, opsets=since(9))
SIDE = "g () => (float[2] z) { z = Constant<value = float[2] {%d, 3}>() }"
form("If", [True, False], then_branch=parse_graph(SIDE % 1), else_branch=parse_graph(SIDE % 2))
