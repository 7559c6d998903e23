"""An ONNX file as exporters leave it: with its nodes in any order, and its data in other files."""

import heapq
import os
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from onnx import TensorProto
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from workbench.errors import WorkbenchError, require
from workbench.files.paths import check_size, naming


def _subgraphs(node: Any) -> Iterator[Any]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def reads(node: Any) -> Iterator[str]:
    """Its inputs, and what its subgraphs take from outside."""
    yield from filter(None, node.input)
    for graph in _subgraphs(node):
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own |= {name for inner in graph.node for name in inner.output}
        used = (name for inner in graph.node for name in reads(inner))
        yield from (name for name in (*used, *(y.name for y in graph.output)) if name not in own)


def tensors(message: Any) -> Iterator[Any]:
    """Every tensor in a model or a part of one, at any depth."""
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for each in [value] if hasattr(value, "ListFields") else value:
                yield from tensors(each)


def sort_nodes(graph: Any) -> None:
    """Into running order. Nodes that are in it already keep their places."""
    nodes = list(graph.node)
    makers = {name: index for index, node in enumerate(nodes) for name in node.output}
    sorter: TopologicalSorter[int] = TopologicalSorter()
    for index, node in enumerate(nodes):
        sorter.add(index, *(makers[name] for name in reads(node) if name in makers))
        for inner in _subgraphs(node):
            sort_nodes(inner)
    try:
        sorter.prepare()
    except CycleError as error:
        blobs = [nodes[index].output[0] for index in error.args[1][:9]]
        raise WorkbenchError(f"its nodes form a circle: {' -> '.join(blobs)}.") from None
    ready: list[int] = []
    places: dict[int, int] = {}
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        index = heapq.heappop(ready)
        places[id(nodes[index])] = len(places)
        sorter.done(index)
    graph.node.sort(key=lambda node: places[id(node)])


def load_external_data(model: Any, path: Path) -> set[Path]:
    """Moves it into the model, and gives the files that it came from.

    onnx's own loader refuses links, which is how a model hub's cache holds every file. So a link is
    followed, but the model itself may name nothing outside its folder.
    """
    files = set()
    for tensor in filter(uses_external_data, tensors(model)):
        info = ExternalDataInfo(tensor)
        require(
            not os.path.isabs(info.location) and ".." not in Path(info.location).parts,
            f"the data of {tensor.name!r} is at {info.location!r}, outside the model's folder.",
        )
        source = path.parent / info.location
        if not source.exists() and path.is_symlink():
            source = path.resolve().parent / info.location
        with naming(f"its external data, {source}"):
            start, size = info.offset or 0, check_size(source)
            end = size if info.length is None else start + info.length
            require(
                start <= end <= size,
                f"it is truncated: it has {size:,} bytes, and {tensor.name!r} ends at {end:,}.",
            )
            with source.open("rb") as file:
                file.seek(start)
                tensor.raw_data = file.read(end - start)
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
        files.add(source.resolve())
    return files
