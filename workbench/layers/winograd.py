"""What the limit of a convolution allows for a Winograd transform.

A tile mixes its neighbours in, so an element's own terms bound nothing: |x| is taken from its
neighbourhood. A worst-case bound would admit any output, so the growth factors are measured ones,
with a margin. tests/verdict/test_winograd.py measures them.
"""

from collections.abc import Sequence

import numpy as np

from workbench.layers.bounded import Bounded
from workbench.layers.windows import Window
from workbench.numerics.arrays import Array
from workbench.numerics.formats import FLOAT16, FLOAT32

_REACH = 7  # F(6, 3) has tiles of 8
# How much tiles amplify a rounding: F(2, 3), which is exact on small integers, and up to F(6, 3).
# F(6, 3) reached 424 on a lone corner tap, among 160,000 outputs.
_GROWTH = {"small": 12, "any": 560}
# How far a transformed value can exceed the values that it came from.
_RANGE = {"small": 4, "any": 256}
_MOST = 0.3  # of a typical output: a kernel that loses more is of no use, whatever its algorithm
_MOST_IN_FLOAT16 = 0.4  # with float16 arithmetic, F(6, 3) passes 0.3 on a large image


def may_apply(windows: Sequence[Window]) -> bool:
    return any(w.kernel > 1 for w in windows) and all(w.stride == 1 for w in windows)


def allowance(padded: Bounded, weights: Array, windows: Sequence[Window], value: Array) -> Array:
    """The extra limit. `weights` is (group, out, in, taps), and `value` the plain result."""
    arithmetic = padded.arithmetic
    taps = weights.shape[-1]
    if arithmetic.transform == "none" or not may_apply(windows):
        return np.zeros(())
    from scipy.ndimage import maximum_filter

    def nearby(values: Array) -> Array:
        sizes = [1, *(2 * _REACH * w.dilation + 1 for w in windows)]
        return maximum_filter(np.nan_to_num(np.abs(values), nan=1e150, posinf=1e150), sizes)

    centres = [slice(w.extent // 2, w.extent // 2 + w.outputs) for w in windows]
    groups, _, channels, _ = weights.shape
    x = nearby(padded.value)[(slice(None), *centres)].reshape(groups, channels, -1)
    magnitudes = (np.abs(weights).sum(-1) @ x).reshape(value.shape)
    scale = np.sqrt((weights**2).sum(-1) @ x**2).reshape(value.shape)
    # Errors of like terms add up instead of cancelling.
    scale = np.maximum(scale, nearby(value) / 2)
    growth, staging = _GROWTH[arithmetic.transform], arithmetic.staging or FLOAT32
    roundoff, most = staging.roundoff, _MOST
    if arithmetic.format == FLOAT16:
        roundoff, most = roundoff * (1 + np.sqrt(channels) / 2), _MOST_IN_FLOAT16
    limit = (channels * taps + _GROWTH["any"]) * FLOAT32.roundoff * magnitudes
    limit += min(growth * roundoff, most) * scale
    peak = np.maximum(scale, np.repeat(x.max(1), weights.shape[1], 0).reshape(value.shape))
    return np.where(peak * _RANGE[arithmetic.transform] < staging.largest, limit, np.inf)
