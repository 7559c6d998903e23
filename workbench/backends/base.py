"""What every back end takes and gives."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import numpy as np

from workbench.errors import Unsupported
from workbench.numerics.arrays import Array
from workbench.numerics.cut import Cut
from workbench.numerics.precision import Precision
from workbench.options import Options
from workbench.tensors.buffer import PLAIN_FILL, Fill
from workbench.tensors.placement import Placement
from workbench.testcases import literals
from workbench.testcases.case import Case
from workbench.testcases.spec import Spec

NOWHERE = np.zeros((), bool)  # a mask for any shape
Blobs = list[dict[str, Array]]  # for each sample
# What a run is planned for, so that it can choose tuned kernels.
Target = Literal["numba", "opencl-cpu", "opencl-gpu"]


@dataclass(frozen=True)
class Ran:
    """What really ran. `pack` is the widest that any tensor had."""

    backend: str
    device: str
    pack: int
    precision: str
    rounding: str
    operators: tuple[str, ...] = ()  # an engine's own, where a layer is translated into them

    def __str__(self) -> str:
        return f"{self.backend}, pack {self.pack}, {self.precision}"


@dataclass(frozen=True)
class Stretch:
    """The case has only some rows of these tensors. The kernel is to run on the whole ones."""

    specs: tuple[Spec, ...]
    inputs: tuple[Cut | None, ...]  # None where the case has the whole
    outputs: tuple[Cut, ...]


@dataclass(frozen=True)
class Job:
    case: Case  # already rounded to storage
    options: Options
    placement: Placement
    fill: Fill = PLAIN_FILL
    stretch: Stretch | None = None  # only for a back end that `stretches`


@dataclass(frozen=True)
class Result:
    outputs: tuple[Array, ...]
    ran: Ran
    seconds: float = 0.0  # in the kernel, without builds and copies
    log: str = ""
    damage: tuple[str, ...] = ()  # writes outside the outputs
    untouched: tuple[Array, ...] = ()  # for each output, the elements that still hold the fill
    dirty_lanes: bool = False  # an output's padding lanes are not zero
    # An engine says that it left the precision aside. That is a skip, unless the result is wrong.
    ignored: str | None = None
    types: tuple[str, ...] = ()  # of the outputs, where the kernel chose them


@dataclass(frozen=True, kw_only=True)
class Backend:
    """A way to run a case. Make one with `backend`."""

    name: str
    isolate: bool = True
    timeout: float = 30.0
    # It is our own code, which may run in any process.
    built_in: ClassVar[bool] = False
    # The kernel works in buffers that we allocate, poison and guard.
    guarded: ClassVar[bool] = False
    # A read just before a buffer is looked for too, which takes one more run.
    guards_starts: ClassVar[bool] = False
    shares_heap: ClassVar[bool] = False  # a run can damage the heap, and so crash a later one
    # It came from a saved file, and only names what ran then.
    is_record: ClassVar[bool] = False
    # The suffix of the model files that it runs whole, if it is an engine.
    loads: ClassVar[str | None] = None
    choices: ClassVar[Mapping[str, Collection[str]]] = {}  # for its settings that take a name

    def execute(self, job: Job) -> Result:
        """Run here, in this process. Raises Unsupported or Crashed."""
        raise NotImplementedError

    def run_whole(
        self, graph: str, weights: str, options: Options, fed: Blobs, names: Sequence[str]
    ) -> Blobs:
        """The named outputs for each sample, from a model's text and the path of its weights."""
        raise NotImplementedError

    def widest_pack(self) -> int:
        """How it packs a whole model, unless it is told otherwise."""
        return 1

    def device_name(self) -> str:
        """Where it runs, with any driver's or engine's version. Ask where the back end runs."""
        return "python"

    def declares(self, case: Case, precision: Precision) -> Precision:
        """The user's precision, with whatever else this back end is known to do."""
        if self.built_in:  # our kernels keep everything in the format of their arithmetic
            return replace(precision, intermediates=precision.arithmetic.name)
        return precision

    def packed(self, case: Case) -> "Backend":
        """For the many runs of one check: the user's code as it is now, pickled once."""
        return self

    def prepared(self, job: Job) -> tuple["Backend", Job]:
        """What is sent to where it runs."""
        return self, job

    def takes_views(self) -> bool:
        return False

    def stretches(self, case: Case) -> bool:
        return False

    def functions(self) -> tuple[Any, ...]:
        """The user's code that it holds, which must reach the worker as it is now."""
        return ()

    def advice(self, placement: Placement, passes: Callable[..., bool]) -> tuple[str, ...]:
        """For a run that failed: signs that the kernel was not meant for it. `passes` tries options."""
        return ()

    def source(self) -> str:
        """How a replay line names it."""
        return f'"{self.name}"'

    @property
    def __name__(self) -> str:
        """What pytest puts in a test's id."""
        return self.name

    def ran(self, job: Job) -> Ran:
        placement = job.placement
        if placement.precision.format.bits > 32 and not (
            self.built_in and self.name == "reference"
        ):
            raise Unsupported("only the reference computes in fp64")
        return Ran(
            self.name, self.device_name(), placement.pack, placement.name, placement.rounding
        )


def variable_name(*kernels: Any) -> str:
    """What the notebook or script calls one of these, for a line that can be pasted there."""
    return literals.variable_name(*kernels) or "report.backend"
