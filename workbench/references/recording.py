"""Record a reference as a program, and make sure that the program gives what the reference does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError, is_out_of_memory, require
from workbench.numerics.arrays import Array, Shape, as_array, is_float
from workbench.numerics.tiles import Tile, copied, in_tiles
from workbench.programs.graph import Node, Program
from workbench.programs.on_device import hand_on, outputs_on
from workbench.programs.primitives import Opaque, Products, Reduce
from workbench.references.numpy_tracer import NumpyTracer
from workbench.references.rounding import recording_round_to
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
    gpu: str | None = None  # where its tensors are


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
    except Untraceable as error:
        why = str(error)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        why = f"following it raised {type(error).__name__}: {error!s:.80}"
    try:
        truth, updates = _called(reference, [each.values for each in operands])
    except Exception as error:
        if isinstance(error, WorkbenchError) or is_out_of_memory(error):
            raise
        raise WorkbenchError(f"reference raised {type(error).__name__}: {error}") from error
    require(truth, "the reference returns no arrays, and changes none of its arguments.")
    return _whole(reference, operands, truth, updates, tracer.lost or why)


def _wide(values: Array) -> Array:
    return copied(values, np.float64 if is_float(values) else values.dtype)


def _results(tracer: Tracer, result: Any) -> list[Any]:
    found = [y for y in leaves(result) if y is not None]
    return [
        y if tracer.is_tensor(y) else tracer.tensor(as_array("the result of reference", y))
        for y in found
    ]


def _updated(
    tracer: Tracer, tensors: list[Any], results: list[Any], is_changed: Callable[[int], bool]
) -> list[int]:
    """The operands that are changed, and not returned."""
    returned = {tracer.place(y).allocation for y in results}
    kept = (i for i, x in enumerate(tensors) if tracer.place(x).allocation not in returned)
    return list(filter(is_changed, kept))


def _called(
    reference: Reference, arrays: Sequence[Array], updates: Sequence[int] | None = None
) -> tuple[list[Array], Sequence[int]]:
    """Its results and then the operands that it updates, with nothing traced; and which those are."""
    tracer = reference.tracer()
    tensors = [tracer.tensor(_wide(x)) for x in arrays]
    with recording_round_to(tracer, traces=False):
        found = _results(tracer, tracer.run(reference.call, list(tensors), traces=False))

    def is_changed(i: int) -> bool:
        return tracer.array(tensors[i]).tobytes() != _wide(arrays[i]).tobytes()

    updates = _updated(tracer, tensors, found, is_changed) if updates is None else updates
    found += [tensors[i] for i in updates]
    return [np.atleast_1d(tracer.array(y)) for y in found], updates


def _traced(reference: Reference, operands: Sequence[Operand], tracer: Tracer) -> Recording:
    tensors = [tracer.tensor(_wide(each.values)) for each in operands]
    for tensor, each in zip(tensors, operands, strict=True):
        tracer.kinds[each.leaf] = each.kind
        is_constant = each.kind is Kind.CONSTANT
        node = constant_of(each.values, each.leaf.op.name) if is_constant else each.leaf
        tracer.bind(tensor, node)
    before = list(map(tracer.node, tensors))
    with recording_round_to(tracer, traces=True):
        results = _results(tracer, tracer.run(reference.call, list(tensors), traces=True))
    updates = _updated(tracer, tensors, results, lambda i: tracer.node(tensors[i]) is not before[i])
    results += [tensors[i] for i in updates]
    if tracer.lost or not results:
        raise Untraceable
    if tracer.rewrites:
        truth = _called(reference, [each.values for each in operands], updates)[0]
    else:  # then this run is the truer one, since it ignores casts to float32
        truth = [np.atleast_1d(tracer.array(y)) for y in results]
    feeds = {each.leaf.op.key: each.values.reshape(each.leaf.shape) for each in operands}
    types, outputs = zip(*(_output(tracer, y) for y in results), strict=True)
    nodes = tuple(dict.fromkeys((*map(tracer.node, results), *outputs)))
    values = dict(zip(nodes, outputs_on(reference.gpu, Program(nodes), feeds), strict=True))
    for y, theirs in zip(results, truth, strict=True):
        _require_agreement(np.atleast_1d(values[tracer.node(y)]), theirs)
    program = Program(outputs, tracer.guards)
    hand_on(program, feeds, [values[node] for node in outputs])
    for node in program.nodes:
        if isinstance(node.op, Reduce | Products):
            names = reference.axis_names(node.operands[0].shape)
            node.op.axes.update({axis: name or names[axis] for axis, name in node.op.axes.items()})  # type: ignore[attr-defined]
    return Recording(program, types, tuple(updates), tuple(_notes(program)))


def _output(tracer: Tracer, tensor: Any) -> tuple[str | None, Node]:
    """A last cast to 16 bits is the kernel's store, which the judge counts anyway."""
    values, node = tracer.array(tensor), tracer.finished(tensor)
    dtype, before, after = tracer.casts.get(tracer.place(tensor).allocation, (None, None, None))
    if after is not tracer.node(tensor) or dtype == "float64":
        dtype = None
    elif before and dtype in ("float16", "bfloat16") and tracer.kind(node) > Kind.FIXED:
        node = before
    return dtype if is_float(values) else values.dtype.name, node if node.shape else node.reshape(1)


def _require_agreement(ours: Array, theirs: Array) -> None:
    if ours.shape != theirs.shape:
        raise Untraceable("its recording gives another shape than it does")

    def peaks(tile: Tile) -> list[float]:
        return [np.abs(x).max(initial=0) for x in (ours[tile] - theirs[tile], ours[tile])]

    with np.errstate(all="ignore"):  # most agree far better, which is quicker to see
        gap, size = np.max(in_tiles(peaks, ours.shape), 0)
    if gap <= _AGREEMENT * 1e-3 * size < np.inf:
        return
    theirs = in_range(theirs.astype(np.float64))
    typical = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
    if not np.allclose(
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


def _whole(
    reference: Reference,
    operands: Sequence[Operand],
    truth: list[Array],
    updates: Sequence[int],
    why: str,
) -> Recording:
    """The reference as one opaque primitive."""
    nodes, shapes = [each.leaf for each in operands], [y.shape for y in truth]
    floats = tuple(is_float(each.values) for each in operands)
    forms = [(each.values.shape, _wide(each.values).dtype) for each in operands]

    def results(*arrays: Array) -> list[Array]:
        given = [x.reshape(s).astype(dtype) for x, (s, dtype) in zip(arrays, forms, strict=True)]
        return _called(reference, given, updates)[0]

    def function(*arrays: Array) -> list[Array]:
        return or_open(results, arrays, shapes)

    inputs = sum(isinstance(node.op.key, int) for node in nodes)
    outputs = (Node(Opaque(function, i, floats, inputs), nodes, s) for i, s in enumerate(shapes))
    note = (
        f"The reference was not recorded step by step: {why}. Its allowance is estimated by"
        " perturbing its inputs, and findings cannot cite its lines."
    )
    types = tuple(None if is_float(y) else y.dtype.name for y in truth)
    return Recording(Program(tuple(outputs)), types, tuple(updates), (note,))
