from typing import Any

from workbench.verify.report import Finding


def diagnose(evidence: list, proven: list) -> list:
    return list(proven) or [Finding("mismatch", "no signature fits.")]


def cautions(e: "Any") -> list:
    return [Finding("rounding", "over budget")] if e.over_budget.any() or e.too_large.any() else []
