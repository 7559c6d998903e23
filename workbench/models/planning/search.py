"""The search behind a plan. It knows only names, and a function from a set of them to an error."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

Error = Callable[[frozenset[str]], float]

_TRIED = 32  # outsiders that are tried beside the kept names in one round
_ADDED = (1, 2, 4, 8)  # of the best of those, before it is seen what can go
_RUNS = 6  # for each name, after which no new round starts


def smallest_set(
    names: Sequence[str],
    error: Error,
    target: float,
    effects: Mapping[str, float],
    is_thorough: bool = True,
) -> frozenset[str]:
    """Few names whose error meets the target, or all of them if none do. None of them can go.

    If it is thorough, no shorter prefix or suffix of `names` meets the target either.
    """
    error = cache(error)
    if error(frozenset()) <= target:
        return frozenset()
    if not error(frozenset(names)) <= target:
        return frozenset(names)
    ranked = sorted(names, key=lambda name: -effects[name])

    def meets(chosen: Sequence[str]) -> bool:
        return error(frozenset(chosen)) <= target

    def pruned(chosen: Sequence[str]) -> frozenset[str]:
        kept, size = frozenset(chosen), None
        while size != len(kept):
            size, order = len(kept), [name for name in reversed(ranked) if name in kept]
            if is_thorough:
                order.sort(key=lambda name: error(kept - {name}))
            for name in order:
                kept = kept - {name} if error(kept - {name}) <= target else kept
        return kept

    best = pruned(ranked[: _enough(lambda count: meets(ranked[:count]), len(ranked))])
    if not is_thorough:
        return best

    def exchanged(kept: frozenset[str]) -> frozenset[str]:
        """A layer helps most beside a kept one, and errors may cancel. Its effect alone shows neither."""
        beside = {
            names[place + step]
            for place, name in enumerate(names)
            for step in (-1, 1)
            if name in kept and 0 <= place + step < len(names)
        }
        outsiders = [name for name in ranked if name not in kept]
        tried = [*outsiders[:_TRIED], *(name for name in outsiders[_TRIED:] if name in beside)]
        tried.sort(key=lambda name: error(kept | {name}))
        wider = ([*kept, *tried[:count]] for count in _ADDED)
        found = [kept, *(pruned(each) for each in wider if meets(each))]
        return min(found, key=lambda each: (len(each), error(each)))

    while len(best) > 1 and error.cache_info().currsize < _RUNS * max(len(names), _TRIED):
        best, last = exchanged(best), best
        if best == last:
            break
    # Errors do not fall steadily as layers are added, so each length is tried.
    ends = (end for count in range(1, len(best)) for end in (names[:count], names[-count:]))
    return pruned(shorter) if (shorter := next(filter(meets, ends), None)) else best


def _enough(suffices: Callable[[int], bool], most: int) -> int:
    """A small count that suffices, by doubling and then bisection. `most` is known to."""
    low, high = 0, 1
    while high < most and not suffices(high):
        low, high = high, min(2 * high, most)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high
