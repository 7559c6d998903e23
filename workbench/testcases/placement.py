"""What the options mean for one case: each tensor's pack and format, and the arithmetic."""

from dataclasses import replace
from itertools import repeat

from workbench.errors import Unsupported
from workbench.numerics.arrays import Array, Shape
from workbench.numerics.formats import FLOAT32, FORMATS
from workbench.numerics.precision import Precision
from workbench.options import Options
from workbench.tensors.layout import Layout, widest_pack
from workbench.tensors.placement import Placement
from workbench.testcases.case import Case


def quantized(case: Case, options: Options) -> Case:
    """The case that really runs: at int8, a float case's quantised form."""
    if not options.declared.is_quantized or case.dtype not in FORMATS:
        return case
    if case.record.quantize is None:
        raise Unsupported(f"{case.layer} has no int8 form")
    changes = case.record.quantize(case.params, case.inputs, case.weights)
    return case.replace(**changes) if changes else case


def place(case: Case, options: Options) -> Placement:
    precision = options.declared
    if case.dtype == "float16" and precision.format_at(1) == FLOAT32:
        precision = replace(precision, storage="float16", packed_only=False)

    def layout(shape: Shape, dtype: str, allowed: int, cast: bool, strides: Shape | None) -> Layout:
        pack = allowed if options.pad_channels else widest_pack(shape[0], allowed)
        pack = 1 if strides else pack
        if dtype in FORMATS:
            dtype = precision.format_at(pack).name if cast else "float32"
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
    weights = precision.format_at(outputs[0].pack).name  # they are packed like the output
    used = {each.dtype for each in (*inputs, *outputs)}
    if not used & set(FORMATS):
        precision, weights = Precision(functions=precision.functions), "float32"
    elif precision.packed_only and precision.storage not in used:
        precision = replace(precision, storage="float32", packed_only=False)
    return case.record.place(case.params, Placement(inputs, outputs, weights, precision))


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
