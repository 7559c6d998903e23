"""Calling a module on a sample, and naming what goes in and out."""

import copy
import dataclasses
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from workbench.errors import WorkbenchError, require
from workbench.models.steps import Blobs
from workbench.numerics.arrays import Array, as_array


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def is_real(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def named_leaves(tree: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    branches: Any
    if isinstance(tree, Mapping):
        branches = tree.items()
    elif isinstance(tree, tuple | list):
        branches = zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True)
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        branches = ((each.name, getattr(tree, each.name)) for each in dataclasses.fields(tree))
    else:
        yield name, tree
        return
    for key, branch in branches:
        yield from named_leaves(branch, f"{name}.{key}" if name else str(key))


def reals(tree: Any) -> dict[str, torch.Tensor]:
    return {name: x for name, x in named_leaves(tree) if is_real(x)}


def mapped(change: Callable[[str, Any], Any], tree: Any, name: str = "") -> Any:
    """With `change` applied to each of its `named_leaves`. Containers keep their types."""

    def branch(key: Any, value: Any) -> Any:
        return mapped(change, value, f"{name}.{key}" if name else str(key))

    if isinstance(tree, tuple | list):
        keys = getattr(tree, "_fields", range(len(tree)))
        items = [branch(key, value) for key, value in zip(keys, tree, strict=True)]
        if all(a is b for a, b in zip(items, tree, strict=True)):
            return tree
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, Mapping):
        changes = {k: new for k, old in tree.items() if (new := branch(k, old)) is not old}
        tree = copy.copy(tree) if changes else tree
        for key, value in changes.items():
            tree[key] = value
        return tree
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        names, tree = (each.name for each in dataclasses.fields(tree)), copy.copy(tree)
        for key in names:
            object.__setattr__(tree, key, branch(key, getattr(tree, key)))
        return tree
    return change(name, tree)


def calls(module: torch.nn.Module, inputs: Any, argument: str = "inputs") -> list[Call]:
    """A list is several samples. A sample is one argument, a tuple of them, or a dict of keywords."""
    require(inputs is not None, f"Give {argument}: a tensor, a tuple of them, or a dict by name.")
    given = inputs if isinstance(inputs, list) else [inputs]
    require(given, f"{argument} is empty: give at least one sample.")
    device = next(iter(module.state_dict().values()), torch.empty(0)).device

    def tensor(_: str, x: Any) -> Any:
        x = torch.from_numpy(np.array(as_array(argument, x))) if isinstance(x, np.ndarray) else x
        if is_real(x):
            require(
                x.isfinite().any() or not x.numel() or x.isinf().all(),
                "An input is all NaN, so there is no error to measure.",
            )
        return x.to(device) if isinstance(x, torch.Tensor) else x

    return [
        Call((), mapped(tensor, dict(each)))
        if isinstance(each, Mapping)
        else Call(mapped(tensor, each if isinstance(each, tuple) else (each,)), {})
        for each in given
    ]


def copied(module: torch.nn.Module) -> torch.nn.Module:
    """In evaluation mode. The copy shares the weights' memory until their type is changed."""
    shared = {
        id(w): torch.nn.Parameter(w.detach(), requires_grad=False) for w in module.parameters()
    }
    try:
        return copy.deepcopy(module, shared).eval()
    except Exception as error:
        raise WorkbenchError(f"{name_of(module)} cannot be copied: {error}") from error


def name_of(module: torch.nn.Module) -> str:
    return type(module).__name__


def submodules(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """By name. The module itself goes by the name of its class."""
    require(
        not isinstance(module, torch.jit.ScriptModule),
        "A TorchScript module cannot be watched as it runs. Pass the module that it was made from.",
    )
    named = dict(module.named_modules())
    root = name_of(module) + "()" * (name_of(module) in named)
    return {name or root: each for name, each in named.items()}


def called(module: torch.nn.Module, call: Call, dtype: torch.dtype) -> Any:
    """On copies of the inputs, with the floats among them in `dtype`."""

    def fresh(_: str, x: Any) -> Any:
        return x.to(dtype if is_real(x) else x.dtype, copy=True) if torch.is_tensor(x) else x

    try:
        with torch.no_grad(), _uncompiled(), warnings.catch_warnings(action="ignore"):
            return module(*mapped(fresh, call.args), **mapped(fresh, call.kwargs))
    except (WorkbenchError, MemoryError):
        raise
    except Exception as error:
        raise WorkbenchError(
            f"{name_of(module)} did not run in {type_of(dtype)} ({type(error).__name__}: {error})."
            " A tuple of inputs is its arguments, a dict its keywords, and a list several samples."
        ) from error


def _uncompiled() -> Any:
    """Or torch.compile would compile our hooks, again for each submodule."""
    return (
        torch.compiler.set_stance("force_eager")
        if "torch._dynamo" in sys.modules
        else nullcontext()
    )


def type_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def array(x: torch.Tensor) -> Array:
    """A copy. 16-bit floats become float32."""
    dtype = torch.float32 if is_real(x) and x.itemsize < 4 else x.dtype
    return x.detach().to("cpu", dtype, copy=True).numpy()


def output_name(key: str) -> str:
    return f"output.{key}" if key[:1].isdigit() else key or "output"


def outputs_of(result: Any) -> Blobs:
    found = {output_name(key): array(y) for key, y in reals(result).items()}
    require(found, "The module returns no tensor of floats, so there is no error to measure.")
    return found


def widest(module: torch.nn.Module, call: Call) -> tuple[torch.nn.Module, torch.dtype]:
    """A copy in float64, or in float32 if its own code does not allow that."""
    try:
        wide = copied(module).double()
        called(wide, call, torch.float64)
    except (WorkbenchError, TypeError):
        return copied(module).float(), torch.float32
    return wide, torch.float64


def device_of(module: torch.nn.Module) -> str:
    return f"PyTorch {torch.__version__}, {next(module.parameters(), torch.empty(0)).device}"


def notes_on(module: torch.nn.Module, wide_type: torch.dtype) -> Iterator[str]:
    if wide_type != torch.float64:
        yield "its code does not run in float64, so errors are against float32"
    if any(w.itemsize == 2 for w in module.parameters()):
        yield "it has 16-bit weights already, so what rounding them cost is not seen"
