"""What a kernel that is known to be right may be told."""

import numpy as np

from workbench.numerics.formats import FORMATS

# Data of these kinds may have an answer that does not fit its format, or has no value at all.
_EXTREME = {"large": {"overflow"}, "offset": {"overflow"}, "special": {"overflow", "inconclusive"}}


def assert_correct(report):
    """A pass; or a warning that is about the data, and not about the kernel's arithmetic."""
    allowed = _EXTREME.get(report.case.given.get("data"), set())
    stored = (each for each in report.tensors if each.dtype in FORMATS)
    if any((np.abs(each.expected) > FORMATS[each.dtype].largest).any() for each in stored):
        allowed = allowed | {"overflow"}
    if not any(map(np.any, report.expected)):
        allowed = allowed | {"inconclusive"}
    assert report.verdict in ("pass", "warn"), report
    assert {finding.kind for finding in report.findings} <= allowed, report
