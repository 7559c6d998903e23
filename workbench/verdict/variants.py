"""Run a user's function at other sizes and on views, where tails and strides go wrong."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from workbench.diagnosis.position import listed
from workbench.errors import WorkbenchError
from workbench.reports.report import Finding, Report
from workbench.tensors.strides import contiguous_strides
from workbench.testcases.function_case import FunctionCase
from workbench.testcases.spec import Spec

_LENGTHS = (1, 2, 7, 8, 9, 31, 33, 63, 64, 65, 127, 129, 257, 1025)  # on both sides of likely tiles
_SMALL = (3, 5, 6, 10, 11, 12, 13, 14, 16, 32, 64)  # for the axes that are not being tried
_TILES = (256, 128, 64, 32, 16, 8, 4, 2)
_TILE = 64
_ELEMENTS = 1 << 16  # the most in one tensor, unless the case itself has more
_FARTHEST = 1024  # from a length, to one that `such_that` allows
_STEP = 16  # bytes: views stay as aligned as libraries require

Sizes = dict[str, int]


@dataclass
class Variants:
    """`examine` gives None if the kernel refuses a case. Its second argument is true for a view."""

    case: FunctionCase
    examine: Callable[[FunctionCase, bool], Report | None]
    tries_views: bool
    refused: list[str] = field(default_factory=list)
    _seen: dict[tuple[int, ...], Report | None] = field(default_factory=dict)
    _views: int = 0

    def extended(self, report: Report) -> Report:
        """The case's own report, with what the variants add to it."""
        if report.failed:
            # Other sizes get no added data, so they say nothing of a fault that only it shows.
            plain = self.case.sizes and report.counterexample and self.examine(self.case, False)
            tells = report.tensors and (not plain or plain.failed)
            return self._with_multiple(report, self.case.sizes) if tells else report
        for what, case, other in self._reports():
            if other.failed:
                return self._failure(*self._clearer(case.sizes) or (what, case, other), report)
            weaker = other.arithmetic != report.arithmetic and other.findings
            if weaker and report.verdict == "pass":
                first = replace(other.findings[0], message=f"{what}, {other.findings[0].message}")
                report = replace(
                    report, verdict="warn", findings=(first,), arithmetic=other.arithmetic
                )
        sizes = sum(each is not None for each in self._seen.values())
        ran = [f"{n} {what}" for n, what in ((sizes, "other sizes"), (self._views, "views")) if n]
        notes = [f"It also ran on {' and '.join(ran)}."] * bool(ran)
        notes += [f"It refused {listed(self.refused, '; ')}."] * bool(self.refused)
        return replace(report, notes=(*report.notes, *notes), refused=tuple(self.refused))

    def _reports(self) -> Iterator[tuple[str, FunctionCase, Report]]:
        base = self.case.sizes
        for axis in sorted(base, key=base.__getitem__, reverse=True):
            others = {n for name, n in base.items() if name != axis}
            for length in (n for n in _SMALL if n < base[axis] and n not in others):
                if found := self._resized(base | {axis: length}):
                    base = found[1].sizes
                    yield found
                    break
        for axis in base:
            for length in dict.fromkeys(self._allowed(base, axis, n) for n in _LENGTHS):
                yield from filter(None, [self._resized(base | {axis: length})])
        for length in (33, 65) if len(base) > 1 else ():  # several tiles along every axis at once
            sizes = dict(base)
            for i, axis in enumerate(base):
                sizes[axis] = self._allowed(sizes, axis, length + 2 * i)
            yield from filter(None, [self._resized(sizes)])
        for what, case in self._viewed() if self.tries_views else ():
            if (report := self.examine(case, True)) is None:
                self.refused.append(what)
            else:
                self._views += 1
                yield f"with {what}", case, report

    def _clearer(self, sizes: Sizes) -> tuple[str, FunctionCase, Report] | None:
        """The same remainders after some whole tiles, if that fails too: more slips can be told apart."""
        own = self.case.sizes
        for axis in (axis for axis, n in reversed(sizes.items()) if n != own[axis] and n < _TILE):
            found = self._resized(sizes | {axis: sizes[axis] + _TILE})
            if found and found[2].failed:
                return found
        return None

    def _allowed(self, sizes: Sizes, axis: str, length: int) -> int:
        above = range(length, length + _FARTHEST)
        return next((n for n in above if self.case.allows(sizes | {axis: n})), sizes[axis])

    def _resized(self, sizes: Sizes) -> tuple[str, FunctionCase, Report] | None:
        """None if it has been tried, is too large, or is refused by the reference or the kernel."""
        key, own = tuple(sizes.values()), self.case
        largest = max(
            math.prod(sizes.get(axis, n) for axis, n in zip(s.axes, s.shape, strict=True))
            for s in own.specs
        )
        is_too_large = largest > max(_ELEMENTS, *(x.size for x in own.inputs))
        if key in self._seen or sizes == own.sizes or is_too_large or not own.allows(sizes):
            return None
        try:
            case = own.replace(sizes=sizes)
        except WorkbenchError:
            return None
        what = ", ".join(f"{axis}={n}" for axis, n in sizes.items())
        report = self._seen[key] = self.examine(case, False)
        if report is None:
            self.refused.append(what)
        return (f"at {what}", case, report) if report else None

    def _viewed(self) -> Iterator[tuple[str, FunctionCase]]:
        specs = self.case.specs
        for i, spec in enumerate(specs):
            for what, view in _views_of(spec):
                others = (*specs[:i], view, *specs[i + 1 :])
                strides = (*self.case.strides[:i], view.strides, *self.case.strides[i + 1 :])
                yield f"{spec.name} {what}", replace(self.case, specs=others, strides=strides)

    def _failure(self, what: str, case: FunctionCase, other: Report, own: Report) -> Report:
        shown, findings = replace(other.shown, case=other.shown.case or case), other.findings
        if case.sizes == self.case.sizes:
            message = (
                f"it is right on the case's own tensors, and wrong {what}. Use the strides and the"
                " offset, raise for such input, or say contiguous=True."
            )
            findings = (Finding("layout", message), *(f for f in findings if f.kind != "mismatch"))
        text = other.summary or "it goes wrong."
        report = replace(
            other,
            findings=findings,
            summary=f"{what[0].upper()}{what[1:]}: {text[0].lower()}{text[1:]}",
            tensors=own.tensors,
            counterexample=shown,
            refused=tuple(self.refused),
        )
        is_resized = case.sizes != self.case.sizes and other.verdict == "fail"
        return self._with_multiple(report, case.sizes) if is_resized else report

    def _with_multiple(self, report: Report, sizes: Sizes) -> Report:
        """Say so, if the kernel is right just where one axis is made of whole tiles."""

        def passes(axis: str, length: int) -> bool:
            self._resized(other := sizes | {axis: length})
            found = self._seen.get(tuple(other.values()))
            return other == self.case.sizes != sizes or bool(found and not found.failed)

        for axis, length in sizes.items():
            tile = None
            for each in (each for each in _TILES if length % each):
                first = (length // each + 1) * each  # one length alone may pass by chance
                lengths = (first, first + each) if each == _TILES[0] else (each * 3,)
                if not all(passes(axis, n) for n in lengths):
                    break
                tile = each
            if (
                tile
                and not passes(axis, tile * 3 + 1)
                and self.case.allows(sizes | {axis: tile * 3 + 1})
            ):
                note = f"It is right when {axis} is a multiple of {tile}."
                return replace(report, notes=(note, *report.notes))
        return report


def _views_of(spec: Spec) -> Iterator[tuple[str, Spec]]:
    shape, step = spec.shape, _STEP // np.dtype(spec.plain).itemsize
    if math.prod(shape) < 2 or spec.scaled:
        return
    plain = replace(spec, strides=None, offset=0)
    long = [axis for axis, n in enumerate(shape) if n > 1]

    def viewed(strides: tuple[int, ...]) -> Spec:
        return replace(plain, strides=strides)

    # Exchanging the outer axes, as from (B, S, H, D) to (B, H, S, D), leaves the rows whole.
    for a, b in list(pairwise(long))[:-3:-1]:
        order = list(range(len(shape)))
        order[a], order[b] = b, a
        steps = contiguous_strides(tuple(shape[axis] for axis in order))
        names = " and ".join(spec.axes[axis] or f"axis{axis}" for axis in (a, b))
        yield f"transposed in {names}", viewed(tuple(steps[axis] for axis in order))
    if len(long) > 1:
        yield "sliced from longer rows", viewed(contiguous_strides((*shape[:-1], shape[-1] + step)))
    yield "sliced with a step of 2", viewed(tuple(2 * n for n in contiguous_strides(shape)))
    yield "at an offset", replace(plain, offset=step)
