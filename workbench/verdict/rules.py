"""Other harnesses' own tests, for comparison with ours. An unexpected NaN fails under each."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from workbench.diagnosis.evidence import element_text, worst_index
from workbench.errors import one_of, require
from workbench.interrupts import held
from workbench.numerics.arrays import Array, as_array, error_of, over
from workbench.numerics.precision import SINGLE, Precision
from workbench.reports.overview import Tensors
from workbench.reports.report import Finding, Report

_CHUNK = 1 << 14  # elements; their float64 temporaries stay in cache
_LARGE = 1 << 22  # below this, numpy is done long before numba has loaded


@dataclass(frozen=True)
class Allowance:
    """The larger of `floor` and `relative` × the larger finite magnitude of the two elements."""

    floor: float
    relative: float = 0.0
    strict: bool = False  # the relative test does not admit equality
    of_largest: bool = False  # `floor` is a share of the largest finite |expected|
    symmetric_int8: bool = False  # int8 must be equal, except that -128 stands for -127

    def given(self, largest: float) -> "Allowance":
        return Allowance(self.floor * largest) if self.of_largest else self

    def of(self, expected: Array, actual: Array) -> Array:
        if self.symmetric_int8 and expected.dtype == np.int8:
            return ((expected == -127) & (actual == -128)).astype(np.float64)
        relative = self.relative * np.maximum(_size(expected), _size(actual))
        return np.maximum(self.floor, np.nextafter(relative, 0) if self.strict else relative)


# From epsilon to the allowance, and the default epsilon.
RULES: dict[str, tuple[Callable[[float], Allowance], float]] = {
    "ncnn": (lambda epsilon: Allowance(epsilon, epsilon, strict=True, symmetric_int8=True), 1e-3),
    # It holds the mean error and the signed mean to the same epsilon, which the largest implies.
    "megengine": (lambda epsilon: Allowance(epsilon, epsilon), 1e-3),
    "mnn": (lambda epsilon: Allowance(epsilon, of_largest=True), 0.05),
}


class _Ruled(Tensors):
    """Its budget, which is also its limit, is made only when asked for."""

    allowance: Allowance

    def __init__(self, expected: Array, actual: Array, allowance: Allowance) -> None:
        vars(self).update(expected=expected, actual=actual, allowance=allowance)

    @cached_property
    def budget(self) -> Array:
        return self.allowance.of(self.expected, self.actual)

    @property
    def limit(self) -> Array:
        return self.budget


def _size(values: Array) -> Array:
    return np.nan_to_num(np.abs(values, dtype=np.float64), copy=False, posinf=0)


def _chunks(array: Array) -> Iterator[Array]:
    flat: Any = array.reshape(-1) if array.flags.c_contiguous else array.flat
    return (flat[start : start + _CHUNK] for start in range(0, array.size, _CHUNK))


def _scan(expected: Array, actual: Array, allowance: Allowance) -> tuple[Allowance, int, int]:
    """The allowance for this pair, how many elements are over it, and the flat index of the worst."""
    pair = (expected, actual)
    if expected.size >= _LARGE and all(
        x.dtype == np.float32 and x.flags.c_contiguous for x in pair
    ):
        from workbench.verdict.quick_scan import mismatches, screen

        wanted, got = expected.reshape(-1), actual.reshape(-1)
        with held():  # the first call is a build
            errors, largest = screen(wanted, got, allowance.relative)
            rule = allowance.given(largest)
            count, index = mismatches(wanted, got, errors, rule.floor, rule.relative, rule.strict)
        return rule, count, index
    if allowance.of_largest:
        allowance = allowance.given(max((_size(x).max() for x in _chunks(expected)), default=0))
    count, worst = 0, (-1.0, -1.0, 0)
    for number, (wanted, got) in enumerate(zip(*map(_chunks, pair), strict=True)):
        error, allowed = error_of(wanted, got), allowance.of(wanted, got)
        bad = error > allowed
        if bad.any():
            i = worst_index(error, allowed, bad)
            count += int(bad.sum())
            # Negated, so that of equals the first wins.
            worst = max(worst, (float(over(error[i], allowed[i])), error[i], -number * _CHUNK - i))
    return allowance, count, -worst[2]


def rule_settings(rule: str | None, epsilon: float | None) -> dict[str, Any]:
    one_of("rule", rule, (None, *RULES))
    if epsilon is None:
        return {"rule": rule} if rule else {}
    require(
        rule, f"epsilon={epsilon!r} needs a rule: the workbench's own verdict has no tolerance."
    )
    require(
        isinstance(epsilon, Real) and 0 <= epsilon < np.inf,
        f"epsilon={epsilon!r} must be a finite number, 0 or more.",
    )
    return {"rule": rule, "epsilon": epsilon}


def shape_finding(expected: Any, actual: Any) -> Finding | None:
    if len(expected) != len(actual):
        return Finding("shape", f"expected {len(expected)} output(s), but got {len(actual)}.")
    for index, (wanted, got) in enumerate(zip(expected, actual, strict=True)):
        if wanted != got:
            hint = " Their sizes agree: reshape it, if its order does too." * (
                math.prod(got) == math.prod(wanted)
            )
            return Finding(
                "shape", f"output {index} has shape {got}, but must have {wanted}.{hint}"
            )
    return None


def under_rule(
    pairs: list[tuple[Array, Array]],
    rule: str,
    epsilon: float | None,
    precision: Precision = SINGLE,
) -> Report:
    allowance_for, default = RULES[rule]
    epsilon = default if epsilon is None else float(epsilon)
    if rule == "ncnn" and precision.format.bits == 16:  # it widens its epsilon with the precision
        epsilon *= 1000 if precision.arithmetic.bits == 16 else 100
    tensors, findings = [], []
    for expected, actual in pairs:
        allowance, count, worst = _scan(expected, actual, allowance_for(epsilon))
        tensors.append(_Ruled(expected, actual, allowance))
        if count:
            allowed = allowance.of(expected.flat[worst : worst + 1], actual.flat[worst : worst + 1])
            text = element_text(expected, actual, worst, f"allowed {allowed[0]:.2g}")
            findings.append(
                Finding("mismatch", f"{count:,} of {expected.size:,} elements differ. {text}")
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
