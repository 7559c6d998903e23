"""What the options mean for one case: each tensor's pack and format, and the arithmetic."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import repeat

from workbench.errors import Unsupported
from workbench.numerics.arrays import Array, Shape, is_float
from workbench.numerics.formats import FLOAT32, FORMATS, is_float_type
from workbench.numerics.precision import Precision
from workbench.options import Options
from workbench.tensors.layout import Layout, widest_pack
from workbench.tensors.placement import Placement
from workbench.testcases.case import Case
from workbench.testcases.function_case import FunctionCase
from workbench.testcases.narrowing import retyped, with_kept_values
from workbench.testcases.spec import tensor


def form(case: Case, options: Options) -> str:
    """The type that the options convert the case to, if they do."""
    precision = options.declared
    if precision.narrow:
        return precision.storage
    if precision.is_quantized:
        return "int8" if case.dtype in FORMATS else ""
    stored = precision.format_at(options.pack)
    is_cast = isinstance(case, FunctionCase) and stored.bits == 16 and stored.name != case.dtype
    return stored.name if is_cast else ""


def converted(case: Case, options: Options) -> Case:
    """The case that really runs: at int8 its quantised form, and a function's in the storage asked for."""
    if not (dtype := form(case, options)):
        return case
    if narrow := options.declared.narrow:
        if isinstance(case, FunctionCase):
            return retyped(case, narrow)
        if case.dtype != "float32":
            raise Unsupported(f"the case's tensors are {case.dtype}, not float32")
        return case
    if isinstance(case, FunctionCase) and dtype != "int8":
        if case.dtype != "float32":
            raise Unsupported(f"the case's tensors are {case.dtype}, not {dtype}")
        return case.with_specs(
            [
                tensor(s, dtype, domain=s.domain) if s.varies and not s.is_narrow else s
                for s in case.specs
            ]
        )
    if case.record.quantize is None:
        raise Unsupported(f"{case.layer} has no int8 form")
    changes = case.record.quantize(case.params, case.inputs, case.weights)
    return case.replace(**changes) if changes else case


def place(case: Case, options: Options) -> Placement:
    precision = options.declared
    if case.dtype in ("float16", "bfloat16") and precision.format_at(1) == FLOAT32:
        precision = replace(precision, storage=case.dtype, packed_only=False)

    def layout(shape: Shape, dtype: str, allowed: int, cast: bool, strides: Shape | None) -> Layout:
        pack = allowed if options.pad_channels else widest_pack(shape[0], allowed)
        pack = 1 if strides else pack
        if dtype in FORMATS:
            dtype = precision.format_at(pack).name if cast else "float32"
        return Layout(shape, dtype, pack, strides)

    input_pack = options.pack if options.pack_inputs else 1
    inputs = tuple(
        layout(
            x.shape,
            case.dtype if is_float(x) else x.dtype.name,
            input_pack,
            options.cast_inputs,
            strides,
        )
        for x, strides in zip(case.inputs, case.strides, strict=True)
    )
    if isinstance(case, FunctionCase):
        outputs = [
            layout(shape, case.dtype, options.pack, True, None) for shape in case.output_shapes
        ]
        return _as_typed(case, inputs, outputs, precision)
    dtypes = case.result_types or repeat(case.record.output_dtype(case.params, case.dtype))
    outputs = [
        layout(shape, dtype, options.pack, True, None)
        for shape, dtype in zip(case.output_shapes, dtypes, strict=False)
    ]
    weights = precision.format_at(outputs[0].pack).name  # they are packed like the output
    used = {each.dtype for each in (*inputs, *outputs)}
    if not used & set(FORMATS):
        precision, weights = Precision(functions=precision.functions), "float32"
    elif precision.packed_only and precision.storage not in used:
        precision = replace(precision, storage="float32", packed_only=False)
    return case.record.place(case.params, Placement(inputs, tuple(outputs), weights, precision))


def _as_typed(
    case: FunctionCase, inputs: Sequence[Layout], outputs: Sequence[Layout], precision: Precision
) -> Placement:
    """Each tensor has its own type. float64 is judged as float32, and float8 values are exact in that."""

    def typed(layout: Layout, dtype: str | None) -> Layout:
        is_other = is_float_type(dtype) and dtype not in ("float16", "bfloat16")
        return replace(layout, dtype="float32" if is_other else dtype or case.dtype)

    if precision.packed_only and precision.storage != case.dtype:
        precision = replace(precision, storage="float32", packed_only=False)
    inputs = [
        replace(layout, pack=1) if spec.is_narrow else layout
        for layout, spec in zip(inputs, case.specs, strict=True)
    ]
    return Placement(
        tuple(map(typed, inputs, (spec.plain for spec in case.specs))),
        tuple(map(typed, outputs, case.result_types or case.casts)),
        case.dtype,
        precision,
    )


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
        if dtype not in FORMATS or (dtype == "float32" and values.itemsize >= 4):
            return values
        return FORMATS[dtype].round(values, placement.rounding)

    if placement.precision.narrow and not isinstance(case, FunctionCase):
        case = with_kept_values(case, placement.precision.narrow)
    inputs = [
        store(x, layout.dtype) for x, layout in zip(case.inputs, placement.inputs, strict=True)
    ]
    formats = weight_formats(case, placement)
    return case.holding(inputs, {name: store(w, formats[name]) for name, w in case.weights.items()})
