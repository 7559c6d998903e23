"""Score the workbench and ncnn's epsilon on the fault catalogue, and count false alarms."""

import itertools
import sys
from collections import Counter
from importlib.util import find_spec

import workbench as wb
from benchmarks import correct
from benchmarks.faults import FAULTS, PRECISIONS
from benchmarks.value_faults import VALUE_FAULTS
from workbench.progress import progress_bar
from workbench.testcases.data import GENERATORS

CATALOGUES = {"edits of the built-in kernels": FAULTS, "faults that need other data": VALUE_FAULTS}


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
    return tally | {"all": sum(tally.values(), Counter())}


def correct_runs():
    """The reports on correct implementations."""
    kernels = [
        wb.backend(correct.implementation(order, fused), isolate=False)
        for order, fused in itertools.product(correct.ORDERS, (False, True))
    ]
    for case, data in itertools.product(correct.cases(), GENERATORS):
        yield from wb.sweep(case.replace(data=data), kernels, precision=PRECISIONS, memory=None)


def main():
    is_short = False
    for title, faults in CATALOGUES.items():
        tally = score_faults(faults)
        print(f"\n{len(faults)} {title}\n")
        print("| Precision | Runs | Caught | Right kind first | Caught by ncnn's epsilon |")
        print("|---|---|---|---|---|")
        for precision, counts in tally.items():
            shares = (
                f"{counts[k]} ({counts[k] / counts['faults']:.1%})"
                for k in ("caught", "named", "epsilon")
            )
            print(f"| {precision} | {counts['faults']} | {' | '.join(shares)} |")
        total = tally["all"]
        is_short |= total["caught"] < total["faults"] or total["named"] < 0.97 * total["faults"]
    verdicts = Counter()
    for report in correct_runs():
        verdicts[report.verdict] += 1
        if report.failed:
            print(report)
    print(f"\nCorrect implementations: {verdicts.total()} runs, {dict(verdicts)}")
    alarms = verdicts.total() - verdicts["pass"]
    if find_spec("torch"):
        from benchmarks import own_references

        is_short |= own_references.main()
    else:
        print("Install PyTorch to score checks against a user's own reference too.")
    return is_short or alarms > verdicts["warn"] or alarms >= 0.02 * verdicts.total()


if __name__ == "__main__":
    sys.exit(main())
