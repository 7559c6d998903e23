"""What a sweep shows and no single run does: the conditions under which it fails."""

from collections.abc import Sequence
from typing import Any

from workbench.tensors.arrays import axis_names
from workbench.verify.report import Report

_MOST_CONDITIONS = 3
_MOST_VALUES = 4  # a condition that lists more explains nothing


def dependence(reports: Sequence[Report]) -> str:
    """Each condition holds in every failure. They are picked to rule out the most passing cells."""
    failing = [_features(each) for each in reports if each.failed]
    passing = [_features(each) for each in reports if each.verdict in ("pass", "warn")]
    if not failing:
        return ""
    if not passing:
        return "It fails in every cell that ran." if len(failing) > 1 else ""
    shared = {
        name: [each[name] for each in failing]
        for name in failing[0]
        if all(name in f for f in failing)
    }
    allowed = {name: list(dict.fromkeys(values)) for name, values in shared.items()}
    allowed = {name: values for name, values in allowed.items() if len(values) <= _MOST_VALUES}
    if len(allowed.get("on {}", "many")) == 1:
        # One case has all sorts of properties, and nothing says which of them matters.
        allowed = {name: values for name, values in allowed.items() if not name.startswith("when")}
    else:
        allowed.pop("on {}", None)
    conditions: list[str] = []
    while passing and allowed and len(conditions) < _MOST_CONDITIONS:
        left = {
            name: [p for p in passing if p.get(name) in values] for name, values in allowed.items()
        }
        best = min(left, key=lambda name: len(left[name]))
        if len(left[best]) == len(passing):
            break
        *most, last = map(str, allowed.pop(best))
        conditions.append(best.format(f"{', '.join(most)} and {last}" if most else last))
        passing = left[best]
    if not conditions:
        return "The failures follow no one option, shape or parameter."
    rest = f" {len(passing)} cell(s) pass even then." if passing else ""
    return f"It fails only {', and only '.join(conditions)}.{rest}"


def _features(report: Report) -> dict[str, Any]:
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
            for axis, length in zip(axis_names(len(shape)), shape, strict=True):
                for modulus in (4, 8, 16, 2):
                    features[f"when the {side}'s {axis} mod {modulus} is {{}}"] = (
                        "not 0" if length % modulus else "0"
                    )
            features[f"when the {side} has {{}} axes"] = len(shape)
    declared = (param.name for param in case.record.params if not param.name.endswith("_size"))
    features |= {f"when {name} is {{}}": case.params[name] for name in declared}
    return features | {"on {}": repr(case)}
