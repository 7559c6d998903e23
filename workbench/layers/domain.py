"""The values that a layer's input or weight may take."""

from dataclasses import dataclass

import numpy as np

from workbench.numerics.arrays import Array


@dataclass(frozen=True)
class Domain:
    """The values that an input may take. Nothing closer to zero than `gap` is drawn."""

    low: float = -np.inf
    high: float = np.inf
    gap: float = 0.0
    below_width: bool = False  # a shift count, which is less than the bits of its type

    def fit(self, values: Array) -> Array:
        """Reflect values back in at the ends, so that they stay spread out."""
        low, high = self.low, self.high
        if (low, high, self.gap) == (-np.inf, np.inf, 0):
            return values
        with np.errstate(invalid="ignore"):
            if np.isfinite(high - low):
                width = high - low
                inside = high - np.abs(np.nan_to_num((values - low) % (2 * width)) - width)
            else:
                inside = 2 * (low if np.isfinite(low) else high) - values
        values = np.where((values < low) | (values > high), inside, values)
        side = np.where((values < 0) | (high <= 0), -self.gap, self.gap)
        return np.where(np.abs(values) < self.gap, side, values)


@dataclass(frozen=True)
class Stretched(Domain):
    """Values spread over the whole range, and not only next to its nearer end."""

    def fit(self, values: Array) -> Array:
        return super().fit(self.low + np.abs(values) * (self.high - self.low))
