"""An ncnn model: a .param and a .bin as a graph, and written back with some layers in fp32."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

import numpy as np

from workbench.errors import WorkbenchError, known_names, require
from workbench.files.ncnn_bin import WeightReader, encode_weights, seeded_weights
from workbench.files.ncnn_param import FEATURE_MASK, Line, format_lines, named_params, read_lines
from workbench.files.paths import check_size, fresh_name, naming, write_file
from workbench.layers import registry
from workbench.layers.record import Params, Weight, resolved_params
from workbench.models.graph import FP32_MASK, INPUT, Graph, Node, needed
from workbench.models.readers import ncnn_detection, ncnn_sequences
from workbench.models.readers.ncnn_whole import WholeNode
from workbench.numerics.arrays import MAX_ELEMENTS, Array, Shape, checked_shape

# A layer whose mask turns 16 bits off misreads a 16-bit blob. This layer has no 16-bit form on any
# processor, so ncnn widens the blob for it. `Cast 0=1 1=1` does the same on x86, but not on ARM.
_WIDENER = "DeepCopy"
# On Vulkan nothing widens the blob, so there such a layer goes to the CPU.
_NO_VULKAN = 16
_KEPT = FP32_MASK | _NO_VULKAN
_WHOLE = {each.name: each for each in (*ncnn_sequences.LAYERS, *ncnn_detection.LAYERS)}
_REFUSED = [name for name in registry.POST_PROCESSORS if name not in _WHOLE]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class NcnnModel(Graph):
    lines: tuple[Line, ...]  # the whole file, whatever the outputs need
    data: bytes
    suffix = ".param"

    def shapes(self, inputs: Mapping[str, Shape]) -> dict[str, Shape]:
        """Every blob's shape. ncnn checks none, and gives garbage where they do not fit."""
        shapes = dict(inputs)
        for node in self.nodes:
            with node.located():
                made = node.shapes([shapes[blob] for blob in node.inputs])
                require(
                    len(made) == len(node.outputs),
                    f"it has {len(made)} output(s), but the line names {len(node.outputs)}.",
                )
            shapes.update(zip(node.outputs, made, strict=True))
        return shapes

    def fed(self, name: str, values: Array) -> Array:
        """Embed reads the bits of its input as int32."""
        readers = (node.layer for node in self.nodes if name in node.inputs)
        if "Embed" not in readers:
            return super().fed(name, values)
        with np.errstate(invalid="ignore"):
            words = values.astype(np.int32)
        require(
            np.array_equal(words, values), f"The input {name!r} must be whole numbers, for Embed."
        )
        return words

    def fitted(self, sample: dict[str, Array]) -> dict[str, Array]:
        """ncnn has no batch axis, but (1, 3, h, w) may be one channel with a depth of 3.

        So a first axis of 1 goes if the Input line has 3 channels, or if only the rest fits.
        """
        hints = {line.tops[0]: line.values for line in self.lines if line.layer == INPUT}

        def is_batched(name: str) -> bool:
            channels, depth = hints[name].get(2), hints[name].get(11)
            return not depth and sample[name].shape[:-2] == (1, channels)

        sample = {name: x[0] if is_batched(name) else x for name, x in sample.items()}
        ones = [name for name, x in sample.items() if x.ndim > 1 and len(x) == 1]
        errors = []
        for dropped in dict.fromkeys([(), tuple(ones), *combinations(ones, 1)]):
            tried = {name: x[0] if name in dropped else x for name, x in sample.items()}
            try:
                self.shapes({name: x.shape for name, x in tried.items()})
                return tried
            except WorkbenchError as error:
                errors.append(error)
        fed = ", ".join(f"{name!r} of shape {x.shape}" for name, x in sample.items())
        is_deep = any(x.ndim > 3 for x in sample.values())
        advice = " For a batch, pass a list of samples." if is_deep and not ones else ""
        raise WorkbenchError(f"{errors[is_deep and bool(ones)]} The model was given {fed}.{advice}")

    def weight_bytes(self) -> bytes:
        return self.data

    def text(self, keep: Collection[str] = ()) -> str:
        """The .param in which the layers named in `keep` run in fp32."""
        taken = {name for line in self.lines for name in (line.name, *line.tops)}
        wide: set[str] = set()
        lines = []
        for line in self.lines:
            if line.name in keep:
                bottoms = []
                for blob in line.bottoms:
                    bottoms.append(
                        blob if blob in wide else fresh_name(f"{blob[:200]}_fp32", taken)
                    )
                    if blob not in wide:
                        lines.append(Line(_WIDENER, bottoms[-1], (blob,), (bottoms[-1],), {}))
                mask = line.values.get(FEATURE_MASK, 0) | _KEPT
                line = replace(
                    line, bottoms=tuple(bottoms), values={**line.values, FEATURE_MASK: mask}
                )
            if line.name in keep or line.layer in (INPUT, _WIDENER):
                wide.update(line.tops)
            lines.append(line)
        return format_lines(lines)

    def destinations(self, path: Path) -> dict[Path, Callable[[Path], object]]:
        # A .bin says nothing of itself, so other weights are replaced only beside one of our plans.
        def holds(data: bytes) -> Callable[[Path], object]:
            return lambda old: _is_a_saved_plan(path) or old.read_bytes() == data

        return {path: holds(self.text().encode()), path.with_suffix(".bin"): holds(self.data)}

    def save(self, path: Path, keep: Collection[str]) -> None:
        write_file(path.with_suffix(".bin"), self.data)
        write_file(path, self.text(keep).encode())


