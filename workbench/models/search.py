"""The search behind a plan. It knows only names, and a function from a set of them to an error."""

from collections.abc import Callable, Sequence

Error = Callable[[frozenset[str]], float]


def smallest_set(
    names: Sequence[str], error: Error, target: float
) -> tuple[frozenset[str], dict[str, float]]:
    """Few names whose error meets the target, or all of them if none do; and each one's effect.

    No prefix or suffix of `names` that is shorter than the result meets the target.
    """
    nothing, everything = frozenset[str](), frozenset(names)
    if error(nothing) <= target:
        return nothing, {}
    if error(everything) > target:
        return everything, {}
    effects = {name: error(everything - {name}) for name in names}
    ranked = sorted(names, key=lambda name: -effects[name])

    def meets(chosen: Sequence[str]) -> bool:
        return error(frozenset(chosen)) <= target

    def pruned(chosen: Sequence[str]) -> list[str]:
        kept = [name for name in ranked if name in chosen]
        for name in reversed(kept.copy()):
            if meets(rest := [other for other in kept if other != name]):
                kept = rest
        return kept

    best = pruned(ranked[: _enough(lambda count: meets(ranked[:count]), len(ranked))])
    # Errors do not fall steadily as layers are added, so each length is tried.
    ends = (end for count in range(1, len(best)) for end in (names[:count], names[-count:]))
    if shorter := next(filter(meets, ends), None):
        best = pruned(shorter)
    return frozenset(best), effects


def _enough(suffices: Callable[[int], bool], most: int) -> int:
    """A small count that suffices, by doubling and then bisection. `most` is known to."""
    low, high = 0, 1
    while high < most and not suffices(high):
        low, high = high, min(2 * high, most)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high
