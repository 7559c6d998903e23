"""A live function's source, and the names that it takes from around it."""

import ast
import dis
import inspect
import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any


def definition(function: FunctionType) -> ast.FunctionDef | ast.Lambda | None:
    """Without decorators and annotations, since `function` is the bare one. None if there is no source."""
    code = function.__code__
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:
        return None
    # A line may hold several lambdas, so the instructions' columns decide.
    spans = [span for span in code.co_positions() if span[3] and span[2] != span[3]]
    found: list[Any] = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and getattr(node, "name", "<lambda>") == code.co_name
        and _first_line(node) == code.co_firstlineno
        and (isinstance(node, ast.FunctionDef) or all(_holds(node, span) for span in spans))
    ]
    if not found:
        return None
    node = found[-1]  # the innermost
    if isinstance(node, ast.FunctionDef):
        node.decorator_list, node.returns = [], None
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return node


def outside_names(function: FunctionType) -> dict[str, Any]:
    """The globals that it reads, and the variables of the functions around it."""
    read = dict.fromkeys(_globals_read(function.__code__))
    found = {name: function.__globals__[name] for name in read if name in function.__globals__}
    return found | dict(inspect.getclosurevars(function).nonlocals)


def _globals_read(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _globals_read(inner)


def _first_line(node: Any) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def _holds(node: Any, span: Any) -> bool:
    first, last, start, end = span
    return (node.lineno, node.col_offset) <= (first, start) and (last, end) <= (
        node.end_lineno,
        node.end_col_offset,
    )
