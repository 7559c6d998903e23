"""Any Python callable as a back end."""

import sys
import time
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from workbench.backends.base import Backend, Job, Result, variable_name
from workbench.backends.process.parcel import Parcel
from workbench.backends.process.serving import running
from workbench.backends.user.direct_call import called, library_for
from workbench.backends.user.triton_launches import watching
from workbench.errors import Crashed, Raised, WorkbenchError
from workbench.numerics.arrays import Array, as_array
from workbench.tensors.layout import widened
from workbench.testcases.case import Case
from workbench.testcases.function_case import FunctionCase


@dataclass(frozen=True, kw_only=True)
class Function(Backend):
    """For a layer, `function(case, options)` gets inputs and weights rounded to storage."""

    function: Any
    parcel: Parcel | None = field(default=None, repr=False)  # the worker gets this in its place
    contiguous: bool = False  # it needs such input

    def takes_views(self) -> bool:
        return not self.contiguous

    def stretches(self, case: Case) -> bool:
        is_called = isinstance(case, FunctionCase)
        return is_called and library_for(self.function, case) in ("numpy", "torch")

    def packed(self, case: Case) -> "Function":
        """One that cannot travel, such as a handle to a library, runs in this process."""
        if self.parcel or not (self.isolate and isinstance(case, FunctionCase)):
            return self
        parcel = Parcel.of(self.function, case.arguments, self.timeout)
        return replace(self, parcel=parcel, isolate=parcel is not None)

    def prepared(self, job: Job) -> tuple[Backend, Job]:
        packed = self.packed(job.case)
        if not (packed.parcel and isinstance(job.case, FunctionCase)):
            return packed, job
        specs = tuple(replace(spec, values=None) for spec in job.case.specs)  # `inputs` has them
        case = replace(job.case, reference=None, given={}, given_inputs=(), specs=specs)
        return replace(packed, function=None), replace(job, case=case)

    def execute(self, job: Job) -> Result:
        had_triton = "triton" in sys.modules
        try:
            return self._execute(job)
        except Raised:  # if it imported Triton only now, its launches were not yet watched
            if had_triton or "triton" not in sys.modules:
                raise
        return self._execute(job)

    def _execute(self, job: Job) -> Result:
        ran, case = self.ran(job), job.case
        if isinstance(case, FunctionCase):
            kernel = self.parcel.opened() if self.parcel else self.function
            devices = ", ".join(dict.fromkeys(spec.device for spec in case.specs))
            return called(kernel, job, replace(ran, device=devices), self.timeout)
        lent = case.holding(
            [x.copy() for x in case.inputs], {k: w.copy() for k, w in case.weights.items()}
        )
        for array in (*lent.inputs, *lent.weights.values()):
            array.flags.writeable = True  # C code would not heed it, so changes are looked for
        start = time.perf_counter()
        with watching(self.function, job.fill.output) as watched, running(self.timeout):
            result = self.function(lent, job.options)
        seconds = time.perf_counter() - start
        before = {f"input {i}": x for i, x in enumerate(case.inputs)} | dict(case.weights)
        after = (*lent.inputs, *lent.weights.values())
        damage = tuple(
            f"{name} was changed by the kernel."
            for (name, old), new in zip(before.items(), after, strict=True)
            if old.tobytes() != new.tobytes() and not (case.record.in_place and name == "input 0")
        )
        try:
            outputs = as_outputs(result, len(case.output_shapes))
        except WorkbenchError as error:
            raise Crashed(f"{self.name} returned {type(result).__name__}: {error}") from None
        return Result(outputs, ran, seconds, damage=(*watched.all_damage(), *damage))

    def source(self) -> str:
        return variable_name(self, self.function)

    def functions(self) -> tuple[Any, ...]:
        return (self.function,)


def as_outputs(result: Any, count: int) -> tuple[Array, ...]:
    """A tuple holds several outputs. So does a list of arrays, unless the layer has only one."""
    is_several = isinstance(result, tuple) or (
        isinstance(result, list)
        and (count > 1 or (len(result) == 1 and hasattr(result[0], "shape")))
    )
    return tuple(
        np.array(widened(as_array("the output", y))) for y in (result if is_several else [result])
    )
