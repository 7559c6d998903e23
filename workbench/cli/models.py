"""The subcommands that investigate a whole model."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from workbench.backends.choose import NAMED
from workbench.cli.common import (
    FAILED,
    PASSED,
    add_command,
    add_html,
    add_strict,
    output_path,
    show,
    write_report,
)
from workbench.errors import require
from workbench.files.images import IMAGES
from workbench.files.kinds import SHAPED, kind_of
from workbench.files.paths import as_path, naming
from workbench.files.tensor_file import DTYPES, LAYOUTS, read_dump, read_tensor
from workbench.models.diffing.diff import diff
from workbench.models.graph import Graph
from workbench.models.load import Sample, holds_by_name, load_model
from workbench.models.plan import save_model
from workbench.models.planning.planner import plan
from workbench.models.tracing import trace
from workbench.options import PACKS
from workbench.testcases.text import parse_shapes
from workbench.views.saved_page import page_of


def add_commands(commands: Any) -> None:
    parser = _model_command(
        commands, "trace", _trace, "net.param input.npy --precision bf16s --html trace.html"
    )
    parser.add_argument("--dumps", help="a folder of a device's blobs, each named after its blob")
    parser.add_argument("--names", nargs="+", metavar="FILE=BLOB", help="for dumps named otherwise")
    parser.add_argument("--dtype", choices=DTYPES, help="of raw dumps (default: float32)")
    parser.add_argument("--layout", choices=LAYOUTS, default="NCHW", help="of the dumps")
    parser.add_argument("--keep", nargs="+", default=(), metavar="PATTERN", help="layers in fp32")
    add_strict(parser)
    parser = _model_command(
        commands,
        "plan",
        _plan,
        "net.param face.png --shape 3,240,320 --mean 127 --norm 0.0078125 --save out.param",
    )
    parser.add_argument(
        "--target",
        type=float,
        default=0.01,
        help="relative L2 error of each output (default: 0.01)",
    )
    parser.add_argument("--groups", nargs="+", metavar="PATTERN", help="each is kept whole or not")
    parser.add_argument("--candidates", nargs="+", metavar="PATTERN", help="all that may be kept")
    parser.add_argument("--save", type=output_path, help="write the model with the plan in it")
    parser = add_command(commands, "diff", _diff, "net.onnx net.param input.npy --html diff.html")
    parser.add_argument("source", help="an .onnx or .param file")
    parser.add_argument("converted", help="another, made from it")
    _add_inputs(parser)
    add_html(parser)


def _model_command(commands: Any, name: str, run: Any, example: str) -> Any:
    parser = add_command(commands, name, run, example)
    parser.add_argument("model", help="a .param file with its .bin beside it, or an .onnx file")
    _add_inputs(parser)
    parser.add_argument("--weights", help="the .bin file, if it is elsewhere")
    parser.add_argument("--seed", type=int, help="use random weights instead of a .bin file")
    parser.add_argument("--outputs", nargs="+", metavar="BLOB", help="stop at these blobs")
    parser.add_argument(
        "--precision",
        default="fp16s",
        help="fp32, fp16p, fp16s (default), fp16a, bf16s, int8, or a format of weights such as q4_0",
    )
    parser.add_argument("--activations", metavar="FORMAT", help="of the products' inputs, as int8")
    parser.add_argument(
        "--calibration", nargs="+", metavar="[NAME=]FILE", help="other samples, to set their scales"
    )
    parser.add_argument(
        "--backend", choices=NAMED, default="reference", help="default: reference, which emulates"
    )
    parser.add_argument("--pack", type=int, choices=PACKS, help="default: 1, or an engine's widest")
    add_html(parser)
    return parser


def _add_inputs(parser: Any) -> None:
    parser.add_argument(
        "inputs",
        nargs="*",
        metavar="[NAME=]FILE",
        help="a .npy, .npz, .safetensors or .pt file, an image, text or raw float32."
        " Several for one input are several samples",
    )
    parser.add_argument("--key", help="the tensor to take from a file of several (default: NAME)")
    parser.add_argument("--shape", help="of inputs whose files do not give it, such as 3,224,224")
    for each in ("mean", "norm"):
        parser.add_argument(
            f"--{each}", nargs="+", type=float, help="an image becomes (pixel - mean) * norm"
        )
    parser.add_argument("--bgr", action="store_true", help="an image's channels go blue first")


def _diff(arguments: Namespace) -> int:
    """Find the first layer at which a converted or quantised model departs from its source."""
    source, converted = load_model(arguments.source), load_model(arguments.converted)
    require(arguments.inputs, f"Give a file for each of {list(source.inputs)}.")
    result = diff(source, converted, _samples(source, arguments, arguments.inputs))
    _present(arguments, result)
    return PASSED if result.first_divergence is None else FAILED


def _trace(arguments: Namespace) -> int:
    """Find the layers of a model that lose accuracy, overflow or are faulty."""
    model, inputs, options = _loaded(arguments)
    result = trace(
        model,
        inputs,
        keep=arguments.keep,
        dumps=arguments.dumps,
        names=arguments.names and dict(each.partition("=")[::2] for each in arguments.names),
        dtype=arguments.dtype,
        layout=arguments.layout,
        **options,
    )
    _present(arguments, result)
    warned = arguments.strict and any(row.verdict == "warn" for row in result)
    return FAILED if result.first_fault or result.first_overflow or warned else PASSED


def _plan(arguments: Namespace) -> int:
    """Choose layers to keep in fp32, so that a model's output error meets a target."""
    model, inputs, options = _loaded(arguments)
    if arguments.save:
        model.check_destination(arguments.save)
    result = plan(
        model,
        inputs,
        target=arguments.target,
        groups=arguments.groups,
        candidates=arguments.candidates,
        **options,
    )
    _present(arguments, result)
    if arguments.save and result.met:
        save_model(model, arguments.save, plan=result)
        print(f"Wrote {arguments.save}", file=sys.stderr)
    return PASSED if result.met else FAILED


