"""What a precision such as "q4_0" or "float8_e4m3fn" does to a case."""

import operator
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from workbench.errors import Unsupported, WorkbenchError
from workbench.numerics.arrays import Array, is_float
from workbench.numerics.formats import SMALL_FLOATS, Format
from workbench.numerics.scaled import Scaled
from workbench.programs.primitives import Quantize
from workbench.programs.quantized import held_as
from workbench.references.rounding import stored_in
from workbench.testcases.case import Case
from workbench.testcases.function_case import FunctionCase
from workbench.testcases.spec import tensor


def retyped(case: FunctionCase, format: Format | Scaled) -> FunctionCase:
    """A small float takes every tensor that varies. A scaled format takes the weights.

    Those are the tensors that are in a scaled format already, or else the last matrix.
    """
    chosen = [s for s in case.specs if s.varies]
    if isinstance(format, Scaled):
        matrices = [s for s in chosen if len(s.shape) > 1]
        chosen = [s for s in case.specs if s.scaled] or matrices[-1:]
    if not chosen:
        raise Unsupported(f"the case has no tensor to hold in {format.name}")
    try:
        return case.with_specs(
            [
                tensor(s, format.name, domain=s.domain, fixed=s.fixed) if s in chosen else s
                for s in case.specs
            ]
        )
    except WorkbenchError as error:
        raise Unsupported(str(error).rstrip(".")) from None


def with_kept_values(case: Case, format: Format | Scaled) -> Case:
    """For a layer, whose kernel gets the values in float32. Each output channel is one row."""
    specs, inputs = case.record.weights(case.params), list(case.inputs)
    weights = dict(case.weights)
    for name, w in case.weights.items():
        if is_float(w) and w.ndim > 1 and (name not in specs or specs[name].narrowed):
            weights[name] = _kept(format, w.reshape(len(w), -1)).reshape(w.shape)
    if isinstance(format, Format):
        inputs = [_kept(format, x) if is_float(x) else x for x in inputs]
    return case.holding(inputs, weights)


def _kept(format: Format | Scaled, values: Array) -> Array:
    return (
        format.round(values, saturate=True) if isinstance(format, Format) else format.round(values)
    )


def quantized_output(case: Case, index: int) -> Scaled | None:
    """The format that the reference rounds this output to, as its last step."""
    outputs = case.recording.program.outputs if isinstance(case, FunctionCase) else ()
    op = outputs[index].op if index < len(outputs) else None
    return op.format if isinstance(op, Quantize) else None


def with_narrow_results(case: FunctionCase, types: Sequence[str]) -> FunctionCase:
    """A kernel with a narrow input may return a small float, as if the reference did."""
    recording = case.recording
    nodes, formats = recording.program.outputs, [SMALL_FLOATS.get(each) for each in types]
    if len(nodes) != len(formats) or not any(formats):
        return case
    stored = tuple(stored_in(f, x) if f else x for f, x in zip(formats, nodes, strict=True))
    if any(spec.is_narrow for spec in case.specs):
        recording = replace(recording, program=replace(recording.program, outputs=stored))
    elif (name := next(filter(None, formats)).name) not in map(held_as, nodes):
        note = f'The kernel returns {name}. If so meant, end the reference with wb.round_to(y, "{name}").'
        recording = replace(recording, notes=(*recording.notes, note))
    return replace(case, recordings={None: recording})


def decoded_outputs(case: Case, outputs: Sequence[Array]) -> tuple[Array, ...] | None:
    """The values, if a quantiser gave the parts of its format in their place."""
    found = list(outputs)
    for index, shape in enumerate(case.output_shapes[: len(found)]):
        if not (format := quantized_output(case, index)) or shape[-1] % format.block:
            continue
        wanted = format.encode(np.zeros(shape, np.float32))
        given = found[index : index + len(wanted)]
        is_bytes = given and given[0].dtype.name in ("uint8", "int8")
        is_float8 = format.element and len(found) > len(case.output_shapes)
        if (is_bytes or is_float8) and [x.size for x in given] == [x.size for x in wanted]:
            parts = zip(format.as_codes(given), wanted, strict=True)
            values = format.decode(tuple(x.astype(y.dtype).reshape(y.shape) for x, y in parts))
            found[index : index + len(wanted)] = [values]
    is_same = len(found) == len(outputs) and all(map(operator.is_, found, outputs))
    return None if is_same else tuple(found)
