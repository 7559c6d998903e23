"""Where the rounded side of a trace comes from: emulation, or a back end's kernels."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace

from workbench.backends.base import Backend
from workbench.errors import KernelError
from workbench.models.graph import Node, Outputs
from workbench.models.quantization import Quantization, Quantizer
from workbench.models.steps import EXACT, emulated, for_kernels, nothing_ran, runner, step
from workbench.models.trace import VERDICTS
from workbench.numerics.formats import FORMATS
from workbench.options import Options
from workbench.reports.report import Report
from workbench.testcases.case import Case
from workbench.verdict.check import check


@dataclass(frozen=True)
class Seen:
    outputs: Outputs
    verdict: str = ""
    finding: str = ""
    report: Report | None = None


def judged(outputs: Outputs, reports: list[Report]) -> Seen:
    if not reports:
        return Seen(outputs)
    report = max(reports, key=lambda each: VERDICTS.index(each.verdict))
    return Seen(outputs, report.verdict, str(report.findings[0]) if report.findings else "", report)


class Device:
    """Emulation, which needs no verdicts."""

    name = "reference"
    can_rerun = True  # a layer in fp32, to get past an overflow

    def own(self, node: Node, operands: Outputs, options: Options) -> Outputs:
        """The layer's outputs on clean inputs."""
        return step(node, operands, options)

    def real(self, node: Node, operands: Outputs, options: Options) -> Seen:
        """Its outputs on what the earlier layers really gave."""
        return Seen(step(node, operands, options))

    def storing(self, options: Options) -> Options:
        """The options under which emulation holds the weights as `own` did."""
        return options

    def by_weights(self, node: Node, operands: Outputs) -> Outputs | None:
        """Its outputs if the weights alone were narrowed, unless the options say how they are."""
        return None

    def notes(self) -> tuple[str, ...]:
        return ()


class Quantized(Device):
    def __init__(self, quantization: Quantization, keep: Collection[str]) -> None:
        self._quantizer, self._keep = Quantizer(quantization), keep

    def own(self, node: Node, operands: Outputs, options: Options) -> Outputs:
        if node.name not in self._keep:
            node, operands = self._quantizer(node, operands)
        return step(node, operands, options)

    def real(self, node: Node, operands: Outputs, options: Options) -> Seen:
        return Seen(self.own(node, operands, options))

    def by_weights(self, node: Node, operands: Outputs) -> Outputs | None:
        if node.name in self._keep or not node.matrices:
            return None
        return step(self._quantizer.node(node), operands, EXACT)


class Kernels(Device):
    """A layer that the back end does not run gets that verdict, and is emulated so as to go on."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.name = backend, backend.name
        self._skips: Counter[str] = Counter()
        self._ran = False

    def storing(self, options: Options) -> Options:
        return replace(options, rounding=options.declared.rounding or "nearest")

    def own(self, node: Node, operands: Outputs, options: Options) -> Outputs:
        try:
            return step(node, operands, options, runner(self.backend))
        except KernelError:  # a check may still see outputs, such as those of a damaged run
            return self._checked(node, operands, options).outputs

    def _checked(self, node: Node, operands: Outputs, options: Options) -> Seen:
        reports = []

        def run_case(case: Case, options: Options) -> Outputs:
            reports.append(check(for_kernels(case), self.backend, **options.changed()))
            if not reports[-1].actual:
                return emulated(node, case, self.storing(options))
            dtype = case.record.output_dtype(case.params, case.dtype)
            return [y.astype("float32" if dtype in FORMATS else dtype) for y in reports[-1].actual]

        return judged(step(node, operands, options, run_case), reports)

    def real(self, node: Node, operands: Outputs, options: Options) -> Seen:
        seen = self._checked(node, operands, options)
        if seen.verdict == "skip":
            self._skips[seen.finding.removeprefix("skip: ")] += 1
        self._ran |= seen.verdict not in ("", "skip")
        return seen

    def notes(self) -> tuple[str, ...]:
        reasons = [reason for reason, _ in self._skips.most_common(3)]
        if not self._ran:
            raise nothing_ran(
                "skip",
                f"{self.name} ran no layer: {'; '.join(reasons) or 'the model has none of ours'}."
                ' backend="reference" emulates every precision.',
            )
        return (
            (f"{self._skips.total()} skipped and emulated: {'; '.join(reasons)}",)
            if reasons
            else ()
        )