def _is_a_saved_plan(path: Path) -> bool:
    """It keeps a layer in fp32, and is spelled as we would spell it."""
    try:
        lines = list(read_lines(path).values())
    except WorkbenchError:
        return False
    masks = (line.values.get(FEATURE_MASK) for line in lines)
    is_planned = any(isinstance(mask, int) and mask & _KEPT == _KEPT for mask in masks)
    return is_planned and path.read_bytes() == format_lines(lines).encode()


def read_ncnn(
    path: Path, weights: Path | None, seed: int | None, outputs: Sequence[str] | None
) -> NcnnModel:
    lines = _with_unique_names(read_lines(path))
    _check_wiring(path, lines)
    nodes = [_node(line, f"{path}, line {number}") for number, line in lines.items()]
    blobs = [blob for node in nodes for blob in node.outputs]
    used = {blob for line in lines.values() for blob in line.bottoms}
    known_names("output", outputs or (), blobs)
    outputs = outputs or [blob for blob in blobs if blob not in used]
    wanted = needed(nodes, outputs)
    _refuse_post_processors(wanted)
    specs = [_specs(node) for node in nodes]
    count = sum(math.prod(spec.shape) for each in specs for spec in each.values())
    require(
        count <= MAX_ELEMENTS,
        f"{path}: its {count:,} weights are over the limit of {MAX_ELEMENTS:,}.",
    )
    source = weights or path.with_suffix(".bin")
    if seed is None:
        data = _weight_file(source) if count or source.exists() else b""
    else:
        data = b"".join(
            encode_weights(each, seeded_weights(each, seed, node.name))
            for node, each in zip(nodes, specs, strict=True)
        )
    reader, filled = WeightReader(data), {}
    for node, each in zip(nodes, specs, strict=True):
        with naming(source), node.located():
            filled[node.name] = replace(node, weights=reader.layer(each))
    require(
        reader.offset == len(data),
        f"{source}: {len(data) - reader.offset:,} bytes are left over after the last layer of"
        f" {path}. The two files do not belong together, or a line has a wrong size or bias_term.",
    )
    return NcnnModel(
        name=path.name,
        files=(path.resolve(), source.resolve()),
        nodes=tuple(filled[node.name] for node in wanted),
        inputs=tuple(node.outputs[0] for node in wanted if node.layer == INPUT),
        outputs=tuple(outputs),
        lines=tuple(lines.values()),
        data=data,
    )


def _weight_file(path: Path) -> bytes:
    with naming(path):
        require(
            path.exists(),
            "there is no such file. Name the .bin with weights=, or pass seed=0 for random weights.",
        )
        check_size(path, 4 * MAX_ELEMENTS)
        return path.read_bytes()


def _with_unique_names(lines: Mapping[int, Line]) -> dict[int, Line]:
    """ncnn lets layers share a name, but rows and plans go by it."""
    taken = {line.name for line in lines.values()}
    seen: Counter[str] = Counter()
    renamed = {}
    for number, line in lines.items():
        seen[line.name] += 1
        name = (
            line.name
            if seen[line.name] == 1
            else fresh_name(f"{line.name}_{seen[line.name]}", taken)
        )
        renamed[number] = replace(line, name=name)
    return renamed


def _check_wiring(path: Path, lines: Mapping[int, Line]) -> None:
    made: dict[str, int] = {}
    for number, line in lines.items():
        with naming(f"{path}, line {number}, {line.layer} {line.name!r}"):
            require(line.tops, "it has no output.")
            for blob in line.bottoms:
                require(blob in made, f"no earlier layer makes its input {blob!r}.")
            for blob in line.tops:
                require(blob not in made, f"line {made.get(blob)} already makes the blob {blob!r}.")
                made[blob] = number


def _node(line: Line, where: str) -> Node:
    node = Node(
        name=line.name, layer=line.layer, inputs=line.bottoms, outputs=line.tops, where=where
    )
    with node.located():
        # The shape on its line is too often wrong to be held against an input.
        if line.layer == INPUT:
            require(
                (len(line.bottoms), len(line.tops)) == (0, 1),
                "it must have one output and no input.",
            )
            return replace(node, inputs=line.tops)
        if line.layer == _WIDENER:
            return replace(node, layer="Noop", mask=FP32_MASK)
        if line.layer in _REFUSED:
            return node
        mask = line.values.get(FEATURE_MASK, 0)
        require(isinstance(mask, int), f"{FEATURE_MASK}={mask!r} must be a whole number.")
        if whole := _WHOLE.get(line.layer):
            params = resolved_params(whole.params, named_params(whole, line))
            mask = mask if whole.is_narrowed else FP32_MASK
            return replace(WholeNode(**vars(node), record=whole), params=params, mask=mask)
        record = registry.record(line.layer)
        return replace(
            node, params=named_params(record, line) | record.from_blobs(len(line.tops)), mask=mask
        )


def _refuse_post_processors(nodes: Sequence[Node]) -> None:
    found = [node for node in nodes if node.layer in _REFUSED]
    if found:
        with found[-1].located():
            require(
                False,
                "it is a detection post-processor, which is not supported. Pass outputs= to stop"
                f" at blobs before any such layer. This one reads {list(found[-1].inputs)}.",
            )


def _specs(node: Node) -> dict[str, Weight]:
    if node.layer in (INPUT, *_REFUSED):
        return {}
    with node.located():
        if isinstance(node, WholeNode):
            p = Params(node.params)
            specs = node.record.weights(p)
        else:
            record = registry.record(node.layer)
            p = record.resolve(node.params)
            specs = record.weights(p)
        if "weight_data" in specs and "weight_data_size" in p:
            require(
                0 < p.weight_data_size == math.prod(specs["weight_data"].shape),
                f"weight_data_size={p.weight_data_size} does not fit the other parameters.",
            )
        for name, spec in specs.items():
            checked_shape(name, spec.shape)
        return specs
