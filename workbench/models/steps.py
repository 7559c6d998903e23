"""One node at one precision. As in ncnn, a layer rounds what it reads and what it writes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from workbench.backends.base import Backend, Job
from workbench.backends.choose import NAMED, call
from workbench.errors import Crashed, KernelError, Unsupported, require
from workbench.layers.record import Params
from workbench.models.graph import (
    NO_BF16,
    NO_FP16_ARITHMETIC,
    NO_FP16_STORAGE,
    Graph,
    Node,
    Outputs,
)
from workbench.numerics.arrays import Array
from workbench.numerics.formats import BFLOAT16, FLOAT16, Format
from workbench.options import PACKS, Options, parse_options
from workbench.reports.report import Finding, Report
from workbench.testcases.case import Case
from workbench.testcases.placement import converted
from workbench.verdict.check import run
from workbench.verdict.trial import Trial

Runner = Callable[[Case, Options], Outputs]
Blobs = dict[str, Array]

REFERENCE = NAMED["reference"]
EXACT = Options(precision="fp64")


def nothing_ran(verdict: str, message: str, log: str = "") -> KernelError:
    """For a whole model, which has no case for a report to show."""
    report = Report(verdict=verdict, findings=(Finding(verdict, message),), log=log)
    return KernelError(report, f"{message}\n{log[:2000]}".strip())


def model_options(backend: Backend, keywords: dict[str, Any]) -> Options:
    """As for a case, but an engine packs as widely as it can unless told otherwise."""
    if backend.loads and "pack" not in keywords:
        try:
            keywords = {**keywords, "pack": call(backend, backend.widest_pack)[0]}
        except (Unsupported, Crashed) as reason:
            raise nothing_ran("skip", f"{backend.name} cannot run here: {reason}") from None
    options = parse_options(keywords)
    require(
        not options.declared.packed_only or options.pack in PACKS[1:],
        "precision='fp16p' narrows only packed tensors, so it needs pack=4 or more.",
    )
    return options


def storage(options: Options) -> Format:
    return options.declared.format


def masked(node: Node, options: Options, kept: bool = False) -> Options:
    """The options for this node, given the plan and the node's own mask."""
    format = storage(options)
    off = NO_BF16 if format == BFLOAT16 else NO_FP16_STORAGE if format == FLOAT16 else 0
    if kept or node.mask & off:
        return replace(options, precision="fp32")
    if options.declared.arithmetic == FLOAT16 and node.mask & NO_FP16_ARITHMETIC:
        return replace(options, precision=replace(options.declared, accumulator="float32"))
    return options


def for_case(case: Case, options: Options) -> Options:
    """At int8, what has no quantised form stays in fp32."""
    if options.declared.is_quantized:
        try:
            converted(case, options)
        except Unsupported:
            return replace(options, precision="fp32")
    return options


def stored(node: Node, case: Case, options: Options) -> Job:
    """The case rounded to storage. Unless `rounding` is given, an ncnn layer's bf16 is ncnn's own."""
    as_ncnn = node.from_ncnn and storage(options) == BFLOAT16 and not options.declared.rounding
    if as_ncnn and _is_depthwise(case):  # on x86 it has no bf16 form, so it rounds nothing
        options, as_ncnn = replace(options, precision="fp32"), False
    trial = Trial(case, replace(options, rounding="away") if as_ncnn else options, REFERENCE)
    held = _as_ncnn_holds_it(case, trial.case) if as_ncnn else trial.case
    return Job(held, trial.options, trial.placement)


def _is_depthwise(case: Case) -> bool:
    p = case.params
    return case.layer == "ConvolutionDepthWise" and p.group == p.num_output == len(case.inputs[0])


def _as_ncnn_holds_it(case: Case, rounded: Case) -> Case:
    """Vectors stay in float32, as do the weights of Winograd convolutions."""
    p, specs = case.params, case.record.weights(case.params)
    if case.layer == "BinaryOp" and p.with_scalar:
        return replace(
            rounded, params=Params({**p, "b": float(BFLOAT16.round(np.array(p.b), "away"))})
        )
    is_wide = False
    if case.layer == "Convolution":
        window = [p[f"{name}_{axis}"] for name in ("kernel", "stride", "dilation") for axis in "hw"]
        is_wide = window == [3, 3, 1, 1, 1, 1] and max(p.num_output, len(case.inputs[0])) > 8
    wide = {name: w for name, w in case.weights.items() if is_wide or not specs[name].tagged}
    return rounded.holding(rounded.inputs, {**rounded.weights, **wide})


def emulated(node: Node, case: Case, options: Options) -> Outputs:
    return REFERENCE.execute(stored(node, case, options)).outputs


def runner(backend: Backend) -> Runner | None:
    """None stands for emulation. A runner raises KernelError where the back end gives no outputs."""
    if backend == REFERENCE:
        return None
    return lambda case, options: run(for_kernels(case), backend, **options.changed())


def for_kernels(case: Case) -> Case:
    """Exact and emulated blobs are in float64, which an engine would read as twice as many floats."""
    inputs = [x.astype(np.float32) if x.dtype == np.float64 else x for x in case.inputs]
    return case.holding(inputs, case.weights)


def step(
    node: Node, operands: Outputs, options: Options, run_case: Runner | None = None
) -> Outputs:
    run_case = run_case or partial(emulated, node)
    with node.located(), np.errstate(all="ignore"):
        work = node.work(operands)
        if work is None:
            return node.evaluate(
                operands, partial(storage(options).round, rounding=options.declared.rounding)
            )
        return work.assemble([run_case(case, for_case(case, options)) for case in work.cases])


def operands_of(node: Node, blobs: Blobs) -> list[Array]:
    return [blobs[name] for name in node.inputs]


def advance(model: Graph, node: Node, blobs: Blobs, outputs: Outputs) -> None:
    """Record a node's outputs and drop what is dead, so that memory follows the live tensors."""
    blobs.update(zip(node.outputs, outputs, strict=True))
    for name in model.dead_after[node.name]:
        del blobs[name]
