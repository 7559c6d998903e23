"""Record a reference as a program, and make sure that the program gives what the reference does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError, is_out_of_memory, require
from workbench.numerics.arrays import Array, Shape, as_array, is_float
from workbench.programs.graph import Node, Program
from workbench.programs.primitives import Input, Opaque, Products, Reduce
from workbench.programs.values import evaluate
from workbench.references.numpy_tracer import NumpyTracer
from workbench.references.tracer import Kind, Tracer, Untraceable, constant_of, in_range, or_open
from workbench.references.trees import leaves

_AGREEMENT = 1e-7  # relative: two orders of float64 work, against less than one float32 rounding


@dataclass(frozen=True)
class Operand:
    leaf: Node  # it has an axis, where the reference's tensor may have none
    values: Array  # in the shape that the reference gets
    kind: Kind


@dataclass(frozen=True)
class Reference:
    """`call` takes a list of the library's tensors."""

    call: Callable[[list[Any]], Any]
    tracer: Callable[[], Tracer]
    axis_names: Callable[[Shape], Sequence[str]]


@dataclass(frozen=True)
class Recording:
    """The program's outputs are what the reference returns, and then the operands that it `updates`."""

    program: Program
    types: tuple[str | None, ...]  # of the outputs, where the reference says
    updates: tuple[int, ...]
    notes: tuple[str, ...]


def tracer_for(library: str) -> type[Tracer]:
    if library == "numpy":
        return NumpyTracer
    from workbench.references.torch_tracer import TorchTracer

    return TorchTracer


def record(reference: Reference, operands: Sequence[Operand]) -> Recording:
    tracer = reference.tracer()
    try:
        return _traced(reference, operands, tracer)
    except WorkbenchError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        why = tracer.lost or (str(error) if isinstance(error, Untraceable) else "")
        return _whole(reference, operands, why or "it does something that cannot be followed")


def _wide(values: Array) -> Array:
    return np.array(values, np.float64 if is_float(values) else values.dtype)


def _results(tracer: Tracer, result: Any) -> list[Any]:
    found = [y for y in leaves(result) if y is not None]
    return [
        y if tracer.is_tensor(y) else tracer.tensor(as_array("the result of reference", y))
        for y in found
    ]


def _traced(reference: Reference, operands: Sequence[Operand], tracer: Tracer) -> Recording:
    tensors = [tracer.tensor(_wide(each.values)) for each in operands]
    for tensor, each in zip(tensors, operands, strict=True):
        tracer.kinds[each.leaf] = each.kind
        is_constant = each.kind is Kind.CONSTANT
        tracer.bind(
            tensor, constant_of(each.values, each.leaf.op.name) if is_constant else each.leaf
        )
    places = list(map(tracer.place, tensors))
    before = list(map(tracer.node, tensors))
    results = _results(tracer, tracer.run(reference.call, list(tensors), traces=True))
    if tracer.lost:
        raise Untraceable
    returned = {tracer.place(y).allocation for y in results}
    updates = tuple(
        i
        for i, x in enumerate(tensors)
        if tracer.node(x) is not before[i] and places[i].allocation not in returned
    )
    results += [tensors[i] for i in updates]
    require(results, "the reference returns no arrays, and changes none of its arguments.")
    types, outputs = zip(*(_output(tracer, y) for y in results), strict=True)
    program = Program(outputs, tracer.guards)
    values = evaluate(
        program.live, {each.leaf.op.key: each.values.reshape(each.leaf.shape) for each in operands}
    )
    for node, y in zip(outputs, results, strict=True):
        if tracer.place(y).allocation not in tracer.casts or node is tracer.finished(y):
            _require_agreement(values[node], tracer.array(y))
    for node in program.nodes:
        if isinstance(node.op, Reduce | Products):
            names = reference.axis_names(node.operands[0].shape)
            node.op.axes.update({axis: name or names[axis] for axis, name in node.op.axes.items()})
    return Recording(program, types, updates, tuple(_notes(program)))


def _output(tracer: Tracer, tensor: Any) -> tuple[str | None, Node]:
    """A last cast to 16 bits is the kernel's store, which the judge counts anyway."""
    values, node = tracer.array(tensor), tracer.finished(tensor)
    dtype, before, after = tracer.casts.get(tracer.place(tensor).allocation, (None, None, None))
    if after is not tracer.node(tensor) or dtype == "float64":
        dtype = None
    elif dtype in ("float16", "bfloat16") and tracer.kind(node) > Kind.FIXED:
        node = before
    return dtype if is_float(values) else values.dtype.name, node if node.shape else node.reshape(1)


def _require_agreement(ours: Array, theirs: Array) -> None:
    theirs = in_range(np.atleast_1d(theirs).astype(np.float64))
    typical = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
    if ours.shape != theirs.shape or not np.allclose(
        in_range(ours), theirs, _AGREEMENT, _AGREEMENT * 1e-3 * (typical + 1e-3), equal_nan=True
    ):
        raise Untraceable("its recording gives other values than it does")


def _notes(program: Program) -> list[str]:
    opaque = dict.fromkeys(
        f"{node.op.name} at {node.where}" for node in program.live if isinstance(node.op, Opaque)
    )
    branches = dict.fromkeys(node.where for node in program.guards)
    notes = [
        f"There is no rule for {' or '.join(opaque)}. Its allowance is estimated by perturbing its"
        " operands, and no slip inside it is looked for."
    ] * bool(opaque)
    return notes + [
        f"The reference branches on its data at {', '.join(branches)}. Only data that takes the"
        " same branch as this case's was added."
    ] * bool(branches)


def _whole(reference: Reference, operands: Sequence[Operand], why: str) -> Recording:
    """The reference as one opaque primitive."""

    def results(arrays: Sequence[Array], updates: Sequence[int] | None) -> Any:
        tracer = reference.tracer()
        given = [
            _wide(
                x.reshape(each.values.shape).astype(
                    float if is_float(each.values) else each.values.dtype
                )
            )
            for x, each in zip(arrays, operands, strict=True)
        ]
        tensors = [tracer.tensor(x.copy()) for x in given]
        found = _results(tracer, tracer.run(reference.call, list(tensors), traces=False))
        if updates is None:
            returned = {tracer.place(y).allocation for y in found}
            updates = [
                i
                for i, x in enumerate(tensors)
                if tracer.array(x).tobytes() != given[i].tobytes()
                and tracer.place(x).allocation not in returned
            ]
        found += [tensors[i] for i in updates]
        return [np.atleast_1d(tracer.array(y)) for y in found], updates

    try:
        examples, updates = results([each.values for each in operands], None)
    except WorkbenchError:
        raise
    except Exception as error:
        raise WorkbenchError(f"reference raised {type(error).__name__}: {error}") from error
    require(examples, "the reference returns no arrays, and changes none of its arguments.")
    shapes = [y.shape for y in examples]

    def function(*arrays: Array) -> list[Array]:
        return or_open(lambda *xs: results(xs, updates)[0], arrays, shapes)

    leaves_ = [each.leaf for each in operands]
    floats = tuple(is_float(each.values) for each in operands)
    inputs = sum(isinstance(leaf.op, Input) and isinstance(leaf.op.key, int) for leaf in leaves_)
    outputs = (Node(Opaque(function, i, floats, inputs), leaves_, s) for i, s in enumerate(shapes))
    note = (
        f"The reference was not recorded step by step: {why}. Its allowance is estimated by"
        " perturbing its inputs, and findings cannot cite its lines."
    )
    types = tuple(None if is_float(y) else y.dtype.name for y in examples)
    return Recording(Program(tuple(outputs)), types, tuple(updates), (note,))
