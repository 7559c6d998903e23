"""Plan the probes of each sum, run them, and narrow a fault down to its term."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from workbench.diagnosis.fitting import Fitter
from workbench.diagnosis.terms import WrongTerm, named_term
from workbench.numerics import calibration
from workbench.numerics.arrays import Array
from workbench.numerics.precision import Precision
from workbench.programs.errors import Level
from workbench.programs.graph import Node, term_shape
from workbench.programs.mutants import mutants, without
from workbench.programs.primitives import Products, Reduce
from workbench.testcases.oracle import Oracle
from workbench.testcases.part import SAMPLE
from workbench.testcases.stack import MOST_STACKED
from workbench.verdict.added_data import AddedData, would_fail
from workbench.verdict.observation import Observation, rms
from workbench.verdict.probes import Probes, probes_of

Hand = tuple[Array, int]  # the terms of a probe, and its variant

_WIDEST = 4096  # sums of this many terms of ±1 stay exact in float16
_WIDEST_IN_FLOAT32 = 1 << 18  # exact there, and partial sums stored in float16 do not overflow
_NARROWER = {"max": 1, "min": 1, "keys": 64}  # the sums that follow the keys are not exact
_SHORTEST = 5  # a sum of fewer terms hides none of them
_FEWEST_OUTPUTS = 16  # a smaller layer is probed several times, lest two wrong terms cancel
_FEWEST_RUNS, _MOST_RUNS = 8, 128  # of one sum, where its terms need as many
_FIRST_TERMS, _LAST_TERMS = 16, 48  # loops go wrong at their ends


@dataclass
class Prober(AddedData):
    most_runs: int = _MOST_RUNS

    def probes(self, excused: Precision) -> Iterator[Observation]:
        """Of each sum whose lost terms could hide in the case's own data, under that precision."""
        for node in self._sums():
            for probes, width in () if self._is_plain(node, excused) else self._plans(node):
                drops = [m for m in mutants(self.own.program) if m.drops and m.node is node]
                self.shown.update(drops)
                attempt, dealt = None, self._dealt(probes, width)
                for attempt in self._narrowed(probes, width, dealt):
                    yield attempt.seen
                reached = np.unique(np.concatenate(dealt))
                is_whole = self._is_a_shift(probes) or len(reached) == probes.count
                if is_whole and attempt is None:
                    break
                self._unreached.update(() if is_whole else drops[1:-1])

    def _sums(self) -> Iterator[Node]:
        program = self.own.program
        for node in reversed([] if program.guards else program.typical):
            if isinstance(node.op, Reduce | Products) and not getattr(node.op, "integer", False):
                is_sum = getattr(node.op, "how", "sum") == "sum"
                if math.prod(term_shape(node)) >= (_SHORTEST if is_sum else 2):
                    yield node

    def _is_plain(self, node: Node, precision: Precision) -> bool:
        """The case's own data would show a term that is dropped from a few outputs only."""
        bound = self.own.allowance(precision).bound
        drops = (each for each in mutants(self.own.program) if each.drops and each.node is node)
        shares = (np.mean(np.abs(self.own.change(each)) > 2 * bound) for each in drops)
        return all(share >= calibration.PLAIN_SHARE for share in shares)

    def _plans(self, node: Node) -> Iterator[tuple[Probes, int]]:
        """The probes of a sum, and how many terms each presents.

        Wide ones reach all of a long sum in a few runs. Where the kernel is not exact on them, its
        noise may hide a term, so the narrow ones follow.
        """
        for probes in self._probes_of(node).values():
            if not (width := self._width(probes, _WIDEST)):
                continue
            is_long = probes.count > probes.rows * _FEWEST_RUNS * _WIDEST
            may_widen = is_long and width == _WIDEST and probes.kind in ("sum", "products")
            if may_widen and (wide := self._width(probes, _WIDEST_IN_FLOAT32) or 0) > width:
                yield probes, wide
            yield probes, width

    def _probes_of(self, node: Node) -> dict[str, Probes]:
        def by_kind() -> dict[str, Probes]:
            return {each.kind: each for each in probes_of(node, self.own.program, self._base)}

        return self._recalled(node, by_kind, held=True)

    def _width(self, probes: Probes, most: int) -> int | None:
        """The most terms among which one still shows."""
        node = probes.node

        def shows(width: int, level: Level) -> bool:
            dropped = without(node, np.arange(math.prod(term_shape(node))) == probes.first)
            terms = (probes.first + np.arange(width)) % probes.count
            oracles = (self._probe(probes, terms, width, v) for v in range(2))
            margin = calibration.MARGIN if level is Level.EXACT_SUMS else 1
            return any(would_fail(each, dropped, self.precision, margin, level) for each in oracles)

        def widest() -> int | None:
            if self._miniature:
                small, twins = self._miniature
                twin = small._probes_of(twins[node]).get(probes.kind)
                return small._width(twin, most) if twin else None
            widths = [min(probes.count, most, _NARROWER.get(probes.kind, most))]
            while widths[-1] > 2:
                widths.append(max(widths[-1] // 8 * 2, 2))
            width = next((each for each in widths if shows(each, Level.EXACT_SUMS)), None)
            return width if width and shows(widths[-1], Level.WORST) else None

        return self._recalled((node, probes.kind, self.precision, most), widest)

    def _probe(self, probes: Probes, terms: Array, width: int, variant: int) -> Oracle:
        return self.oracle(probes.case(self._base, terms, width, variant))

    def _first_probe(self, probes: Probes, terms: Array, width: int, variant: int) -> Oracle:
        """One that every check runs, and so is worth keeping."""
        make = partial(self._probe, probes, terms, width, variant)
        key = (probes.node, probes.kind, terms.tobytes(), width, variant)
        is_kept = self._is_small and self.own.program.largest <= SAMPLE
        return self._recalled(key, make, held=True) if is_kept else make()

    def _attempts(
        self, probes: Probes, width: int, hands: Sequence[Hand], is_first: bool = False
    ) -> list["_Attempt"]:
        make = self._first_probe if is_first else self._probe
        oracles = [make(probes, terms, width, variant) for terms, variant in hands]
        seen = self._observed(
            oracles, f"a probe of {probes.node.where}, whose data cannot round", True
        )
        attempts = [
            _Attempt(*hand, each, self.precision) for hand, each in zip(hands, seen, strict=True)
        ]
        for each in attempts if self.known is not None else ():
            each.worst()  # while it has its values, of which a hundred sets would fill the memory
            each.seen.oracle.lighten()
        return attempts

    def _attempt(self, probes: Probes, terms: Array, width: int, variant: int) -> "_Attempt":
        return self._attempts(probes, width, [(terms, variant)])[0]

    def _first_attempts(
        self, probes: Probes, width: int, dealt: list[Array]
    ) -> Iterator["_Attempt"]:
        """A sample's probes share runs, unless they hold an end of the sum.

        A shared run uses other rows than the sample's, so it only picks the probe to run alone.
        """
        attempts, shared = partial(self._attempts, probes, width, is_first=True), []
        for terms in dealt:
            has_an_end = np.isin(terms, (0, probes.count - 1, *probes.edges)).any()
            seeds = _FEWEST_OUTPUTS if has_an_end else max(self.most_runs // len(dealt), 1)
            for variant in self._variants(probes, seeds):
                if self.known is None or has_an_end:
                    yield from attempts([(terms, variant)])
                else:
                    shared.append((terms, variant))
        stacks = _batches(shared, MOST_STACKED)
        errors = np.array([each.worst() for stack in stacks for each in attempts(stack)])
        for terms, variant in (shared[i] for i in np.argsort(-errors, kind="stable") if errors[i]):
            turns = (np.roll(terms, n) for n in range(0, len(terms), width))  # through the rows
            alone = (self._attempt(probes, each, width, variant) for each in turns)
            if found := next(filter(_Attempt.worst, alone), None):
                yield found
                return

    def _narrowed(self, probes: Probes, width: int, dealt: list[Array]) -> Iterator["_Attempt"]:
        """Where a probe is not exact, its terms are halved, following the larger error.

        Noise shrinks on the way, while a fault stays a whole term and ends up over its limit.
        """
        fullest = max(self._first_attempts(probes, width, dealt), key=_Attempt.worst)
        # A transform's worst noise can exceed a term, but its mean square stays far below.
        measures = [_Attempt.worst, *[_Attempt.energy] * (self.precision.algorithm != "direct")]
        for measure in measures:
            attempt = fullest
            while attempt.worst():
                yield attempt
                if len(attempt.terms) == 1:
                    break
                attempt = self._worse_half(probes, width, attempt, measure)

    def _worse_half(
        self, probes: Probes, width: int, whole: "_Attempt", measure: Callable[["_Attempt"], float]
    ) -> "_Attempt":
        """Wrong terms may cancel by chance, and surely do where a half is all pairs."""
        middle = -(-len(whole.terms) // 2)
        halves = np.split(whole.terms, [(middle - 1) | 1 if probes.is_paired else middle])
        for variant in range(whole.variant, whole.variant + 2 * _FEWEST_OUTPUTS, 2):
            worse = max(
                (self._attempt(probes, half, width, variant) for half in halves), key=measure
            )
            if worse.worst() or not probes.may_cancel or whole.seen.is_within(self.precision):
                break
        return worse

    def _is_a_shift(self, probes: Probes) -> bool:
        return probes.kind == "max" and probes.node.size < self.own.expected.size

    def _dealt(self, probes: Probes, width: int) -> list[Array]:
        # The probes of attention's last product reach its middle keys already.
        for_ends = -(-(_FIRST_TERMS + _LAST_TERMS) // width)
        most = min(self.most_runs, for_ends) if probes.kind == "keys" else self.most_runs
        return _dealt(probes, width, self._is_a_shift(probes), most)

    def _variants(self, probes: Probes, most_seeds: int) -> range:
        """Both signs where something follows the sum, which may be an activation that hides one."""
        seeds = (
            min(-(-_FEWEST_OUTPUTS // self.own.expected.size), most_seeds)
            if probes.may_cancel
            else 1
        )
        is_last = probes.node is next(
            n for n in reversed(self.own.program.live) if not n.only_moves
        )
        return range(0, 2 * seeds, 2 if is_last or probes.kind != "products" else 1)

    def culprit(self) -> tuple[Observation | None, WrongTerm | None]:
        """For diagnosis: the fullest probe that fails, and its term if that is a single one."""
        for plan in (plan for node in self._sums() for plan in self._plans(node)):
            path = list(self._narrowed(*plan, self._dealt(*plan)))
            wrong = [each for each in path if not each.seen.is_within(self.precision)]
            singles = [each for each in wrong if len(each.terms) == 1]
            if singles:
                return path[0].seen, self._named(*plan, singles[0])
            if wrong:
                return path[0].seen, None
        return None, None

    def _named(self, probes: Probes, width: int, single: "_Attempt") -> WrongTerm | None:
        def probe(*terms: int) -> Fitter:
            attempt = self._attempt(probes, np.array(terms), width, single.variant)
            return attempt.seen.fitter(self.precision)

        return named_term(probes.node, int(single.terms[0]), probe)


@dataclass(frozen=True, eq=False)
class _Attempt:
    terms: Array
    variant: int
    seen: Observation
    precision: Precision

    @cached_property
    def _is_exact(self) -> bool:
        oracle, seen = self.seen.oracle, self.seen
        format = oracle.formats[0]
        is_rounded = format and (np.abs(seen.error) <= format.ulp(oracle.expected) * 0.51).all()
        return bool(is_rounded) or seen.is_within(self.precision, Level.EXACT_SUMS)

    def worst(self) -> float:
        return 0.0 if self._is_exact else float(np.abs(self.seen.error).max())

    def energy(self) -> float:
        return 0.0 if self._is_exact else rms(self.seen.error)


def _dealt(probes: Probes, width: int, only_ends: bool, most_runs: int) -> list[Array]:
    """The terms of each run. If that would take too many, the rows of a run get different ones."""
    terms = np.arange(probes.count)
    if only_ends:  # any lane's, and any remainder's
        terms = np.unique(np.r_[terms[:_FEWEST_RUNS], terms[-_FEWEST_RUNS:], probes.count // 2])
    hands = -(-len(terms) // width)
    deal = min(probes.rows, hands if only_ends else -(-hands // _FEWEST_RUNS))
    if hands > deal * most_runs:
        places = np.arange(len(terms))
        from_an_end = np.minimum((places + 1) / _FIRST_TERMS, (len(terms) - places) / _LAST_TERMS)
        chance = 1 + np.random.default_rng(0).random(len(terms))
        terms = terms[np.argsort(np.where(from_an_end <= 1, from_an_end, chance), kind="stable")]
    # A mask may end elsewhere in each row, so every row gets the terms on both sides of an edge.
    at_edges = np.union1d(probes.edges - 1, probes.edges) if hands > 1 else probes.edges[:0]
    return [*_batches(at_edges, width), *_batches(terms, deal * width)[:most_runs]]


def _batches(items: Any, size: int) -> list[Any]:
    return [items[first : first + size] for first in range(0, len(items), size)]