def _present(arguments: Namespace, result: Any) -> None:
    show(arguments, result, result.to_dict())
    if arguments.html:
        write_report(arguments.html, *page_of(result))


def _loaded(arguments: Namespace) -> tuple[Graph, list[Sample] | None, dict[str, Any]]:
    model = load_model(
        arguments.model, weights=arguments.weights, seed=arguments.seed, outputs=arguments.outputs
    )
    options = {
        name: value
        for name in ("precision", "activations", "backend", "pack")
        if (value := getattr(arguments, name))
    }
    require(
        arguments.inputs or getattr(arguments, "dumps", None),
        f"Give a file for each of {list(model.inputs)}.",
    )
    if arguments.calibration:
        options["calibration"] = _samples(model, arguments, arguments.calibration)
    return model, _samples(model, arguments, arguments.inputs) or None, options


def _samples(model: Graph, arguments: Namespace, texts: list[str]) -> list[Sample]:
    files: dict[str, list[tuple[Path, str | None]]] = {name: [] for name in model.inputs}
    for text in texts:
        name, _, path = text.partition("=")
        if name in files and path:
            files[name].append((as_path(name, path), arguments.key))
            continue
        require(
            len(files) == 1 or holds_by_name(text),
            f"{text!r} must be NAME=FILE, with one of {list(files)}.",
        )
        for name, each in files.items():
            each.append((as_path(name, text), arguments.key if len(files) == 1 else name))
    counts = {name: len(paths) for name, paths in files.items()}
    require(
        len(set(counts.values())) <= 1,
        f"Each input needs as many files as the others, not {counts}.",
    )
    shapes = parse_shapes(arguments.shape or "")
    require(len(shapes) <= 1, "--shape takes one shape.")
    image = {name: getattr(arguments, name) for name in ("mean", "norm", "bgr")}
    given = [file for each in files.values() for file in each]
    has_images = any(path.suffix.lower() in IMAGES for path, _ in given)
    require(
        has_images or not texts or not any(image.values()),
        "--mean, --norm and --bgr are for images.",
    )
    require(
        arguments.key is None
        or any(key == arguments.key and holds_by_name(path) for path, key in given),
        "--key is for an input whose file holds several tensors, given as NAME=FILE if the model"
        " has several inputs.",
    )

    def read(name: str, path: Path, key: str | None) -> Any:
        with naming(path):
            kind = kind_of(path)
        shape = shapes[0] if shapes and (kind not in SHAPED or len(files) == 1) else None
        if kind in IMAGES:
            return read_tensor(path, shape, **image)
        return read_dump(path, shape, key=key if holds_by_name(path) else None, usual_key=name)[0]

    return [
        {name: read(name, *file) for name, file in zip(files, sample, strict=True)}
        for sample in zip(*files.values(), strict=True)
    ]
