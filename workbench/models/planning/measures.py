"""How good some outputs are: their relative L2 error, or the user's own measure."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError, require
from workbench.models import measure
from workbench.models.steps import Blobs

Metric = Callable[[Any, Any], Any]


class Measure:
    def __init__(self, metric: Metric | None, exact: Sequence[Blobs], target: float) -> None:
        require(
            metric is None or callable(metric),
            f"metric={metric!r} must be a function of (expected, actual) that gives a number.",
        )
        self.metric, self.exact, self.higher_is_better = metric, exact, False
        self.name = "" if metric is None else getattr(metric, "__name__", type(metric).__name__)
        self.perfect = 0.0
        if metric is not None:
            self.perfect = self.of(exact)
            require(
                math.isfinite(self.perfect),
                "The metric is not finite on the exact outputs themselves.",
            )
            # Higher is better if noise lowers it.
            spoiled = self.of([{k: _spoiled(y) for k, y in each.items()} for each in exact])
            is_telling = math.isfinite(spoiled) and spoiled != self.perfect
            self.higher_is_better = (
                spoiled < self.perfect if is_telling else self.perfect >= max(target, 1e-6)
            )

    def of(self, actual: Sequence[Blobs] | None) -> float:
        """A run that crashed, or that gave NaN, has the worst value there is."""
        worst = -math.inf if self.higher_is_better else math.inf
        if actual is None:
            return worst
        if self.metric is None:
            return self.error(actual)
        pairs = list(zip(self.exact, actual, strict=True))
        if any(
            np.isfinite(a[y]).all() and not np.isfinite(b[y]).all() for a, b in pairs for y in a
        ):
            return worst
        value = float(np.mean([self._called(*pair) for pair in pairs]))
        return worst if math.isnan(value) else value

    def error(self, actual: Sequence[Blobs] | None) -> float:
        return measure.worst_error(self.exact, actual, list(self.exact[0])) if actual else math.inf

    def loss(self, value: float) -> float:
        """Lower is better."""
        return -value if self.higher_is_better else value

    def _called(self, expected: Blobs, actual: Blobs) -> float:
        def given(outputs: Blobs) -> Any:
            copies = {
                name: outputs[name].astype(np.float64 if y.dtype.kind == "f" else y.dtype)
                for name, y in expected.items()
            }
            return copies if len(copies) > 1 else next(iter(copies.values()))

        assert self.metric
        try:
            value = self.metric(given(expected), given(actual))
        except Exception as error:
            form = f"dicts of arrays, with {list(expected)}" if len(expected) > 1 else "arrays"
            error.add_note(f"A metric is called with (expected, actual), which are {form}.")
            raise
        try:
            return float(value)
        except (TypeError, ValueError):
            raise WorkbenchError(f"The metric must give one number, not {value!r:.80}.") from None


def _spoiled(y: Any) -> Any:
    """The same values in other places, so that they are still probabilities or classes."""
    shuffled = np.random.default_rng(0).permutation(y.ravel()).reshape(y.shape)
    return shuffled if not np.array_equal(shuffled, y) else y + 1
