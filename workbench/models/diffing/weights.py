"""Weights that a converter narrowed to 16 bits. Where the source has them, they are put back."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from workbench.errors import WorkbenchError
from workbench.models.diffing.pool import Pool, distance
from workbench.models.diffing.side import Side, exactly, is_data
from workbench.models.graph import Graph, Node
from workbench.numerics.arrays import Array
from workbench.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, Format

_MANY = 16  # elements: fewer may fit 16 bits by chance
_NEAR = 0.02  # a tensor this close to the source's is that tensor
_SLACK = 1e-6  # relative, for a fold that the converter worked out in float32
# What an operator is spelled with, when a converter takes it apart.
_USUAL: tuple[float, ...] = (
    0,
    0.5,
    1,
    2,
    3,
    6,
    1 / 6,
    2**0.5,
    0.5**0.5,
    0.044715,
    (2 / np.pi) ** 0.5,
)
_USUAL += tuple(size**power for size in range(2, 257) for power in (0.5, -0.5, -0.25))  # of a head


@dataclass
class Weights:
    source: Side
    converted: Graph
    narrowed: Counter[str] = field(default_factory=Counter)  # tensors, by what was done to them
    # Narrowed, and not found in the source: by node and name, the format.
    doubtful: dict[tuple[str, str], Format] = field(default_factory=dict)

    @cached_property
    def pool(self) -> Pool:
        pool = Pool()
        for node in self.source.model.nodes:
            numbers = (np.array([x]) for x in node.params.values() if isinstance(x, float))
            for index, w in enumerate((*node.weights.values(), *numbers, *self._folded(node))):
                if is_data(w):
                    pool.add((node.name, index), w)
        return pool

    def _folded(self, node: Node) -> Iterator[Array]:
        """Its weights with each following scale and shift, such as a batch norm, folded in."""
        matrices = [w for w in node.weights.values() if w.ndim > 1 and is_data(w)]
        y = self.source.blobs[node.outputs[0]]
        if not matrices or not is_data(y):
            return
        w = max(matrices, key=np.size)
        at_zero, at_one = np.zeros(y.shape), np.ones(y.shape)
        for after in self.source.chain(node.outputs[0]):
            z = self.source.blobs[after.outputs[0]]
            if z.shape != y.shape or any(x.squeeze().ndim > 1 for x in after.weights.values()):
                return
            try:
                (at_zero,), (at_one,) = (exactly(after, [x]) for x in (at_zero, at_one))
            except WorkbenchError:
                return
            if distance(z, (at_one - at_zero) * y + at_zero) > _SLACK:
                return
            scale, shift = (_by_channel(x) for x in (at_one - at_zero, at_zero))
            for axis in {0, 1, w.ndim - 1}:
                if scale.size in (1, w.shape[axis]):
                    yield w * scale.reshape(-1, *[1] * (w.ndim - 1 - axis))
            biases = (x for x in node.weights.values() if x.shape == (max(scale.size, shift.size),))
            if scale.size in (1, shift.size) or shift.size == 1:
                yield next(biases, 0) * scale + shift

    def restored(self) -> Graph:
        formats = {
            (node.name, name): format
            for node in self.converted.nodes
            for name, w in node.weights.items()
            if (format := _narrow_format(w))
        }
        sizes = {key: self.converted.node(key[0]).weights[key[1]].size for key in formats}
        common = Counter(format for key, format in formats.items() if sizes[key] >= _MANY)
        if not common:
            return self.converted
        nodes = []
        for node in self.converted.nodes:
            weights = dict(node.weights)
            for name, w in node.weights.items():
                if format := formats.get((node.name, name)):
                    format = format if w.size >= _MANY else common.most_common(1)[0][0]
                    weights[name] = self._restored(node, name, w, format)
            nodes.append(replace(node, weights=weights))
        if not any(sizes[key] >= _MANY for key in self.doubtful) and not self.narrowed:
            self.doubtful.clear()
        return replace(self.converted, nodes=tuple(nodes))

    def _restored(self, node: Node, name: str, w: Array, format: Format) -> Array:
        matches = self.pool.near(w, _NEAR)
        for match in matches:
            wide = match.laid_out(self.pool.arrays[match.key], w.shape)
            if np.allclose(w, wide, _SLACK, 0):
                return w
            if how := _rounding(w, wide, format):
                self.narrowed[f"{how} to {format.name}"] += 1
                return wide
        # A matrix that is near the source's, and is no rounding of it, is wrong and gets no allowance.
        if not matches or w.squeeze().ndim < 2:
            self.doubtful[node.name, name] = format
            self.narrowed[f"held in {format.name}"] += w.size >= _MANY
        return w

    def shaken(self, node: Node, random: np.random.Generator) -> Node:
        """With each weight moved by as much as its conversion may have moved it."""

        def moved(name: str, w: Array) -> Array:
            if not is_data(w) or not np.isfinite(w).all():
                return w
            if format := self.doubtful.get((node.name, name)):
                return np.asarray(w + np.sign(w) * format.ulp(w) * random.random(w.shape))
            return w if w.size == 1 else shaken(w, FLOAT32.epsilon, random)

        return replace(node, weights={name: moved(name, w) for name, w in node.weights.items()})

    def are_altered(self, node: Node) -> bool:
        """It has a matrix that is much like one of the source's, but is not that."""
        nearest = (
            (match.error, 1e-2 if (node.name, name) in self.doubtful else 1e-5)
            for name, w in node.weights.items()
            if is_data(w) and w.squeeze().ndim > 1
            for match in self.pool.near(w, 0.9, 1)
        )
        return any(error > allowed for error, allowed in nearest)

    def are_foreign(self, node: Node) -> bool:
        """It has a number that the source lacks. Matrices may be joined, so they go by their values."""
        for name, w in node.weights.items():
            if not is_data(w) or (node.name, name) in self.doubtful:
                continue
            if w.size == 1 and np.isclose(abs(w.item()), _USUAL, 1e-4, 0).any():
                continue
            if not self.pool.near(w, 1e-5):
                left = w.ravel()[:_MANY].astype(np.float32)
                for known in self.pool.arrays.values() if w.size > 1 else ():
                    left = left[~np.isin(left, known.astype(np.float32, copy=False))]
                if left.size:
                    return True
        return False


