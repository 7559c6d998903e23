"""The converted model's run, in which each blob that the source has too takes the source's values.

So the error at a layer is its own, however much the layers before it lost.
"""

from dataclasses import dataclass

import numpy as np

from workbench.errors import WorkbenchError
from workbench.models.diffing.pool import Match, Pool, distance, plain
from workbench.models.diffing.side import Side, exactly, is_data
from workbench.models.diffing.weights import Weights, shaken
from workbench.models.graph import INPUT, Node, Outputs
from workbench.models.load import Sample
from workbench.models.steps import Blobs, operands_of
from workbench.numerics.arrays import Array
from workbench.numerics.formats import FLOAT32

# Two blobs are the same within this many times what shaking the weights in their last bit does,
_MARGIN = 4
_FLOOR = 1e-6  # plus this, since a .param prints a constant to seven digits.
RELATED = 0.7  # the error up to which a quantised or a wrong blob still has a counterpart
_COPIES = 8  # of one blob in the source, made by splits and reshapes


@dataclass(frozen=True)
class Paired:
    match: Match
    values: Array  # the converted model's, before they were replaced
    is_quantized: bool = False


class Pairing:
    def __init__(self, source: Side, weights: Weights, sample: Sample) -> None:
        self.source, self.weights, self.pool = source, weights, Pool()
        for blob, x in source.blobs.items():
            if is_data(x):
                self.pool.add(blob, x)
        self.converted = Side(weights.restored(), dict(sample))
        self.pairs: dict[str, Paired] = {}
        self.found: set[str] = set()  # of the source's blobs
        self.tolerances: dict[str, float] = {}
        self.stopped: tuple[Node, str] | None = None  # where it could not run, and why
        self._quantized: set[str] = set()  # blobs that carry a quantisation's error
        self._random = np.random.default_rng(0)
        self._noise = max(source.model.noise, weights.converted.noise)

    def run(self) -> None:
        blobs, noisy = self.converted.blobs, dict(self.converted.blobs)
        for node in self.converted.model.nodes:
            try:
                made = exactly(node, operands_of(node, blobs))
            except WorkbenchError as error:
                self.stopped = (node, str(error))
                return
            is_lossy = node.is_quantized or not self._quantized.isdisjoint(
                self.converted.data_inputs(node)
            )
            others = made if is_lossy else self._shaken(node, noisy, made)
            for blob, y, other in zip(node.outputs, made, others, strict=True):
                blobs[blob], noisy[blob] = y, other
                if is_lossy:
                    self._pair_quantized(node, blob, y)
                elif is_data(y):
                    self._pair(blob, y, other)
                if blob in self.pairs and is_data(y):
                    noisy[blob] = shaken(blobs[blob], FLOAT32.roundoff, self._random)
            for blob in self.converted.model.dead_after[node.name]:
                del noisy[blob]

    def _shaken(self, node: Node, noisy: Blobs, made: Outputs) -> list[Array]:
        try:
            others = exactly(self.weights.shaken(node, self._random), operands_of(node, noisy))
        except WorkbenchError:
            others = made
        # Shapes and indices must stay as they are.
        return [
            b if is_data(a) and a.shape == b.shape else a for a, b in zip(made, others, strict=True)
        ]

    def _pair(self, blob: str, y: Array, shaken: Array) -> None:
        tolerance = _MARGIN * distance(y, shaken) + _FLOOR + 100 * self._noise
        self.tolerances[blob] = tolerance = min(tolerance, 0.05)
        if matches := self.pool.near(y, tolerance, _COPIES):
            same = _copies(matches)
            new = [each for each in same if each.key not in self.found] or same
            self.found.update(each.key for each in same)
            self.pairs[blob] = Paired(new[0], y)
            self.converted.blobs[blob] = np.where(plain(y) == y, self.expected(new[0], y), y)

    def _pair_quantized(self, node: Node, blob: str, y: Array) -> None:
        self._quantized.add(blob)
        values = node.dequantized(y, self.converted.blobs)
        if not is_data(values) or values.size == 1 or not node.inputs or node.layer == INPUT:
            return
        # A blob that was found already is met again only as its own quantised copy.
        is_copy = node.layer == "DequantizeLinear"
        matches = self.pool.near(values, RELATED, among=lambda x: is_copy or x not in self.found)
        if matches and blob in self.converted.model.outputs:
            # The source may reshape those values before it hands them out.
            ends = self.pool.near(values, RELATED, 1, self.source.model.outputs.__contains__)
            matches = _copies([*ends, *matches])
        if matches and not self._gets_nearer(blob, values, matches[0]):
            self.pairs[blob] = Paired(matches[0], values, is_quantized=True)
            self.found.add(matches[0].key)
            expected = np.where(plain(values) == values, self.expected(matches[0], y), values)
            self.converted.blobs[blob] = node.quantized(expected, y, self.converted.blobs)
            if is_data(y):
                self._quantized.remove(blob)

    def _gets_nearer(self, blob: str, y: Array, match: Match) -> bool:
        """As a product does when its bias is added, where the source has the two as one layer."""
        expected = self.expected(match, y)
        for node in self.converted.chain(blob, 2):
            if node.is_quantized or not is_data(self.converted.blobs[blob]):
                break
            try:
                (y,) = exactly(node, [y])
            except WorkbenchError:
                break
            if y.shape == expected.shape and distance(expected, y) < match.error:
                nearest = self.pool.near(y, RELATED)
                return bool(nearest) and nearest[0].key == match.key
        return False

    def expected(self, match: Match, like: Array) -> Array:
        return match.laid_out(self.source.blobs[match.key], like.shape)


def _copies(matches: list[Match]) -> list[Match]:
    """The nearest, and those that hold the same values."""
    least = min(each.error for each in matches)
    return [each for each in matches if each.error <= 1.01 * least + 1e-12]
