"""Shapes and parameters as people type them, in a control or on the command line."""

import ast
import re
from typing import Any

from workbench.errors import WorkbenchError, require
from workbench.numerics.arrays import Shape
from workbench.testcases.case import Case
from workbench.testcases.function_case import FunctionCase
from workbench.testcases.literals import keywords

_NOT_PARAMS = ("weights", "data", "reference", "such_that")


def parse_shapes(text: str) -> list[Shape]:
    """`16, 9, 7` or `16x9x7`, with `;` between inputs."""
    shapes = []
    for part in filter(str.strip, text.split(";")):
        lengths = re.split(r"[\s,x×]+", part.strip(" \t(),[]"))
        require(
            all(re.fullmatch("[0-9]{1,18}", length) for length in lengths),
            f"The shape {part.strip()!r} must be whole numbers, such as 16, 9, 7.",
        )
        shapes.append(tuple(map(int, lengths)))
    return shapes


def parse_params(text: str) -> dict[str, Any]:
    """`num_output=24, kernel_w=3`. Values are Python literals or bare words; nothing is executed."""
    try:
        call: Any = ast.parse(f"f({text})", mode="eval").body
        if (
            not isinstance(call.func, ast.Name)
            or call.args
            or not all(k.arg for k in call.keywords)
        ):
            raise ValueError
        return {
            k.arg: k.value.id if isinstance(k.value, ast.Name) else ast.literal_eval(k.value)
            for k in call.keywords
        }
    except (SyntaxError, ValueError, AttributeError):
        raise WorkbenchError(
            f"The parameters {text!r} must be name=value pairs with commas between them,"
            " such as num_output=24, kernel_w=3."
        ) from None


def shapes_text(case: Case) -> str:
    return "; ".join(", ".join(map(str, shape)) for shape in case.input_shapes)


def params_text(case: Case) -> str:
    given = dict(case.given)
    if isinstance(case, FunctionCase):
        given |= {name: case.params[name] for name in case.arguments[1] if name in case.params}
    return ", ".join(keywords({k: v for k, v in given.items() if k not in _NOT_PARAMS}))
