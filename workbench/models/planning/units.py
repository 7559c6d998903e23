"""What a plan keeps or leaves as one, given the user's groups and candidates."""

from collections.abc import Mapping, Sequence
from typing import Any

from workbench.errors import require
from workbench.models.patterns import matching
from workbench.models.planning.subject import Subject, Units


def levels_for(subject: Subject, groups: Any, candidates: Any) -> Sequence[Units]:
    levels = subject.levels()
    if groups is None and candidates is None:
        return levels
    names = subject.names()
    if not isinstance(groups, Mapping):
        matching("groups", groups or (), names)
        groups = {each: each for each in ([groups] if isinstance(groups, str) else groups or ())}
    allowed = names if candidates is None else matching("candidates", candidates, names)
    owners: dict[str, str] = {}
    for group, patterns in groups.items():
        for name in matching("groups", patterns, names):
            require(name not in owners, f"groups: {name} is in {owners.get(name)} and in {group}.")
            owners[name] = str(group)
    # What no group holds is on its own if it is a candidate, and otherwise in its usual unit.
    usual = {name: unit for unit, members in levels[0].items() for name in members}
    held = set(subject.covered(owners))
    units: Units = {}
    for name in allowed:
        unit = owners.get(name, usual.get(name) if candidates is None else name)
        if unit and subject.covered([name]) and (name in owners or name not in held):
            units[unit] = (*units.get(unit, ()), name)
    require(units, "None of the candidates is a layer that this precision changes.")
    return [units]


def layers_of(units: Units, chosen: Any) -> frozenset[str]:
    return frozenset(layer for unit in chosen for layer in units[unit])
