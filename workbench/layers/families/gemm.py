"""Gemm and MatMul. Axes have letters, as in einsum: (m, k) times (k, n), and _ for a length of 1."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from workbench.errors import require
from workbench.layers.quantization import (
    LARGEST,
    USUAL_SCALES,
    dequantized,
    descale,
    int8_weight,
    quantized_rows,
    scale_weight,
    summing_integers,
    to_int8,
)
from workbench.layers.record import Layer, Param, Params, Shapes, Weight, check_rank, flag, sample
from workbench.numerics.arrays import Array, Shape
from workbench.programs.graph import (
    Node,
    divide,
    guarded,
    matmul,
    reduce,
)
from workbench.tensors.placement import Placement

# By constant_broadcast_type_C; -1 means that there is no C.
_C_AXES = {0: "_", 1: "m", 2: "m_", 3: "mn", 4: "_n"}


@dataclass(frozen=True)
class Operand:
    source: int | str  # an input's index or a weight's name
    axes: str

    def among(self, inputs: Sequence[Any], weights: Mapping[str, Any]) -> Any:
        return inputs[self.source] if isinstance(self.source, int) else weights[self.source]


def _constants(p: Params) -> dict[str, Operand]:
    axes = _matrix_axes(p) | {"C": _C_AXES.get(p.constant_broadcast_type_C, "")}
    return {
        name: Operand(f"{name}_data", letters)
        for name, letters in axes.items()
        if letters and p[f"constant{name}"]
    }


def _matrix_axes(p: Params) -> dict[str, str]:
    return {"A": "km" if p.transA else "mk", "B": "nk" if p.transB else "kn"}


def _lengths(p: Params, found: Mapping[str, Operand], shapes: Shapes) -> dict[str, int]:
    """Those of the inputs A and B, and for the rest those that the parameters give."""
    lengths = {"m": p.constantM, "n": p.constantN, "k": p.constantK, "_": 1}
    for each in (found["B"], found["A"]):
        if isinstance(each.source, int):
            lengths.update(zip(each.axes, shapes[each.source], strict=True))
    return lengths


def operands(p: Params, shapes: Shapes) -> dict[str, Operand]:
    """A, B and C if there is one. Those that are not constant are the inputs, in that order."""
    found, names = _constants(p), [name for name in "ABC" if not p[f"constant{name}"]]
    require(
        len(names) - ("C" in names) <= len(shapes) <= len(names),
        f"constantA, constantB and constantC leave the inputs {names}, of which only C is"
        f" optional, but it got {len(shapes)}.",
    )
    for index, (name, shape) in enumerate(zip(names, shapes, strict=False)):
        if name == "C":
            found[name] = Operand(index, _broadcast(shape, _lengths(p, found, shapes)))
        else:
            require(
                len(shape) >= 2 and shape[1:-1] in ((), (1,)),
                f"{name} has shape {shape}, but must be (rows, columns) or (rows, 1, columns).",
            )
            found[name] = Operand(index, ("_" * (len(shape) - 2)).join(_matrix_axes(p)[name]))
    return found


def _broadcast(shape: Shape, lengths: Mapping[str, int]) -> str:
    # A vector that fits both ways is a row.
    forms = {tuple(lengths[a] for a in axes): axes for axes in ("_", "m", "n", "m_", "mn", "_n")}
    require(shape in forms, f"C has shape {shape}, but must be one of {list(forms)}.")
    return forms[shape]


def output_axes(p: Params) -> str:
    return ("_" * p.output_N1M).join("nm" if p.output_transpose else "mn")


def _derive(p: Params, shapes: Shapes) -> dict[str, Any]:
    """The sizes that constants need, and any others that were given, so that they are verified."""
    found = operands(p, shapes)
    lengths, needed = _lengths(p, found, shapes), "".join(c.axes for c in _constants(p).values())
    derived = {}
    for axis in "mnk":
        name = f"constant{axis.upper()}"
        require(lengths[axis], f"{name} must be given, as no input has that axis.")
        if axis in needed or p[name]:
            derived[name] = lengths[axis]
    return derived


def _shapes(p: Params, shapes: Shapes) -> Shapes:
    found = operands(p, shapes)
    lengths, b = _lengths(p, found, shapes), found["B"]
    if isinstance(b.source, int):
        require(
            shapes[b.source][b.axes.index("k")] == lengths["k"],
            f"B has shape {shapes[b.source]}, which with transB={p.transB} does not fit the"
            f" {lengths['k']} terms that A has with transA={p.transA}.",
        )
    return [tuple(lengths[axis] for axis in output_axes(p))]


def _weights(p: Params) -> dict[str, Weight]:
    lengths = {"m": p.constantM, "n": p.constantN, "k": p.constantK, "_": 1}
    weights, scales = {}, {}
    for name, each in _constants(p).items():
        shape = tuple(lengths[axis] for axis in each.axes)
        weights[f"{name}_data"] = Weight(shape, tagged=True, narrowed=not p.quantize_term)
        if p.quantize_term and name != "C":
            weights[f"{name}_data"] = int8_weight(shape)
            count = p.constantM if name == "A" else 1
            scales[f"{name}_data_int8_scales"] = scale_weight(count, *USUAL_SCALES)
    return weights | scales


def _arranged(x: Node, axes: str, order: str) -> Node:
    """With its axes in this order. Those that only one of the two has are of length 1."""
    lengths = dict(zip(axes, x.shape, strict=True))
    moved = x.transpose(*sorted(range(len(axes)), key=lambda i: order.find(axes[i])))
    return moved.reshape(*(lengths.get(axis, 1) for axis in order))


def _times(x: Node, factor: float) -> Node:
    return x if factor == 1 else x * factor


def _gemm(p: Params, *inputs: Node, **weights: Node) -> Node:
    order = {"A": "mk", "B": "kn", "C": "mn"}
    x = {
        name: _arranged(each.among(inputs, weights), each.axes, order[name])
        for name, each in operands(p, [x.shape for x in inputs]).items()
    }
    bias = _times(x["C"], p.beta) if "C" in x else None
    if p.quantize_term:
        a, a_scales = _in_int8(x["A"], weights.get("A_data_int8_scales"), {1: "k"})
        b, b_scale = _in_int8(x["B"], weights.get("B_data_int8_scales"), {0: "k", 1: "n"})
        y = dequantized(matmul(a, b, integer=True), descale(a_scales, b_scale), bias)
    else:
        y = matmul(x["A"], x["B"], bias)
    return _arranged(_times(y, p.alpha), "mn", output_axes(p))


def _in_int8(x: Node, scales: Node | None, along: dict[int, str]) -> tuple[Node, Node]:
    """A constant comes with its scales. An input gets them from its largest magnitude."""
    if scales is not None:
        return x, scales.reshape(-1, 1)
    scales = divide(LARGEST, guarded(reduce("max", abs(x), along), 0, LARGEST), fast=None)
    return to_int8(x, scales), scales


def _quantize(p: Params, inputs: Sequence[Array], given: Mapping[str, Array]) -> dict[str, Any]:
    weights = dict(given)
    if p.quantize_term:
        return {}
    if p.constantA:
        a = weights["A_data"]
        rows, weights["A_data_int8_scales"] = quantized_rows(a.T if p.transA else a)
        weights["A_data"] = rows.T if p.transA else rows
    if p.constantB:
        whole, weights["B_data_int8_scales"] = quantized_rows(weights["B_data"][None])
        weights["B_data"] = whole[0]
    return {"quantize_term": 1, "weights": weights}


def _place(p: Params, placement: Placement) -> Placement:
    y = placement.outputs[0]
    placement = summing_integers(p, placement) if p.quantize_term else placement
    dtype = "float32" if p.output_elemtype and y.dtype != "float64" else y.dtype
    return replace(placement, outputs=(replace(y, pack=p.output_elempack or y.pack, dtype=dtype),))


def matmul_axes(p: Params, shapes: Shapes) -> tuple[str, str, str]:
    """Of A, B and the output. As in numpy, batches line up at the right and a vector loses its axis."""
    a, b = (
        "k" if len(shape) == 1 else f"cd{matrix}"[-len(shape) :]
        for shape, matrix in zip(shapes, ("mk", "nk" if p.transB else "kn"), strict=True)
    )
    return a, b, "".join(axis for axis in "cdmn" if axis in a + b) or "_"


def _matmul_shapes(p: Params, shapes: Shapes) -> Shapes:
    for shape in shapes:
        check_rank(shape, 1, 2, 3, 4)
    *axes, output = matmul_axes(p, shapes)
    a, b = (dict(zip(*pair, strict=True)) for pair in zip(axes, shapes, strict=True))
    require(
        a["k"] == b["k"],
        f"with transB={p.transB}, {shapes[0]} has {a['k']} terms but {shapes[1]} has {b['k']}.",
    )
    require(
        all(len({a.get(axis, 1), b.get(axis, 1), 1}) <= 2 for axis in "cd"),
        f"the batch axes of {shapes[0]} and {shapes[1]} do not broadcast.",
    )
    return [tuple(max(a.get(axis, 1), b.get(axis, 1)) for axis in output)]


def _matmul(p: Params, a: Node, b: Node) -> Node:
    a_axes, b_axes, output = matmul_axes(p, (a.shape, b.shape))
    y = matmul(_arranged(a, a_axes, "cdmk"), _arranged(b, b_axes, "cdkn"))
    return _arranged(y, "cdmn", output)


def _constant_c(kind: int) -> dict[str, int]:
    return {"constantC": 1, "constant_broadcast_type_C": kind}


LAYERS = (
    Layer(
        name="Gemm",
        params=(
            Param("alpha", 0, 1.0, kind="float"),
            Param("beta", 1, 1.0, kind="float"),
            flag("transA", 2),
            flag("transB", 3),
            *(flag(f"constant{name}", id) for id, name in enumerate("ABC", 4)),
            *(Param(f"constant{axis}", id, least=0) for id, axis in enumerate("MNK", 7)),
            Param("constant_broadcast_type_C", 10, choices=(-1, *_C_AXES)),
            flag("output_N1M", 11),
            flag("output_elempack", 12),  # 1 unpacks the output
            flag("output_elemtype", 13),  # 1 keeps the output in float32
            flag("output_transpose", 14),
            Param("quantize_term", 18, choices=(0, 1, 2)),  # int8; not the block formats, from 400
            # They steer ncnn's blocking, and change no value.
            *(Param(f"constant_TILE_{axis}", id, least=0) for id, axis in enumerate("MNK", 20)),
        ),
        arity=lambda p: None,
        derive=_derive,
        shapes=_shapes,
        weights=_weights,
        reference=_gemm,
        place=_place,
        quantize=_quantize,
        samples=(
            sample((16, 24), transB=1, constantB=1, constantN=20, **_constant_c(4)),
            sample((1, 1), (1, 1)),
            sample((24, 8), (24, 13), (8, 13), transA=1, alpha=0.7, beta=-1.5),
            sample((13, 17), (17, 12), (13,), output_transpose=1),
            sample((9, 1, 7), constantA=1, constantM=8, output_N1M=1, **_constant_c(2)),
            sample((32, 1), constantA=1, constantB=1, constantM=32, constantN=5, constantK=33),
            sample((15, 9), (4, 9), transB=1, beta=0.5, **_constant_c(0)),
            sample((16, 1, 5), (12, 5), (12,), transB=1, output_N1M=1, output_transpose=1),
            sample((12, 16), constantB=1, constantN=8, output_elemtype=1, **_constant_c(3)),
            sample((8, 40), (40, 8), output_elempack=1, constant_TILE_K=16, **_constant_c(1)),
            sample((16, 17), constantB=1, constantN=9, quantize_term=2, **_constant_c(4)),
        ),
    ),
    Layer(
        name="MatMul",
        params=(flag("transB", 0),),
        arity=lambda p: 2,
        shapes=_matmul_shapes,
        reference=_matmul,
        samples=(
            sample((16, 24), (24, 13)),
            sample((17,), (17,)),
            sample((8, 5, 7), (8, 6, 7), transB=1),
            sample((16,), (16, 12)),
            sample((8, 1, 3, 9), (4, 9, 5)),
            sample((32, 8), (8,)),
            sample((7, 12), (13, 12, 3)),
            sample((1, 3, 4, 5), (8, 3, 2, 5), transB=1),
            sample((12, 2, 5, 16), (16,)),
            sample((9,), (3, 4, 9), transB=1),
        ),
    ),
)
