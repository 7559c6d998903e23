"""One of the two models, with the values of all its blobs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from workbench.models.graph import INPUT, Graph, Node, Outputs
from workbench.models.steps import EXACT, Blobs, operands_of, step
from workbench.numerics.arrays import Array


def is_data(x: Array) -> bool:
    return x.dtype.kind == "f" and x.size > 0


def exactly(node: Node, operands: Outputs) -> Outputs:
    """In float64. A cast to 16 bits is rounding, which a trace measures and a diff leaves out."""
    outputs = step(node, operands, EXACT)
    is_rounding = node.layer == "Cast" and operands and is_data(operands[0]) and is_data(outputs[0])
    return operands if is_rounding else outputs


@dataclass
class Side:
    model: Graph
    blobs: Blobs = field(default_factory=dict)

    def run(self, nodes: Iterable[Node] | None = None) -> "Side":
        for node in self.model.nodes if nodes is None else nodes:
            made = exactly(node, operands_of(node, self.blobs))
            self.blobs.update(zip(node.outputs, made, strict=True))
        return self

    @cached_property
    def makers(self) -> dict[str, Node]:
        return {blob: node for node in self.model.nodes for blob in node.outputs}

    @cached_property
    def readers(self) -> dict[str, list[Node]]:
        readers = defaultdict(list)
        for node in self.model.nodes:
            for blob in node.inputs if node.layer != INPUT else ():
                readers[blob].append(node)
        return readers

    def data_inputs(self, node: Node) -> list[str]:
        """Those that carry values, as opposed to shapes and indices."""
        if node.layer == INPUT:
            return []
        return [x for x in node.inputs if x not in self.blobs or self.blobs[x].dtype != "int64"]

    def behind(self, blobs: Iterable[str], stop: Callable[[str], bool]) -> list[Node]:
        """In order, the nodes that these blobs come from, back to those at which to `stop`."""
        wanted, found = {blob for blob in blobs if not stop(blob)}, []
        for node in reversed(self.model.nodes):
            if wanted.intersection(node.outputs):
                wanted.update(x for x in self.data_inputs(node) if not stop(x))
                found.append(node)
        return found[::-1]

    def chain(self, blob: str, most: int = 4) -> Iterator[Node]:
        """The nodes that follow, while each is the only reader and reads nothing else."""
        for _ in range(most):
            readers = [node for node in self.readers[blob] if node.layer != "Shape"]
            if len(readers) != 1 or (len(readers[0].inputs), len(readers[0].outputs)) != (1, 1):
                return
            yield readers[0]
            (blob,) = readers[0].outputs

    def with_changed(self, blob: str, values: Array) -> Blobs:
        """The blobs if that one had these values."""
        changed, later = {blob}, []
        for node in self.model.nodes:
            if node.layer != INPUT and changed.intersection(node.inputs):
                changed.update(node.outputs)
                later.append(node)
        return Side(self.model, {**self.blobs, blob: values}).run(later).blobs
