"""Runs of a module in which each call of a submodule is seen, and may be given clean values."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from workbench.models.modules.calls import array, is_real, mapped, named_leaves, reals, type_of
from workbench.models.modules.narrowing import narrowed, unrounded
from workbench.models.overflow import MASK, ceiling, clamping
from workbench.models.steps import Blobs
from workbench.numerics.arrays import Array
from workbench.numerics.formats import FORMATS

Key = tuple[str, int]  # a submodule, and how often it was called before
FIRST = "0.0"  # among a visit's inputs: the first of the positional arguments
_COPIES = ("clone", "_to_copy", "_unsafe_view", "cat", "stack", "copy_", "lift_fresh")
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}  # the place of the left factor


@dataclass
class Visit:
    """One call of a submodule."""

    name: str
    caller: Key | None
    inputs: Blobs = field(default_factory=dict)
    outputs: Blobs = field(default_factory=dict)
    computes: bool = False  # in its own code, as opposed to that of the submodules that it calls
    made_infinity: bool = False
    multiply_adds: int = 0
    clamp: str = ""  # the remedy, if PyTorch refused one of its constants


class Watch(TorchDispatchMode):
    """With `clean`, each submodule reads and hands on that run's values in place of this run's."""

    def __init__(self, clean: Mapping[Key, Visit] | None = None, values: bool = True) -> None:
        super().__init__()
        self.visits: dict[Key, Visit] = {}  # in the order in which they end
        self._clean, self._values = clean or {}, values
        self._counts: Counter[str] = Counter()
        self._stack: list[tuple[Key, Visit]] = []
        self._is_ours = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or PyTorch imports its compiler and Triton: seconds, and a crash once PoCL has built here."""
        return False

    @contextmanager
    def over(self, parts: Mapping[str, torch.nn.Module]) -> Iterator[dict[Key, Visit]]:
        with ExitStack() as hooks:
            for name, part in parts.items():
                enter = partial(self._enter, name)
                hooks.enter_context(
                    part.register_forward_pre_hook(enter, with_kwargs=True, prepend=True)
                )
                hooks.enter_context(part.register_forward_hook(self._leave))
            with self:
                yield self.visits

    def _enter(self, name: str, _: Any, args: Any, kwargs: Any) -> Any:
        key = (name, self._counts[name])
        self._counts[name] += 1
        visit = Visit(name, self._stack[-1][0] if self._stack else None)
        self._stack.append((key, visit))
        clean = self._clean[key].inputs if key in self._clean else {}
        return self._swapped((args, kwargs), visit.inputs, clean)

    def _leave(self, _: Any, args: Any, result: Any) -> Any:
        key, visit = self._stack.pop()
        self.visits[key] = visit
        clean = self._clean[key].outputs if key in self._clean else {}
        return self._swapped(result, visit.outputs, clean)

    def _swapped(self, tree: Any, seen: Blobs, clean: Blobs) -> Any:
        made: dict[int, Any] = {}  # attention asks whether its query is its key

        def swap(name: str, x: Any) -> Any:
            if not is_real(x) or not self._values:
                return x
            seen[name] = array(unrounded(x))
            if name not in clean or clean[name].shape != x.shape:
                return x
            if id(x) not in made:
                made[id(x)] = narrowed(_with_masks_for(x, clean[name]), x.dtype)
            return made[id(x)]

        self._is_ours = True
        try:
            return mapped(swap, tree)
        finally:
            self._is_ours = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_ours or not self._stack:
            return func(*args, **kwargs)
        visit, name = self._stack[-1][1], func.overloadpacket.__name__
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            if "without overflow" not in str(error):
                raise
            args = _clamped(args, kwargs, visit, error)
            result = func(*args, **kwargs)
        made = reals(result).values()
        if made and not func.is_view:
            visit.computes |= name not in _COPIES
            visit.multiply_adds += _multiply_adds(name, args, next(iter(made)))
            if self._clean and any(y.itemsize == 2 and y.isinf().any() for y in made):
                visit.made_infinity = True
        return result


def _with_masks_for(x: torch.Tensor, clean: Array) -> torch.Tensor:
    """A mask is written as the least number of its type, so it differs from run to run."""
    wide = torch.from_numpy(clean).to(x.device, copy=True)
    least = torch.finfo(x.dtype).min
    return wide.masked_fill_((wide <= -MASK) & (wide < least) & wide.isfinite(), least)


def _clamped(args: Any, kwargs: Any, visit: Visit, error: Exception) -> Any:
    """As in `scores.masked_fill(mask, -1e9)`, which PyTorch refuses in float16."""
    types = [kwargs.get("dtype"), *(x.dtype for x in reals(args).values())]
    dtype = next((each for each in types if each in (torch.float16, torch.bfloat16)), None)
    numbers = [x for _, x in named_leaves(args) if isinstance(x, int | float)]
    value = max(numbers, key=abs, default=0)
    if dtype is None or not value:
        raise error
    format = FORMATS[type_of(dtype)]
    visit.clamp = clamping(value, format)
    held = ceiling(format) * (1 if value > 0 else -1)
    return mapped(lambda _, x: held if x is value else x, args)


def _multiply_adds(name: str, args: Any, y: torch.Tensor) -> int:
    if name in _PRODUCTS:
        return y.numel() * args[_PRODUCTS[name]].shape[-1]
    if name == "convolution":
        is_transposed = args[6]
        return (args[0] if is_transposed else y).numel() * args[1][0].numel()
    if "scaled_dot_product" in name:
        return 2 * y.numel() * args[1].shape[-2]
    return 0
