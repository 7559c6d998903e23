"""What the subcommands share."""

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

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


def output_path(text: str) -> Path:
    """An argument type that refuses before the work is done, not after."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(
            f"cannot write {text!r}: it must be a file in a folder that exists"
        )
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
