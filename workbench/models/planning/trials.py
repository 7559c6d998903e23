"""The runs behind a plan: each is measured once, and the result is confirmed."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from workbench.errors import KernelError
from workbench.models.planning.measures import Measure
from workbench.models.planning.search import smallest_set
from workbench.models.planning.subject import Subject, Units
from workbench.models.planning.units import layers_of
from workbench.models.steps import Blobs

# A measure such as accuracy is flat over many plans. This much of the L2 error puts them in order.
_TIE = 1e-12


class Trials:
    def __init__(self, subject: Subject, measure: Measure, target: float, bar: Any) -> None:
        self.subject, self.measure, self.bar, self.runs = subject, measure, bar, 0
        self.limit = measure.loss(target)
        self._seen: dict[frozenset[str], tuple[float, float]] = {}

    def _run(self, run: Callable[[], list[Blobs]], may_crash: bool = True) -> tuple[float, float]:
        """The measure's value, and a loss that puts equal values in order."""
        self.runs += 1
        self.bar.total = max(self.bar.total, self.runs + 1)  # the search has no fixed length
        self.bar.update()
        try:
            outputs = run() or None
        except KernelError as error:
            # A kernel that crashes in 16 bits is one more reason to keep its layer in fp32.
            if not may_crash or error.report.verdict == "skip":
                raise
            outputs = None
        value = self.measure.of(outputs)
        loss = self.measure.loss(value)
        if self.measure.metric:
            loss += _TIE * (min(self.measure.error(outputs), 1) - 1)
        return value, loss

    def keeping(self, layers: frozenset[str]) -> tuple[float, float]:
        if layers not in self._seen:
            is_last_resort = layers >= self.subject.work.keys()
            self._seen[layers] = self._run(lambda: self.subject.keeping(layers), not is_last_resort)
        return self._seen[layers]

    def meets(self, layers: frozenset[str]) -> bool:
        return self.keeping(layers)[1] <= self.limit

    def effect(self, layers: Sequence[str]) -> tuple[float, float]:
        value, loss = self._run(lambda: self.subject.alone(layers))
        return abs(value - self.measure.perfect), loss

    def real(self, layers: frozenset[str]) -> float:
        outputs = self.subject.confirming(layers)
        return self.keeping(layers)[0] if outputs is None else self.measure.of(outputs or None)

    def confirmed(
        self, units: Units, effects: Mapping[str, tuple[float, float]]
    ) -> tuple[frozenset[str], float]:
        """The units to keep, and the measure when they really run so."""
        losses = {unit: loss for unit, (_, loss) in effects.items()}
        kept = smallest_set(
            list(units),
            lambda chosen: self.keeping(layers_of(units, chosen))[1],
            self.limit,
            losses,
            is_thorough=not self.subject.is_large,
        )
        others = sorted(units.keys() - kept, key=losses.__getitem__)
        while self.measure.loss(value := self.real(layers_of(units, kept))) > self.limit and others:
            kept |= {others.pop()}
        return kept, value
