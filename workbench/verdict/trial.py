"""One case under one set of options, and the references that a sweep's cells can share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

import numpy as np

from workbench.backends.base import Backend, Job, Result
from workbench.backends.choose import execute
from workbench.backends.process.worker import WORKER, Worker
from workbench.diagnosis.evidence import Evidence
from workbench.files.text_dump import Printed
from workbench.layers.bounded import Arithmetic, Bounded
from workbench.numerics.arrays import Array, is_float, relative_l2
from workbench.numerics.formats import FLOAT32, FORMATS
from workbench.options import Options
from workbench.tensors.buffer import PLAIN_FILL, Fill
from workbench.testcases.case import Case
from workbench.testcases.evaluate import Expectation, Load, expectations, values
from workbench.testcases.placement import Placement, place, quantized, rounded

Cached = TypeVar("Cached")
Transform = Literal["none", "small", "any"]


@dataclass
class Trial:
    """`backend` is None for outputs that came from elsewhere. `shared` belongs to `original`."""

    original: Case
    options: Options
    backend: Backend | None
    shared: dict[Any, Any] = field(default_factory=dict)
    worker: Worker = field(default=WORKER, kw_only=True)
    printed: Sequence[Printed | None] = field(default=(), kw_only=True)  # how each output was

    def cached(self, key: Any, make: Callable[[], Cached]) -> Cached:
        key = (self.options.precision == "int8", key)
        if key not in self.shared:
            self.shared[key] = make()
        return self.shared[key]

    @cached_property
    def unrounded(self) -> Case:
        return self.cached("case", lambda: quantized(self.original, self.options))

    @cached_property
    def placement(self) -> Placement:
        return place(self.unrounded, self.options)

    @cached_property
    def case(self) -> Case:
        return self.cached(self.placement.formats, lambda: rounded(self.unrounded, self.placement))

    @property
    def is_built_in(self) -> bool:
        return self.backend is not None and self.backend.built_in

    def arithmetic(self, transform: Transform) -> Arithmetic:
        """Of a kernel that we did not write, the algorithm is not known."""
        format = FORMATS[self.placement.arithmetic]
        if self.is_built_in:
            return Arithmetic(format)
        tensors = (*self.placement.inputs, *self.placement.outputs)
        used = [FORMATS[each.dtype] for each in tensors if each.dtype in FORMATS]
        return Arithmetic(format, max(used, key=lambda f: f.epsilon, default=FLOAT32), transform)

    def run(self, case: Case | None = None, fill: Fill = PLAIN_FILL) -> Result:
        assert self.backend is not None
        return execute(
            self.backend, Job(case or self.case, self.options, self.placement, fill), self.worker
        )

    def expected(self, transform: Transform, case: Case | None = None) -> list[Expectation]:
        arithmetic = self.arithmetic(transform)
        if case is not None:
            return self.expectations(case, arithmetic)
        key = (self.placement.formats, arithmetic)
        return self.cached(key, lambda: self.expectations(self.case, arithmetic))

    def expectations(self, case: Case, arithmetic: Arithmetic) -> list[Expectation]:
        expected = expectations(case, self.placement, arithmetic, self.loader(case))
        for i, printed in enumerate(self.printed):
            if printed:
                e = expected[i]
                lost = printed.resolution(np.abs(e.value) + e.budget)
                expected[i] = replace(e, budget=e.budget + lost, limit=e.limit + 2 * lost)
        return expected

    def loader(self, case: Case) -> Load:
        return Bounded.loaded

    def evidence(
        self,
        outputs: tuple[Array, ...],
        transform: Transform,
        unwritten: tuple[Array, ...] = (),
        case: Case | None = None,
    ) -> list[Evidence]:
        arithmetic, expected = self.arithmetic(transform), self.expected(transform, case)
        outputs = tuple(
            y.astype(np.float64) if e.format and not is_float(y) else y
            for y, e in zip(outputs, expected, strict=True)
        )
        masks = [mask if mask.any() else None for mask in unwritten] or [None] * len(outputs)
        return [
            Evidence(
                case or self.case, self.placement, arithmetic, i, expected[i], outputs[i], masks[i]
            )
            for i in range(len(outputs))
        ]

    def input_rounding(self, evidence: list[Evidence]) -> float:
        """What the rounding of inputs and weights cost, before the kernel did anything."""
        if self.placement.precision in ("fp32", "fp64"):
            return 0.0

        def measure() -> float:
            exact = self.cached("exact", lambda: np.concatenate(values(self.original), axis=None))
            finite = np.isfinite(exact)
            stored = np.concatenate([each.expected for each in evidence], axis=None)
            return relative_l2(exact[finite], stored[finite])

        return self.cached((self.placement.formats, "input rounding"), measure)
