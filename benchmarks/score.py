"""Score the workbench and ncnn's epsilon on the fault catalogue, and count false alarms."""

import itertools
import sys
from collections import Counter

import workbench as wb
from benchmarks import correct
from benchmarks.faults import FAULTS, PRECISIONS
from workbench.progress import progress_bar
from workbench.testcases.data import GENERATORS


def score_faults(faults):
    tally = {precision: Counter() for precision in PRECISIONS}
    with progress_bar(len(faults), "faults") as bar:
        for fault in faults:
            kernel = fault.kernel()
            for precision in fault.precisions:
                report = fault.check(kernel, precision)
                kind = report.findings[0].kind if report.findings else None
                caught = report.verdict in fault.verdicts
                tally[precision].update(
                    faults=1,
                    caught=caught,
                    named=caught and kind == fault.kind,
                    epsilon=fault.check(kernel, precision, rule="ncnn").failed,
                )
                if not caught or kind != fault.kind:
                    print(f"  {fault.name} ({fault.kind}), {precision}: {report.verdict}, {kind}")
            bar.update()
    return tally


def false_alarms():
    """The verdicts on correct implementations, and the reports that failed."""
    kernels = [
        wb.backend(correct.implementation(order, fused), isolate=False)
        for order, fused in itertools.product(correct.ORDERS, (False, True))
    ]
    cases = [case.replace(data=data) for case in correct.cases() for data in GENERATORS]
    sweep = wb.sweep(cases, kernels, precision=PRECISIONS)
    return Counter(report.verdict for report in sweep), sweep.failures


def main():
    tally = score_faults(FAULTS)
    tally["all"] = sum(tally.values(), Counter())
    print(f"\n{len(FAULTS)} faulty kernels\n")
    print(
        "| Precision | Runs | Caught | Right kind first | Caught by ncnn's epsilon |\n|---|---|---|---|---|"
    )
    for precision, counts in tally.items():
        shares = (
            f"{counts[k]} ({counts[k] / counts['faults']:.1%})"
            for k in ("caught", "named", "epsilon")
        )
        print(f"| {precision} | {counts['faults']} | {' | '.join(shares)} |")
    verdicts, failures = false_alarms()
    print(
        f"\nCorrect implementations: {verdicts.total()} runs, {dict(verdicts)}",
        *failures[:10],
        sep="\n",
    )
    total = tally["all"]
    return (
        total["caught"] < 0.98 * total["faults"]
        or total["named"] < 0.9 * total["faults"]
        or bool(failures)
    )


if __name__ == "__main__":
    sys.exit(main())
