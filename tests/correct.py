"""What a kernel that is known to be right may be told."""

import numpy as np

# Data of these kinds may have an answer that does not fit its format, or has no value at all.
_EXTREME = {"large": {"overflow"}, "offset": {"overflow"}, "special": {"overflow", "inconclusive"}}


def assert_correct(report):
    """A pass; or a warning that is about the data, and not about the kernel's arithmetic."""
    allowed = _EXTREME.get(report.case.given.get("data"), set())
    if any((np.abs(y) > 65504).any() for y in report.expected):
        allowed = allowed | {"overflow"}
    if not any(map(np.any, report.expected)):
        allowed = allowed | {"inconclusive"}
    assert report.verdict in ("pass", "warn"), report
    assert {finding.kind for finding in report.findings} <= allowed, report
