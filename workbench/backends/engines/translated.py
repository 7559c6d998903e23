"""What MNN and onnxruntime share: a case runs as a small network of the engine's operators."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, ClassVar

import numpy as np

from workbench.backends.base import Backend, Job, Ran, Result
from workbench.backends.engines.network import Fed, Network
from workbench.backends.engines.translations import moves, pointwise, sums, windows
from workbench.backends.engines.translations.composed import COMPOSED
from workbench.errors import Unsupported
from workbench.numerics.arrays import Array, Shape
from workbench.numerics.formats import FORMATS
from workbench.numerics.precision import Precision
from workbench.options import Options
from workbench.testcases.case import Case
from workbench.testcases.literals import literal

TRANSLATIONS = (
    moves.TRANSLATIONS | pointwise.TRANSLATIONS | sums.TRANSLATIONS | windows.TRANSLATIONS
)


def installed(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except Exception as error:
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == module
        state = "is not installed" if is_absent else f"did not load ({error})"
        raise Unsupported(f"{module} {state}: `pip install 'kernel-workbench[{extra}]'`") from error


@dataclass(frozen=True, kw_only=True)
class Translated(Backend):
    shares_heap: ClassVar[bool] = True
    switches: ClassVar[tuple[str, ...]]  # its own settings

    def operators(self) -> Container[str]:
        """Those that the engine has, under the translations' names."""
        raise NotImplementedError

    def run(self, job: Job, network: Network, names: Sequence[str], ran: Ran) -> Result:
        raise NotImplementedError

    def declares(self, case: Case, precision: Precision) -> Precision:
        stores = precision.intermediates or precision.format.name
        return replace(precision, intermediates=stores)

    def require_known(self, options: Options) -> None:
        if not options.pack_inputs or not options.cast_inputs:
            raise Unsupported(f"{self.name} packs and casts its own inputs")
        if options.declared.rounding not in (None, "nearest"):
            raise Unsupported(f"{self.name} has no setting for rounding")
        if options.declared.packed_only:
            raise Unsupported(f"{self.name} has no fp16p")

    def execute(self, job: Job) -> Result:
        case, placement, ran = job.case, job.placement, self.ran(job)
        self.require_known(job.options)
        if case.record.is_users or case.layer not in TRANSLATIONS:
            raise Unsupported(f"{self.name} has no layer {case.layer}")
        types = [layout.dtype for layout in (*placement.inputs, *placement.outputs)]
        held = {*types, *(w.dtype.name for w in case.weights.values())}
        stored = placement.precision.format.name
        if stored != "float32" and held - FORMATS.keys():
            raise Unsupported(f"{self.name} keeps the floats of an int8 layer in fp32")
        dtype = stored if held & FORMATS.keys() else types[0]
        network = Network(self.name, self.operators(), COMPOSED, dtype, case.output_shapes)
        inputs = [x.astype(each).view(Fed) for x, each in zip(case.inputs, types, strict=False)]
        with np.errstate(all="ignore"):
            names = TRANSLATIONS[case.layer](network, case.params, *inputs, **case.weights)
        result = self.run(job, network, [names] if isinstance(names, str) else names, ran)
        outputs = zip(result.outputs, case.output_shapes, types[len(inputs) :], strict=True)
        return replace(result, outputs=tuple(_as_the_layers(*each) for each in outputs))

    def source(self) -> str:
        usual = type(self)()  # type: ignore[call-arg]
        changed = (name for name in self.switches if getattr(self, name) != getattr(usual, name))
        settings = "".join(f", {name}={literal(getattr(self, name))}" for name in changed)
        return f'wb.backend("{self.name}"{settings})' if settings else f'"{self.name}"'


def _as_the_layers(y: Array, shape: Shape, dtype: str) -> Array:
    """A shape that differs by more than axes of length 1 is the engine's fault, and stays."""
    fits = y.squeeze().shape == tuple(n for n in shape if n > 1)
    return (y.reshape(shape) if fits else y).astype("float32" if dtype in FORMATS else dtype)
