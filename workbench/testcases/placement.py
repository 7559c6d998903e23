"""What the options mean for one case: each tensor's pack and format, and the arithmetic."""

from dataclasses import dataclass
from itertools import repeat

from workbench.errors import Unsupported
from workbench.numerics.arrays import Array, Shape
from workbench.numerics.formats import FORMATS
from workbench.options import Options
from workbench.tensors.layout import Layout, widest_pack
from workbench.testcases.case import Case

STORAGE = {
    **dict.fromkeys(("fp16p", "fp16s", "fp16a"), "float16"),
    "bf16s": "bfloat16",
    "fp64": "float64",
}


@dataclass(frozen=True)
class Placement:
    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]
    weights: str  # the format of float weights
    precision: str  # as it really is for this case; the element type, for integers and bools
    rounding: str

    @property
    def arithmetic(self) -> str:
        return {"fp16a": "float16", "fp64": "float64"}.get(self.precision, "float32")

    @property
    def pack(self) -> int:
        return max(layout.pack for layout in (*self.inputs, *self.outputs))

    @property
    def formats(self) -> tuple[str, ...]:
        """All that decides the values, and nothing that only decides their places."""
        tensors = (layout.dtype for layout in (*self.inputs, *self.outputs))
        return (*tensors, self.weights, self.precision, self.rounding)


def quantized(case: Case, options: Options) -> Case:
    """The case that really runs: at int8, a float case's quantised form."""
    if options.precision != "int8" or case.dtype not in FORMATS:
        return case
    if case.record.quantize is None:
        raise Unsupported(f"{case.layer} has no int8 form")
    return case.record.quantize(case)


def place(case: Case, options: Options) -> Placement:
    precision = options.precision
    if case.dtype == "float16" and precision in ("fp32", "fp16p"):
        precision = "fp16s"

    def storage(pack: int) -> str:
        return "float32" if precision == "fp16p" and pack < 4 else STORAGE.get(precision, "float32")

    def layout(shape: Shape, dtype: str, allowed: int, cast: bool, strides: Shape | None) -> Layout:
        pack = allowed if options.pad_channels else widest_pack(shape[0], allowed)
        pack = 1 if strides else pack
        if dtype in FORMATS:
            dtype = storage(pack) if cast else "float32"
        return Layout(shape, dtype, pack, strides)

    input_pack = options.pack if options.pack_inputs else 1
    inputs = tuple(
        layout(shape, case.dtype, input_pack, options.cast_inputs, strides)
        for shape, strides in zip(case.input_shapes, case.strides, strict=True)
    )
    dtypes = case.result_types or repeat(case.record.output_dtype(case.params, case.dtype))
    outputs = tuple(
        layout(shape, dtype, options.pack, True, None)
        for shape, dtype in zip(case.output_shapes, dtypes, strict=False)
    )
    weights = storage(outputs[0].pack)  # they are packed like the output
    used = {each.dtype for each in (*inputs, *outputs)}
    if not used & set(FORMATS):
        precision, weights = case.dtype, "float32"
    elif precision == "fp16p" and "float16" not in used:
        precision = "fp32"
    placement = Placement(inputs, outputs, weights, precision, options.rounding or "nearest")
    return case.record.place(case.params, placement)


def weight_formats(case: Case, placement: Placement) -> dict[str, str]:
    specs = case.record.weights(case.params)
    return {
        name: placement.weights
        if array.dtype.name in FORMATS and (name not in specs or specs[name].narrowed)
        else array.dtype.name
        for name, array in case.weights.items()
    }


def rounded(case: Case, placement: Placement) -> Case:
    """The case with inputs and weights rounded to storage, so that a verdict is about the kernel."""

    def store(values: Array, dtype: str) -> Array:
        if dtype not in FORMATS or values.dtype == dtype == "float32":
            return values
        return FORMATS[dtype].round(values, placement.rounding)

    inputs = [
        store(x, layout.dtype) for x, layout in zip(case.inputs, placement.inputs, strict=True)
    ]
    formats = weight_formats(case, placement)
    return case.holding(inputs, {name: store(w, formats[name]) for name, w in case.weights.items()})
