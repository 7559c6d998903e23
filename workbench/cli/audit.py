"""The subcommand that audits an engine."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from workbench.backends.choose import NAMED, backend
from workbench.cli.common import (
    FAILED,
    PASSED,
    add_command,
    add_html,
    add_strict,
    show,
    write_report,
)
from workbench.errors import whole_number
from workbench.layers.registry import layer_names, record
from workbench.reports.report import VERDICTS
from workbench.reports.results import as_row
from workbench.sweeps.audit import Audit, audit
from workbench.sweeps.causes import Fault
from workbench.views.page import Section, report_section


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "audit", _audit, "ncnn --layer Softplus BinaryOp")
    parser.add_argument("backend", choices=NAMED, help="the engine to audit")
    parser.add_argument(
        "--layer", nargs="+", metavar="NAME", help="only these layers (default: all)"
    )
    parser.add_argument(
        "--variations",
        type=int,
        default=30,
        metavar="N",
        help="random cases for each layer, besides its samples (default: 30)",
    )
    add_strict(parser)
    add_html(parser, "audit.html")


def _audit(arguments: Namespace) -> int:
    """Sweep every layer of an engine, shrink what fails, and group it by cause."""
    layers = [record(name).name for name in arguments.layer or layer_names()]
    result = audit(
        backend(arguments.backend), layers, whole_number("--variations", arguments.variations, 0)
    )
    faults = [f"{_title(fault)}\n{fault.smallest}" for fault in result.faults]
    data = {
        "layers": result.verdicts,
        "faults": [
            as_row(fault.smallest)
            | {"cause": str(fault.cause), "cells": fault.cells, "layers": fault.layers}
            for fault in result.faults
        ],
    }
    show(arguments, "\n\n".join([*faults, _summary(result)]), data)
    write_report(arguments.html, f"Audit of {arguments.backend}", _sections(result))
    has_run = result.count("pass", "warn")
    return (
        FAILED
        if result.faults or not has_run or (arguments.strict and result.count("warn"))
        else PASSED
    )


def _title(fault: Fault) -> str:
    return f"{fault.cause}. {fault.cells:,} cell(s) of {', '.join(fault.layers)}."


def _summary(result: Audit) -> str:
    if result.skipped:
        return f"Nothing ran: {result.skipped}"
    counts = ", ".join(f"{result.count(verdict):,} {verdict}" for verdict in VERDICTS)
    return f"{len(result.verdicts)} layer(s): {counts}; {len(result.faults)} group(s) of failures."


def _sections(result: Audit) -> Iterator[Section]:
    import pandas

    yield Section(text=_summary(result))
    for fault in result.faults:
        yield report_section(fault.smallest, _title(fault))
    table = pandas.DataFrame.from_dict(result.verdicts, "index").reindex(columns=VERDICTS)
    yield Section("Cells by layer", table.fillna(0).astype(int).to_html(border=0))
