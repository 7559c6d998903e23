"""One call of a module as a graph, with a node for each PyTorch function that it applies."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from workbench.files.paths import fresh_name
from workbench.models.graph import INPUT, Graph, Node, Outputs, needed
from workbench.models.load import Sample
from workbench.models.modules.calls import (
    Call,
    array,
    called,
    is_real,
    mapped,
    name_of,
    named_leaves,
    output_name,
    outputs_of,
    reals,
    submodules,
    widest,
)
from workbench.models.readers.failures import from_library
from workbench.numerics.arrays import Array


class _Slot:
    """Stands in a call for a blob or a weight."""

    def __init__(self, name: str, dtype: torch.dtype, device: torch.device) -> None:
        self.name, self.dtype, self.device = name, dtype, device


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TorchNode(Node):
    submodule: str
    function: Callable[..., Any]
    arguments: Any
    from_ncnn = False

    @property
    def label(self) -> str:
        return self.submodule

    def work(self, operands: Outputs) -> None:
        return None

    def evaluate(
        self, operands: Outputs, store: Callable[[Array], Array], only_weights: bool = False
    ) -> Outputs:
        values = {**self.weights, **dict(zip(self.inputs, operands, strict=True))}
        made: dict[str, torch.Tensor] = {}

        def filled(_: str, x: Any) -> Any:
            if not isinstance(x, _Slot):
                return x.clone() if torch.is_tensor(x) else x
            if x.name not in made:
                made[x.name] = torch.tensor(values[x.name].copy(), dtype=x.dtype, device=x.device)
            return made[x.name]

        args, kwargs = mapped(filled, self.arguments)
        with from_library("PyTorch cannot run it"), torch.no_grad():
            return [array(y) for y in _made(self.function(*args, **kwargs), args)]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ModuleGraph(Graph):
    def channels_first(self, values: Array) -> Array:
        if values.ndim < 2:
            return values
        return values.swapaxes(0, 1 if values.ndim > 3 else -1)


def _tensors(tree: Any) -> Iterator[torch.Tensor]:
    return (x for _, x in named_leaves(tree) if torch.is_tensor(x))


def _made(result: Any, args: Any) -> list[torch.Tensor]:
    """`x[i] = y` returns nothing, and makes a new x."""
    return list(_tensors(args[:1] if result is None else result))


class _Recorder(TorchFunctionMode):
    def __init__(self, parts: dict[str, torch.nn.Module]) -> None:
        super().__init__()
        self.parts, self.stack = parts, list[str]()
        self.nodes: list[Node] = []
        self.sample: Sample = {}
        self.taken: set[str] = set()
        # By a tensor's id: its blob, its count of changes then, and itself, so that the id stays its own.
        self.blobs: dict[int, tuple[str, int, torch.Tensor]] = {}

    def enter(self, name: str, _: Any, args: Any, kwargs: Any) -> None:
        if not self.stack:
            for key, x in (*named_leaves(args, "input"), *named_leaves(kwargs)):
                if torch.is_tensor(x):
                    blob = self.named(x, key)
                    self.sample[blob] = array(x)
                    self.nodes.append(
                        Node(name=blob, layer=INPUT, inputs=(blob,), outputs=(blob,), where=name)
                    )
        self.stack.append(name)

    def leave(self, *_: Any) -> None:
        self.stack.pop()

    def named(self, x: torch.Tensor, name: str) -> str:
        self.blobs[id(x)] = (fresh_name(name, self.taken), x._version, x)
        return self.blobs[id(x)][0]

    def blob_of(self, x: torch.Tensor) -> str:
        blob, version, _ = self.blobs[id(x)]
        if version != x._version:  # changed through a view, so its values are taken as they are
            inputs = (blob, *self.nodes[-1].outputs)
            self.add(lambda y: y, ((x.clone(),), {}), inputs, {}, [x], "change in place")
        return self.blobs[id(x)][0]

    def add(
        self, function: Any, arguments: Any, inputs: Any, weights: Any, made: Any, layer: str
    ) -> None:
        submodule = self.stack[-1] if self.stack else next(iter(self.parts))
        outputs = tuple(self.named(y, submodule) for y in made)
        self.nodes.append(
            TorchNode(
                name=outputs[0],
                layer=layer,
                inputs=tuple(dict.fromkeys(inputs)),
                outputs=outputs,
                where=next(iter(self.parts)),
                weights=weights,
                submodule=submodule,
                function=function,
                arguments=arguments,
                params={k: x for k, x in named_leaves(arguments) if isinstance(x, float)},
            )
        )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "function")
        if not self.stack or not any(id(x) in self.blobs for x in _tensors((args, kwargs))):
            return func(*args, **kwargs)
        inputs, weights = [], dict[str, Array]()

        def slot(key: str, x: Any) -> Any:
            if torch.is_tensor(x) and id(x) in self.blobs:
                inputs.append(self.blob_of(x))
                return _Slot(inputs[-1], x.dtype, x.device)
            if not is_real(x):
                return x.clone() if torch.is_tensor(x) else x
            is_fixed = isinstance(x, torch.nn.Parameter)
            weights[f" {key}"] = x.detach().cpu().numpy() if is_fixed else array(x)
            return _Slot(f" {key}", x.dtype, x.device)

        arguments = mapped(slot, (args, kwargs))
        result = func(*args, **kwargs)
        made = _made(result, args if name == "__setitem__" else ())
        if any(self.blobs.get(id(y), ("", None))[1] != y._version for y in made):
            self.add(func, arguments, inputs, weights, made, name.strip("_"))
        return result


def recorded(module: torch.nn.Module, call: Call) -> tuple[Graph, Sample]:
    with torch.inference_mode(False):
        wide, dtype = widest(module, call)
        recorder = _Recorder(submodules(wide))
        with ExitStack() as hooks, recorder:
            for name, part in recorder.parts.items():
                enter = partial(recorder.enter, name)
                hooks.enter_context(part.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(part.register_forward_hook(recorder.leave))
            result = called(wide, call, dtype)
        outputs_of(result)
        outputs = []
        for key, y in reals(result).items():
            if id(y) in recorder.blobs:
                blob, name = recorder.blob_of(y), fresh_name(output_name(key), recorder.taken)
                recorder.nodes.append(_renaming(blob, name, recorder.nodes))
                outputs.append(name)
    inputs = tuple(recorder.sample)
    graph = ModuleGraph(
        name=name_of(module),
        nodes=needed(recorder.nodes, [*outputs, *inputs]),
        inputs=inputs,
        outputs=tuple(outputs),
        files=(),
        noise=float(torch.finfo(dtype).eps),
    )
    return graph, recorder.sample


def _renaming(blob: str, name: str, nodes: list[Node]) -> Node:
    maker = next(node for node in nodes if blob in node.outputs)
    return TorchNode(
        name=name,
        layer="Identity",
        inputs=(blob,),
        outputs=(name,),
        where=maker.where,
        submodule=maker.label,
        function=lambda y: y,
        arguments=((_Slot(blob, torch.float64, torch.device("cpu")),), {}),
    )
