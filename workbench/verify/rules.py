"""Other harnesses' own tests, for comparison with ours. An unexpected NaN fails under each."""

from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from workbench.errors import one_of, require
from workbench.tensors.arrays import Array, as_array
from workbench.verify.evidence import worst_element
from workbench.verify.overview import Tensors
from workbench.verify.report import Finding, Report

# ncnn widens its epsilon with the precision.
_NCNN_FACTOR = {"fp16p": 100, "fp16s": 100, "bf16s": 100, "fp16a": 1000}


def _size(values: Array) -> Array:
    return np.nan_to_num(np.abs(values, dtype=np.float64), copy=False, posinf=0)


def _ncnn(expected: Array, actual: Array, epsilon: float) -> Array:
    if expected.dtype == np.int8:
        return ((expected == -127) & (actual == -128)).astype(np.float64)
    # Its absolute test admits equality; its relative test does not.
    relative = epsilon * np.maximum(_size(expected), _size(actual))
    return np.maximum(epsilon, np.nextafter(relative, 0))


def _megengine(expected: Array, actual: Array, epsilon: float) -> Array:
    # It holds the mean error and the signed mean to the same epsilon, which the largest implies.
    return epsilon * np.maximum(np.maximum(_size(expected), _size(actual)), 1)


def _mnn(expected: Array, actual: Array, epsilon: float) -> Array:
    return np.full(expected.shape, epsilon * _size(expected).max(initial=0))


RULES: dict[str, tuple[Callable[[Array, Array, float], Array], float]] = {
    "ncnn": (_ncnn, 1e-3),
    "megengine": (_megengine, 1e-3),
    "mnn": (_mnn, 0.05),
}


def rule_settings(rule: str | None, epsilon: float | None) -> dict[str, Any]:
    one_of("rule", rule, (None, *RULES))
    if epsilon is None:
        return {"rule": rule} if rule else {}
    require(
        rule, f"epsilon={epsilon!r} needs a rule: the workbench's own verdict has no tolerance."
    )
    require(
        isinstance(epsilon, Real) and 0 <= epsilon < np.inf,
        f"epsilon={epsilon!r} must be 0 or more.",
    )
    return {"rule": rule, "epsilon": epsilon}


def shape_finding(expected: Any, actual: Any) -> Finding | None:
    if len(expected) != len(actual):
        return Finding("shape", f"expected {len(expected)} output(s), but got {len(actual)}.")
    for index, (wanted, got) in enumerate(zip(expected, actual, strict=True)):
        if wanted != got:
            return Finding("shape", f"output {index} has shape {got}, but must have {wanted}.")
    return None


def under_rule(
    pairs: list[tuple[Array, Array]], rule: str, epsilon: float | None, precision: str = "fp32"
) -> Report:
    allowance, default = RULES[rule]
    epsilon = default if epsilon is None else epsilon
    epsilon *= _NCNN_FACTOR.get(precision, 1) if rule == "ncnn" else 1
    tensors, findings = [], []
    for expected, actual in pairs:
        allowed = allowance(expected, actual, epsilon)
        tensors.append(Tensors(expected, actual, allowed, allowed))
        bad = tensors[-1].error > allowed
        if bad.any():
            worst = worst_element(tensors[-1], bad, "allowed")
            findings.append(
                Finding("mismatch", f"{bad.sum():,} of {bad.size:,} elements differ. {worst}")
            )
    summary = f"By {rule}'s rule, with epsilon {epsilon:g}."
    if not any(expected.size for expected, _ in pairs):
        empty = Finding("inconclusive", "the arrays are empty, so the test could not have failed.")
        return Report(verdict="warn", findings=(empty,), summary=summary)
    verdict = "fail" if findings else "pass"
    return Report(
        verdict=verdict, findings=tuple(findings), summary=summary, tensors=tuple(tensors)
    )


def compare(
    expected: Any, actual: Any, *, rule: str = "ncnn", epsilon: float | None = None
) -> Report:
    """Two bare arrays (or tuples of arrays) under the rule of "ncnn", "megengine" or "mnn".

    With no layer there is no arithmetic to derive an allowance from: `judge` has one.
    """
    settings = rule_settings(one_of("rule", rule, RULES), epsilon)

    def arrays(name: str, value: Any) -> list[Array]:
        is_several = isinstance(value, tuple) and all(getattr(x, "ndim", 0) for x in value)
        return [np.atleast_1d(as_array(name, x)) for x in (value if is_several else [value])]

    wanted, got = arrays("expected", expected), arrays("actual", actual)
    if finding := shape_finding([x.shape for x in wanted], [x.shape for x in got]):
        return Report(verdict="fail", findings=(finding,), settings=settings)
    return replace(
        under_rule(list(zip(wanted, got, strict=True)), rule, epsilon), settings=settings
    )
