"""KernelBench's modules at reduced sizes, with PyTorch's own kernels and with planted slips.

They are read from a checkout of ScalingIntelligence/KernelBench at v0, and are not part of this project.
"""

import ast
import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

_CAPS = (8, 12, 16, 24, 48, 96, 200)
_BATCH = 2
_ELEMENTS = 20_000  # in any input or output


def _capped(path: Path, cap: int) -> tuple[torch.nn.Module, list[Any]]:
    """With every size that the file sets at its top level cut down to `cap`."""
    tree = ast.parse(path.read_text())
    for statement in (each for each in tree.body if isinstance(each, ast.Assign)):
        most = _BATCH if ast.unparse(statement.targets[0]) == "batch_size" else cap
        statement.value = _Cap(most).visit(statement.value)
    names: dict[str, Any] = {"__name__": path.stem}
    exec(compile(ast.fix_missing_locations(tree), str(path), "exec"), names)
    torch.manual_seed(0)
    module = names["Model"](*names["get_init_inputs"]())
    if any(isinstance(each, torch.nn.Dropout) for each in module.modules()):
        module.eval()
    return module, names["get_inputs"]()


class _Cap(ast.NodeTransformer):
    def __init__(self, most: int) -> None:
        self.most = most

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return ast.Constant(min(node.value, self.most)) if type(node.value) is int else node


def reduced(path: Path) -> tuple[torch.nn.Module, list[Any]]:
    found = None
    for cap in _CAPS:
        with suppress(RuntimeError, ValueError, IndexError):  # such as a window that no longer fits
            module, inputs = _capped(path, cap)
            tensors = [*filter(torch.is_tensor, inputs), copy.deepcopy(module)(*inputs)]
            if found and max(x.numel() for x in tensors) > _ELEMENTS:
                break
            found = module, inputs
    assert found, f"{path.name} runs at no reduced size"
    return found


def slips(module: torch.nn.Module) -> Iterator[tuple[str, Callable[..., Any]]]:
    """Each goes round the module, so that it can be planted in any of them."""

    def last_zeroed(x: torch.Tensor) -> torch.Tensor:
        x = x.clone()
        x[..., -1] = 0
        return x

    def gain(*inputs: Any) -> torch.Tensor:
        y = module(*inputs)
        return (y.float() * 1.02).to(y.dtype) if y.is_floating_point() else y

    def last_output(*inputs: Any) -> torch.Tensor:
        y = module(*inputs).contiguous()
        y.view(-1)[-1] = 0
        return y

    yield "a gain of 2%", gain
    yield "the last output is zero", last_output
    yield "the last column is not read", lambda x, *rest: module(last_zeroed(x), *rest)
    yield "the input is read one place late", lambda x, *rest: module(x.roll(-1, -1), *rest)
    if weights := [name for name, w in module.named_parameters() if w.ndim > 1]:
        other = copy.deepcopy(module)
        weight = other.get_parameter(weights[0]).data
        weight.view(len(weight), -1)[:, -1] = 0
        yield "the last weight of each filter is not read", other
