"""What a precision such as "q4_0" or "float8_e4m3fn" does to a case."""

from collections.abc import Sequence

import numpy as np

from workbench.errors import Unsupported, WorkbenchError
from workbench.numerics.arrays import Array, is_float
from workbench.numerics.formats import Format
from workbench.numerics.scaled import Scaled
from workbench.programs.primitives import Quantize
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


def decoded_outputs(case: Case, outputs: Sequence[Array]) -> tuple[Array, ...] | None:
    """The values, if a quantiser gave the bytes of its format in their place."""
    left, found = list(outputs), []
    for index, shape in enumerate(case.output_shapes):
        is_bytes = left and left[0].dtype.name in ("uint8", "int8")
        if is_bytes and (format := quantized_output(case, index)) and not shape[-1] % format.block:
            wanted = format.encode(np.zeros(shape, np.float32))
            given = left[: len(wanted)]
            if [x.size for x in given] == [x.size for x in wanted]:
                parts = (
                    x.astype(y.dtype).reshape(y.shape) for x, y in zip(given, wanted, strict=True)
                )
                left[: len(wanted)] = [format.decode(tuple(parts))]
        found += left[:1]
        del left[:1]
    is_same = len(found + left) == len(outputs) and all(
        a is b for a, b in zip(found, outputs, strict=False)
    )
    return None if is_same else (*found, *left)
