"""The `workbench` command. Each other module here adds its subcommands in `add_commands`."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

from workbench.cli import audit, compare, models, start, sweep
from workbench.cli.common import BAD_INPUT, FAILED, INTERRUPTED
from workbench.entry import entry_point
from workbench.errors import KernelError, WorkbenchError


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="workbench",
        description="Verify neural-network layer kernels: rounding or bug, where, and what to change.",
        epilog="Exit status: 0 passed; 1 a check failed or nothing ran; 2 bad input.",
    )
    top.add_argument("--version", action="version", version=version("kernel-workbench"))
    commands = top.add_subparsers(required=True, metavar="COMMAND")
    for module in (start, sweep, compare, audit, models):
        module.add_commands(commands)
    return top


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        parsed = parser().parse_args(arguments)
        return entry_point(parsed.run)(parsed)
    except (WorkbenchError, OSError) as error:
        print(
            "workbench:", "\n".join([str(error), *getattr(error, "__notes__", ())]), file=sys.stderr
        )
        return FAILED if isinstance(error, KernelError) else BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
