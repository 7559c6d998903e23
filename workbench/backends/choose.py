"""From what a user names to a back end, and from a job to its result."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import fields, replace
from functools import partial
from numbers import Real
from typing import Any

from workbench.backends.base import Backend, Job, Result
from workbench.backends.builtin.numba_cpu import Numba
from workbench.backends.builtin.opencl import OpenCL
from workbench.backends.builtin.reference import Reference
from workbench.backends.devices.opencl_driver import all_devices
from workbench.backends.engines.mnn_engine import Mnn
from workbench.backends.engines.ncnn_engine import Ncnn, NcnnVulkan
from workbench.backends.engines.onnxruntime_engine import OnnxRuntime
from workbench.backends.process.pickling import pickled
from workbench.backends.process.serving import Outcome, guarded_call
from workbench.backends.process.transfer import Beside
from workbench.backends.process.worker import WORKER, Worker
from workbench.backends.user.function import Function
from workbench.errors import Crashed, Unsupported, known_names, memory_limit, one_of, require
from workbench.interrupts import held
from workbench.testcases.signatures import name_of

_ENGINES = (Ncnn(), NcnnVulkan(), Mnn(), OnnxRuntime())
NAMED: dict[str, Backend] = {
    each.name: each for each in (Reference(), Numba(), OpenCL(), *_ENGINES)
}
_SETTINGS = (
    "name",
    "device",
    "timeout",
    "isolate",
    "contiguous",
    "winograd",
    "sgemm",
    "mode",
    "provider",
    "optimization",
)
_working: set[Any] = set()


def backend(which: Any, /, **settings: Any) -> Backend:
    """A back end with settings: `device`, `timeout`, `isolate`, `name`, or an engine's switches.

    `which` is a name, a function or another back end. A function is called as the case's reference
    is, or for a layer's name with (case, options). If it is `contiguous`, it gets no views.
    """
    if isinstance(which, Backend):
        chosen = which
    elif callable(which):
        chosen = Function(name=name_of(which), function=which)
    else:
        chosen = NAMED[one_of("backend", which, NAMED)]
    if not settings:
        return chosen
    has = {field.name for field in fields(chosen)} - ({"name"} if chosen.name in NAMED else set())
    known_names(f"{chosen.name} setting", settings, [name for name in _SETTINGS if name in has])
    for name, value in settings.items():
        if name == "timeout":
            require(
                isinstance(value, Real) and 0 < float(value) < 1e6,
                f"timeout={value!r} must be seconds, above 0.",
            )
        elif name in ("name", "device", "provider"):
            require(
                isinstance(value, str) or (name, value) == ("device", None),
                f"{name}={value!r} must be a string.",
            )
        else:
            one_of(name, value, chosen.choices.get(name, (True, False)))
    return replace(chosen, **settings)


def devices() -> list[Backend]:
    """The back ends that can run here, with one for each OpenCL device."""
    installed, found = [NAMED["reference"], NAMED["numba"]], []
    with suppress(Unsupported):
        installed += [OpenCL(device=name) for name in all_devices()]
    for each in (*installed, *_ENGINES):
        with suppress(Unsupported, Crashed):
            device_of(each)
            found.append(each)
    return found


def device_of(chosen: Backend) -> str:
    """Raises Unsupported or Crashed."""
    return call(chosen, chosen.device_name)[0]


def execute(chosen: Backend, job: Job, worker: Worker = WORKER) -> Result:
    """Raises Unsupported or Crashed."""
    chosen, job = chosen.prepared(job)
    result, printed = call(chosen, partial(chosen.execute, job), worker)
    return replace(result, log=printed + result.log) if printed else result


def call(
    chosen: Backend, task: Callable[[], Outcome], worker: Worker = WORKER
) -> tuple[Outcome, str]:
    """Do `task` where this back end runs. Also gives what was printed in the worker."""
    if not chosen.isolate:
        # Our compiled kernels cannot be stopped halfway in any case.
        with held() if chosen.built_in and chosen.guarded else nullcontext():
            return guarded_call(task), ""
    beside, was_used = Beside(), worker.calls > 0
    message = pickled(task, *chosen.functions(), beside=beside)
    try:
        return worker.call(message, chosen.timeout, beside)
    except Crashed:
        if worker.calls:  # it is alive
            raise
        # The fault may be an earlier case's, so this one gets a fresh worker.
        if chosen.shares_heap and was_used:
            return call(chosen, task, worker)
        _require_working(chosen, worker)
        raise


def _require_working(chosen: Backend, worker: Worker) -> None:
    """A driver or an engine that kills a fresh worker as it opens would have killed any kernel."""
    key = type(chosen), getattr(chosen, "device", None), worker
    if key in _working or not (chosen.guarded or chosen.loads):
        return
    try:
        worker.call(pickled(chosen.device_name, *chosen.functions()), chosen.timeout)
    except Crashed as crash:
        death = crash.cause.replace("The kernel", "The process")
        raise Unsupported(
            f"the back end's driver is broken: it fails as it opens, before any kernel. {death}"
            f"{memory_limit()} Delete its cache (PoCL's is ~/.cache/pocl), or install it again."
            f" {crash.log[-500:]}".strip()
        ) from None
    _working.add(key)
