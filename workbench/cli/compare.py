"""The subcommand that compares two dumps."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from workbench.cli.common import (
    FAILED,
    PASSED,
    add_command,
    add_html,
    add_strict,
    show,
    write_report,
)
from workbench.files.tensor_file import read_tensor
from workbench.options import PACKS
from workbench.testcases.text import parse_shapes
from workbench.verdict.rules import RULES, compare
from workbench.views.page import report_section


def add_commands(commands: Any) -> None:
    parser = add_command(
        commands, "compare", _compare, "expected.npy phone.bin --dtype float16 --layout NC4HW4"
    )
    for name in ("expected", "actual"):
        parser.add_argument(
            name, type=Path, help="a .npy file, printed numbers (.txt, .csv) or raw bytes"
        )
    parser.add_argument("--shape", help="the unpacked shape, where the files do not give it")
    parser.add_argument(
        "--dtype", help="how ACTUAL is stored: float32, float16, bfloat16, int8, ..."
    )
    parser.add_argument(
        "--layout", default="NCHW", help="of ACTUAL: NCHW (default), NHWC, NC4HW4, ..., or ncnn"
    )
    parser.add_argument(
        "--pack", type=int, choices=PACKS, default=1, help="of ACTUAL, with --layout ncnn"
    )
    parser.add_argument(
        "--rule", choices=RULES, default="ncnn", help="whose test to apply (default: ncnn)"
    )
    parser.add_argument("--epsilon", type=float, help="default: the rule's own")
    add_strict(parser)
    add_html(parser)


def _compare(arguments: Namespace) -> int:
    """Compare two tensor dumps under another harness's rule."""
    expected = read_tensor(
        arguments.expected, next(iter(parse_shapes(arguments.shape or "")), None)
    )
    actual = read_tensor(
        arguments.actual, expected.shape, arguments.dtype, arguments.layout, pack=arguments.pack
    )
    report = compare(expected, actual, rule=arguments.rule, epsilon=arguments.epsilon)
    data = {
        "verdict": report.verdict,
        "findings": list(map(str, report.findings)),
        "error": report.relative_error,
    }
    show(
        arguments,
        "\n  ".join([report.verdict.upper(), report.summary, *map(str, report.findings)]),
        data,
    )
    if arguments.html:
        write_report(arguments.html, "Comparison", [report_section(report)])
    return FAILED if report.failed or (arguments.strict and report.verdict == "warn") else PASSED
