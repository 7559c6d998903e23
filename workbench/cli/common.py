"""What the subcommands share."""

import argparse
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from workbench.errors import require
from workbench.files.paths import as_path
from workbench.views.page import check_page, write_page

PASSED, FAILED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130


def add_command(
    commands: Any, name: str, run: Callable[[argparse.Namespace], int], example: str
) -> Any:
    """The function's docstring is the command's help."""
    summary = run.__doc__ or ""
    parser = commands.add_parser(
        name,
        help=summary.splitlines()[0],
        description=summary,
        epilog=f"Example: workbench {name} {example}",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.set_defaults(run=run)
    return parser


def add_strict(parser: Any) -> None:
    parser.add_argument("--strict", action="store_true", help="count a warning as a failure")


def add_html(parser: Any, default: str | None = None) -> None:
    text = "write a report with pictures" + f" (default: {default})" * bool(default)
    parser.add_argument("--html", type=_report_path, default=default, metavar="FILE", help=text)


def output_path(text: str) -> Path:
    """An argument type that refuses before the work is done, not after."""
    path = as_path("the output", text)
    require(path.parent.is_dir(), f"cannot write {text!r}: its folder does not exist.")
    return path


def _report_path(text: str) -> Path:
    path = output_path(text)
    check_page(path)
    return path


def show(arguments: argparse.Namespace, text: Any, data: Any) -> None:
    print(json.dumps(_plain(data), indent=1, allow_nan=False) if arguments.json else text)


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):
        value = value.tolist()
        return _plain(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_report(path: Path, title: str, *content: Any) -> None:
    write_page(_report_path(str(path)), title, *content)
    print(f"Wrote {path}", file=sys.stderr)
