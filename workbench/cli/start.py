"""The subcommands for a first look."""

from argparse import Namespace
from importlib.resources import files
from pathlib import Path
from typing import Any

from workbench.backends.builtin.sources import kernel_source
from workbench.backends.choose import backend, devices
from workbench.backends.user.numba_kernel import numba_kernel
from workbench.cli.common import (
    FAILED,
    PASSED,
    add_command,
    add_html,
    show,
    write_report,
)
from workbench.cli.sweep import sweep_data
from workbench.errors import require
from workbench.numerics.precision import FLOAT_PRECISIONS
from workbench.options import PACKS
from workbench.sweeps.sweep import sweep
from workbench.testcases.case import case
from workbench.views.page import sweep_sections
from workbench.views.words import words_text

_RIGHT = "load(weight_data, term + i)"
_WRONG = f"where(lane_ids(y) == 7, 0.0, {_RIGHT})"


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "demo", _demo, "--html demo.html")
    add_html(parser, "demo.html")
    add_command(commands, "devices", _devices, "--json")
    parser = add_command(commands, "notebooks", _notebooks, "my-notebooks")
    parser.add_argument("folder", type=Path, help="where to put them; nothing in it is overwritten")


def _demo(arguments: Namespace) -> int:
    """Sweep a convolution on the built-in kernels, and then on one with a planted fault."""
    chosen = case("Convolution3D", (8, 6, 5, 7), num_output=32, kernel_w=3, pad_left=1, bias_term=1)
    built_in = sweep(chosen, pack=PACKS, precision=FLOAT_PRECISIONS)
    source = kernel_source(chosen, "numba").replace(_RIGHT, _WRONG)
    kernel = backend(numba_kernel(source), name="planted")
    planted = sweep(chosen, kernel, pack=[4, 8], precision=["fp32", "fp16a"])
    first, second = "The built-in kernels", "The numba kernel, with the weights of lane 7 left out"
    parts = [words_text(), f"{first}: {chosen}", built_in, second, planted, *planted.failures[:1]]
    text = "\n\n".join(map(str, parts))
    show(arguments, text, {"built_in": sweep_data(built_in), "planted": sweep_data(planted)})
    write_report(
        arguments.html,
        "Kernel workbench demo",
        [*sweep_sections(built_in, first), *sweep_sections(planted, second)],
    )
    return FAILED if built_in.problem() or not planted.failures else PASSED


def _devices(arguments: Namespace) -> int:
    """List the back ends that can run here."""
    rows = [{"backend": each.name, "device": getattr(each, "device", None)} for each in devices()]
    show(
        arguments,
        "\n".join(f"{row['backend']:12} {row['device'] or ''}".rstrip() for row in rows),
        rows,
    )
    return PASSED


def _notebooks(arguments: Namespace) -> int:
    """Copy the notebooks to a folder, with the manual that they link to."""
    ours, folder = Path(str(files("workbench.notebooks"))), arguments.folder
    docs = ours.parent / "docs"  # in a checkout and in an installation alike
    notebooks = {folder / each.name: each for each in sorted(ours.glob("*.ipynb"))}
    pages = [*docs.glob("*.md"), *docs.glob("images/*.png")]
    copies = notebooks | {folder / "manual" / each.relative_to(docs): each for each in pages}
    taken = [str(target) for target in copies if target.exists() or target.is_symlink()]
    require(not taken, f"Nothing was copied, because these exist already: {', '.join(taken)}.")
    (folder / "manual" / "images").mkdir(parents=True, exist_ok=True)
    for target, source in copies.items():
        # Jupyter serves nothing above the folder that it starts in, so the manual goes inside.
        data = source.read_bytes().replace(b"](../docs/", b"](manual/")
        target.write_bytes(data.replace(b"](../notebooks/", b"](../"))
    names = list(map(str, notebooks))
    show(arguments, "\n".join([*names, f"The manual is in {folder / 'manual'}."]), names)
    return PASSED
