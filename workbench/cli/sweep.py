"""The subcommand that sweeps a layer."""

from argparse import Namespace
from typing import Any

from workbench.backends.choose import NAMED, backend
from workbench.cli.common import (
    FAILED,
    INTERRUPTED,
    PASSED,
    add_command,
    add_html,
    add_strict,
    show,
    write_report,
)
from workbench.errors import require
from workbench.files.ncnn_param import case_from_param
from workbench.numerics.precision import FLOAT_PRECISIONS, PRECISIONS, as_precision
from workbench.options import PACKS
from workbench.reports.results import Sweep, as_row
from workbench.sweeps.sweep import DEFAULT_BACKENDS, interrupted_sweep, sweep
from workbench.testcases.case import Case, case, cases
from workbench.testcases.data import GENERATORS
from workbench.testcases.text import parse_params, parse_shapes
from workbench.verdict.rules import RULES
from workbench.views.page import sweep_sections


def add_commands(commands: Any) -> None:
    parser = add_command(
        commands, "sweep", _sweep, "Convolution --shape 16,9,7 --params 'num_output=24, kernel_w=3'"
    )
    parser.add_argument("layer", help="a layer's name, or a whole line of a .param file in quotes")
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        help="an input's shape, once for each; without it, the layer's samples",
    )
    parser.add_argument("--params", default="", help="name=value pairs, with commas between them")
    parser.add_argument(
        "--data",
        nargs="+",
        choices=GENERATORS,
        metavar="NAME",
        help=f"generators: {', '.join(GENERATORS)}",
    )
    parser.add_argument(
        "--backend",
        nargs="+",
        choices=NAMED,
        default=DEFAULT_BACKENDS,
        metavar="NAME",
        help=f"{', '.join(NAMED)} (default: numba and opencl)",
    )
    parser.add_argument(
        "--device", nargs="+", default=[None], help="OpenCL devices, each by part of its name"
    )
    parser.add_argument(
        "--pack", nargs="+", type=int, choices=PACKS, default=PACKS, help="default: all"
    )
    parser.add_argument(
        "--precision",
        nargs="+",
        type=lambda name: as_precision(name).spelled,
        default=FLOAT_PRECISIONS,
        metavar="NAME",
        help=f"{', '.join(PRECISIONS)}, or a format such as q4_0 (default: the first five)",
    )
    parser.add_argument(
        "--threads", nargs="+", type=int, default=[1], help="thread counts (default: 1)"
    )
    parser.add_argument("--rule", choices=RULES, help="judge by that harness's epsilon instead")
    add_strict(parser)
    add_html(parser)


def _sweep(arguments: Namespace) -> int:
    """Check a layer over packs and precisions."""
    backends = [
        backend(name, device=device) if name == "opencl" else backend(name)
        for name in arguments.backend
        for device in (arguments.device if name == "opencl" else [None])
    ]
    options = {name: getattr(arguments, name) for name in ("pack", "precision", "threads")}
    try:
        result = sweep(_cases(arguments), backends, rule=arguments.rule, **options)
    except KeyboardInterrupt as interrupt:
        if not hasattr(interrupt, "__notes__"):  # no cell had finished
            raise
        result = interrupted_sweep()
    problem = result.problem(arguments.strict)
    show(arguments, problem or result, sweep_data(result))
    if arguments.html:
        write_report(arguments.html, "Sweep", sweep_sections(result, arguments.layer))
    return INTERRUPTED if result.unfinished else FAILED if problem else PASSED


def _cases(arguments: Namespace) -> list[Case]:
    shapes, params = parse_shapes(";".join(arguments.shape)), parse_params(arguments.params)
    if len(arguments.layer.split()) > 1:
        chosen = [case_from_param(arguments.layer, *shapes, **params)]
    else:
        require(shapes or not params, "--params needs --shape.")
        chosen = [case(arguments.layer, *shapes, **params)] if shapes else cases(arguments.layer)
    return (
        [each.replace(data=name) for each in chosen for name in arguments.data]
        if arguments.data
        else chosen
    )


def sweep_data(result: Sweep) -> dict[str, Any]:
    return {
        "verdict": "unfinished" if result.unfinished else result.verdict,
        "dependence": result.dependence,
        "cells": list(map(as_row, result)),
    }
