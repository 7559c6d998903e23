"""The reference as a back end: float64, rounded once to storage."""

import time
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from workbench.backends.base import Backend, Job, Result
from workbench.numerics.formats import FORMATS
from workbench.testcases.oracle import values


@dataclass(frozen=True, kw_only=True)
class Reference(Backend):
    name: str = "reference"
    isolate: bool = False
    built_in: ClassVar[bool] = True

    def execute(self, job: Job) -> Result:
        placement, start = job.placement, time.perf_counter()
        outputs = tuple(
            FORMATS[layout.dtype].round(y, placement.rounding)
            if layout.dtype in FORMATS
            else np.nan_to_num(y).astype(layout.dtype)
            for y, layout in zip(
                values(job.case, placement.precision), placement.outputs, strict=True
            )
        )
        return Result(outputs, self.ran(job), time.perf_counter() - start)

    def device_name(self) -> str:
        return "numpy"