def shaken(x: Array, size: float, random: np.random.Generator) -> Array:
    # A short pattern, repeated: drawing a number for each element took longer than the layer.
    pattern = 1 + size * random.uniform(-1, 1, min(x.size, 4099))
    return np.asarray(x * np.resize(pattern, x.shape))


def _by_channel(x: Array) -> Array:
    """Without the axes along which it does not change."""
    for axis in range(x.ndim):
        if np.array_equal(x.min(axis), x.max(axis)):
            x = x.take([0], axis)
    return x.ravel()


def _are_round(w: Array) -> bool:
    with np.errstate(invalid="ignore"):
        return not (w.flat[:999] % 2.0**-4).any() and not (w % 2.0**-4).any()


def _narrow_format(w: Array) -> Format | None:
    if not is_data(w) or _are_round(w):
        return None  # zeros, ones and halves fit any format
    for format in (BFLOAT16, FLOAT16):
        if all(np.array_equal(format.round(x), x) for x in (w.flat[:64], w)):
            return format
    return None


def _rounding(narrow: Array, wide: Array, format: Format) -> str:
    slack = _SLACK * (np.abs(wide) + np.abs(wide).mean())
    lost, ulp = np.abs(narrow - wide), format.ulp(wide)
    # onnx's converters lift tiny weights to 1e-7, and ncnn's flush subnormals.
    tiny = np.maximum(np.abs(narrow), np.abs(wide)) < format.smallest_normal
    if (tiny | (lost <= ulp / 2 + slack)).all():
        return "rounded"
    is_below = np.abs(narrow) <= np.abs(wide) + slack
    return "truncated" if (tiny | is_below & (lost <= ulp + slack)).all() else ""
