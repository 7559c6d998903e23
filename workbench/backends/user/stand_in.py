"""A user's kernel without `args`, which is called as the layer's built-in kernel is."""

from dataclasses import replace
from functools import cache
from importlib.resources import files
from numbers import Real
from typing import Any

import numpy as np

from workbench.backends.base import Job
from workbench.backends.builtin.planning import launch_functions, plan
from workbench.backends.builtin.run import Launch, Run, scalar_record
from workbench.backends.user.call import Call, coded_inputs
from workbench.errors import Crashed, Unsupported
from workbench.tensors.buffer import Buffer


def built_in_launches(job: Job, name: str, weights: Any) -> tuple[Run, Call, str]:
    """The layer's own launches, and which built-in kernel the user's one stands in for."""
    run = Run(job)
    call = Call(run, weights)
    if job.case.layer in launch_functions() and not job.case.record.is_users:
        plan(run)
        used = [launch.kernel for launch in run.launches]
        if name in _built_in_names() and name not in used:
            raise Unsupported(f"this case runs the kernel {used[-1]}, not {name}")
        replaced = name if name in used else used[-1]
    else:
        _launch_custom(run)
        replaced = "custom"
    changed = {key: call.uploaded(np.asarray(array)) for key, array in call.changed.items()}

    def with_weights(launch: Launch) -> Launch:
        buffers = {key: changed.get(buffer.name, buffer) for key, buffer in launch.buffers.items()}
        return replace(launch, buffers=buffers) if launch.kernel == replaced else launch

    run.launches = list(map(with_weights, run.launches))
    return run, call, replaced


def _launch_custom(run: Run) -> None:
    """An operator of the user's own gets x, x1, ..., its weights by name, y, y1, ... and its numbers."""

    def numbered(letter: str, buffers: list[Buffer]) -> dict[str, Buffer]:
        return {f"{letter}{i or ''}": buffer for i, buffer in enumerate(buffers)}

    if any(coded_inputs(run)):
        raise Crashed("A tensor of this format goes as bytes: describe the call with args=.")
    scalars = {name: value for name, value in run.p.items() if isinstance(value, Real)}
    inputs, outputs, layout = numbered("x", run.inputs), numbered("y", run.outputs), run.y.layout
    unusable = [name for name in run.case.weights if name in {"p", *inputs, *outputs}]
    unusable += [n for n in (*scalars, *run.case.weights) if not (n.isidentifier() and n.isascii())]
    if unusable:
        raise Crashed(
            f"{unusable[0]!r} cannot be a name in this kernel. Rename it, or describe the call with args=."
        )
    weights = {
        name: run.constant(name, array, layout.pack) for name, array in run.case.weights.items()
    }
    run.launch(
        "custom",
        inputs | weights | outputs,
        work=(layout.size, layout.blocks),
        pack=layout.pack,
        integer=not run.case.dtype.startswith("float"),
    )
    # Not as keywords, where a parameter called `pack` or `operation` would be the launch's own.
    run.launches[-1] = replace(run.launches[-1], scalars=scalar_record(scalars))


@cache
def _built_in_names() -> set[str]:
    folder = files("workbench.kernels") / "opencl"
    return {file.name.removesuffix(".cl") for file in folder.iterdir() if file.is_file()}
