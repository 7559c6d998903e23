"""What a sweep shows and no single run does: the conditions under which it fails."""

from collections.abc import Sequence
from typing import Any

from workbench.reports.report import Report

Features = dict[str, Any]
_MOST_CONDITIONS = 3
_MOST_VALUES = 4  # a condition that lists more explains nothing


def dependence(reports: Sequence[Report]) -> str:
    failing = [_features(each) for each in reports if each.failed]
    passing = [_features(each) for each in reports if each.verdict in ("pass", "warn")]
    if not failing:
        return ""
    if not passing:
        return "It fails in every cell that ran." if len(failing) > 1 else ""
    conditions, left = _conditions(failing, passing)
    if conditions:
        return f"It fails only {conditions}." + f" {left} cell(s) pass even then." * bool(left)
    conditions, left = _conditions(passing, failing)
    if conditions and not left:
        return f"It passes only {conditions}."
    return "The failures follow no one option, shape or parameter."


def _conditions(cells: list[Features], others: list[Features]) -> tuple[str, int]:
    """What holds in all of `cells`, picked to rule out the most `others`; and how many of those are left."""
    shared = {
        name: [each[name] for each in cells] for name in cells[0] if all(name in f for f in cells)
    }
    allowed = {name: list(dict.fromkeys(values)) for name, values in shared.items()}
    allowed = {name: values for name, values in allowed.items() if len(values) <= _MOST_VALUES}
    if len(allowed.get("on {}", "many")) == 1:
        # One case has all sorts of properties, and nothing says which of them matters.
        allowed = {name: values for name, values in allowed.items() if not name.startswith("when")}
    else:
        allowed.pop("on {}", None)
    conditions: list[str] = []
    while others and allowed and len(conditions) < _MOST_CONDITIONS:
        left = {
            name: [p for p in others if p.get(name) in values] for name, values in allowed.items()
        }
        best = min(left, key=lambda name: len(left[name]))
        if len(left[best]) == len(others):
            break
        *most, last = map(str, allowed.pop(best))
        conditions.append(best.format(f"{', '.join(most)} and {last}" if most else last))
        others = left[best]
    return ", and only ".join(conditions), len(others)


def _features(report: Report) -> Features:
    """By the phrase that states each, the likelier causes first."""
    case, options = report.case, vars(report.options).copy()
    assert case is not None
    features = {
        "with the back end {}": report.backend and report.backend.name,
        "on the device {}": report.ran and report.ran.device,
        "at pack {}": options.pop("pack"),
        "at {}": options.pop("precision"),
        "with {} threads": options.pop("threads"),
        **{f"with {name}={{}}": value for name, value in options.items()},
        "for {}": case.layer,
        "with data={}": case.given.get("data", "uniform"),
    }
    if report.ran:
        features["where the tensors are packed by {}"] = report.ran.pack
    else:
        del features["on the device {}"]
    for side, shapes in (("input", case.input_shapes), ("output", case.output_shapes)):
        for shape in shapes[:1]:
            for axis, length in zip(case.axis_names(shape), shape, strict=True):
                for modulus in (4, 8, 16, 2):
                    features[f"when the {side}'s {axis} mod {modulus} is {{}}"] = (
                        "not 0" if length % modulus else "0"
                    )
            features[f"when the {side} has {{}} axes"] = len(shape)
    declared = (param.name for param in case.record.params if not param.name.endswith("_size"))
    features |= {f"when {name} is {{}}": case.params[name] for name in declared}
    return features | {"on {}": repr(case)}
