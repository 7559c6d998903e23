"""The subcommand that compares two dumps."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

from workbench.cli.common import (
    FAILED,
    PASSED,
    add_command,
    add_html,
    add_strict,
    show,
    write_report,
)
from workbench.errors import require
from workbench.files.tensor_file import read_tensor
from workbench.models.load import holds_by_name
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
            name, type=Path, help=".npy, .npz, .safetensors, .pt, .txt, .csv or raw bytes"
        )
    parser.add_argument(
        "--key",
        action="append",
        default=[],
        help="the tensor to take from a file of several; given twice, EXPECTED's and then ACTUAL's",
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
    keys, paths = arguments.key, (arguments.expected, arguments.actual)
    require(len(keys) <= 2, "--key is given once for both files, or twice.")
    if len(keys) < 2:
        # Where neither file has keys, it is passed on to be refused.
        keyed = [holds_by_name(path) for path in paths]
        keys = [keys[0] if keys and (each or not any(keyed)) else None for each in keyed]
    shape = next(iter(parse_shapes(arguments.shape or "")), None)
    expected = np.atleast_1d(read_tensor(paths[0], shape, key=keys[0]))
    actual = read_tensor(
        paths[1],
        expected.shape,
        arguments.dtype,
        arguments.layout,
        pack=arguments.pack,
        key=keys[1],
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
