"""A module as the subject of a plan."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from workbench.errors import WorkbenchError
from workbench.models.modules.calls import (
    Call,
    array,
    called,
    device_of,
    name_of,
    notes_on,
    outputs_of,
    submodules,
    widest,
)
from workbench.models.modules.narrowing import Narrowed, dtype_for, fingerprint, matrices
from workbench.models.modules.watching import Watch
from workbench.models.planning.subject import LARGE, Subject, Units
from workbench.models.quantization import Quantization
from workbench.models.steps import Blobs
from workbench.options import Options


class ModuleSubject(Subject):
    backend = "torch"

    def __init__(
        self,
        module: torch.nn.Module,
        fed: list[Call],
        options: Options,
        quantization: Quantization | None,
    ) -> None:
        self.name, self.device, self.fed = name_of(module), device_of(module), fed
        self.fingerprint = fingerprint(module)
        self.low = Narrowed(module, dtype_for(options), quantization)
        wide, dtype = widest(module, fed[0])
        self.notes, self.exact = tuple(notes_on(module, dtype)), []
        work: Counter[str] = Counter()
        self._callees: dict[str, dict[str, None]] = {}  # in the order in which they end
        for call in fed:
            with Watch(values=False).over(submodules(wide)) as visits:
                result = called(wide, call, dtype)
            self.exact.append(outputs_of(result))
            for visit in visits.values():
                if visit.computes or visit.name in self._callees:
                    work[visit.name] += visit.multiply_adds
                    self._callees[visit.name] = self._callees.pop(visit.name, {})
                    if visit.caller and visit.caller[0] != visit.name:
                        self._callees.setdefault(visit.caller[0], {})[visit.name] = None
        self.work = {
            k: n for k, n in work.items() if not quantization or matrices(self.low.parts[k])
        }
        self.is_large = sum(w.numel() for w in module.parameters()) >= LARGE
        is_on_cpu = all(w.is_cpu for w in module.parameters())
        self._is_quick = self.is_large and is_on_cpu and self.low.dtype != torch.float32
        self._widened: dict[str, tuple[Any, ...]] = {}

    def names(self) -> Collection[str]:
        return self.low.parts

    def levels(self) -> Sequence[Units]:
        """The innermost submodules; then those that hold them, with their own sums; and so on."""
        if self.low.quantization:
            return super().levels()
        heights: dict[str, int] = {}
        for name in self.work:
            heights[name] = 1 + max((heights.get(x, 0) for x in self._callees[name]), default=0)
        levels: list[Units] = []
        for height in sorted(set(heights.values())):
            within = [name for name in heights if heights[name] <= height]
            inner = {callee for name in within for callee in self._callees[name]}
            levels.append({name: (name,) for name in within if name not in inner})
        return levels

    def keeping(self, layers: frozenset[str]) -> list[Blobs]:
        self.low.keep(layers)
        with self._quick_products():
            return self._outputs(self.low.input_type)

    def confirming(self, layers: frozenset[str]) -> list[Blobs] | None:
        self.low.keep(layers)
        return self._outputs(self.low.input_type) if self._is_quick else None

    def alone(self, layers: Collection[str]) -> list[Blobs]:
        self.low.narrow_only(layers)
        with self._quick_products():
            return self._outputs(torch.float32)

    def _outputs(self, dtype: torch.dtype) -> list[Blobs]:
        try:
            return [outputs_of(called(self.low.module, call, dtype)) for call in self.fed]
        except WorkbenchError as error:
            if "without overflow" not in str(error):
                raise
            return []  # a constant that PyTorch refuses is one more reason to keep its layer

    @contextmanager
    def _quick_products(self) -> Iterator[None]:
        """Most processors multiply in 16 bits ten times slower. This differs only in a sum's order."""
        linear = {
            name: part
            for name, part in self.low.parts.items()
            if self._is_quick and type(part) is torch.nn.Linear and part.weight.itemsize == 2
        }
        for name, part in linear.items():
            if name not in self._widened:
                self._widened[name] = tuple(w.float() for w in part.parameters())
            vars(part)["forward"] = partial(_linear, self._widened[name])
        try:
            yield
        finally:
            for part in linear.values():
                del vars(part)["forward"]

    def covered(self, layers: Collection[str]) -> Collection[str]:
        return self.low.inside(layers) & self.work.keys()

    def weight_bytes(self, layers: Collection[str]) -> int:
        kept, quantization, sizes = self.low.inside(layers), self.low.quantization, {}
        for name, part in self.low.parts.items():
            for key, w in self.low.wide[name].items():
                size = w.numel() * (4 if name in kept else self.low.dtype.itemsize)
                if quantization and name not in kept and key in matrices(part):
                    size = quantization.bytes_of(array(w), matrices(part)[key])
                sizes[w.data_ptr(), size] = size  # tied weights count once
        return sum(sizes.values())


def _linear(weights: Sequence[torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.linear(x.float(), *weights).to(x.dtype)
