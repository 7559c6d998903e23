"""Score checks against a user's own reference, beside the two tolerances that people use today."""

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

import workbench as wb
from benchmarks import kernelbench
from tests.references import reported, torch_jobs

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
STORAGE = {"fp32": torch.float32, "fp16s": torch.float16, "bf16s": torch.bfloat16}


def scored(title, case, kernel, inputs, kinds=()):
    """The peers compare with the float64 reference, rounded to the kernel's type, on the same inputs."""
    report = wb.check(case, wb.backend(kernel, isolate=False))
    actual = torch.as_tensor(kernel(*inputs)).detach().cpu().reshape(report.expected[0].shape)
    if actual.is_floating_point():
        actual = actual.to(getattr(torch, case.dtype))
    expected = torch.as_tensor(report.expected[0]).to(actual.dtype)
    counts = Counter({report.verdict: 1, "runs": 1, "assert_close": 1})
    with suppress(AssertionError):
        torch.testing.assert_close(actual, expected)
        counts["assert_close"] = 0
    counts["allclose"] = int(not torch.allclose(actual, expected, rtol=1e-2, atol=1e-2))
    counts["named"] = int(bool(report.findings) and report.findings[0].kind in kinds)
    return title, counts, report


def reported_runs() -> Iterator:
    for fault in reported.CASES:
        dtype, rng = str(STORAGE[fault.precision])[6:], np.random.default_rng(0)
        inputs = [wb.round_to(rng.standard_normal(s), dtype).astype(dtype) for s in fault.shapes]
        case = wb.case(fault.reference, *inputs)
        for title, f in (("faulty", fault.faulty), ("mended", fault.mended)):
            kernel = lambda *xs, f=f: f(*(np.array(x, np.float32) for x in xs))  # noqa: E731
            yield (
                fault.name,
                *scored(f"Reported faults, {title}", case, kernel, inputs, fault.kinds),
            )


def torch_runs(names=torch_jobs.JOBS, dtypes=DTYPES) -> Iterator:
    groups = {"ok": "correct", "weak": "weaker arithmetic", "BAD": "faulty"}
    for name in names:
        reference, shapes, kernels = torch_jobs.JOBS[name]
        for dtype in dtypes:
            torch.manual_seed(0)
            inputs = [torch.randn(shape, device=torch_jobs.DEV).to(dtype) for shape in shapes]
            case = wb.case(reference, *inputs)
            for label, kernel in kernels.items():
                if torch_jobs.applies(label, kernel, inputs):
                    title = f"PyTorch on {torch_jobs.DEV}, {groups[label.split()[0]]}"
                    yield f"{name}, {label}, {dtype}", *scored(title, case, kernel, inputs)


def kernelbench_runs(folder: Path) -> Iterator:
    for path in sorted(folder.glob("*.py")):
        module, given = kernelbench.reduced(path)
        for dtype in (torch.float32, torch.bfloat16):
            module = module.to(dtype)
            inputs = [
                x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for x in given
            ]
            try:
                right = module(*inputs)
            except NotImplementedError:  # PyTorch has no such kernel for the CPU
                continue
            case, title = wb.case(module, *inputs), f"KernelBench {folder.name}, {str(dtype)[6:]}"
            yield path.stem, *scored(f"{title}, correct", case, module, inputs)
            for slip, kernel in kernelbench.slips(module):
                if not torch.equal(kernel(*inputs), right):
                    yield f"{path.stem}, {slip}", *scored(f"{title}, faulty", case, kernel, inputs)


def table(runs) -> dict[str, Counter]:
    tally = defaultdict(Counter)
    for name, title, counts, report in runs:
        tally[title].update(counts)
        if report.verdict != ("fail" if title.endswith("faulty") else "pass"):
            print(f"  {title}: {name}: {report.verdict}", *report.findings[:1], flush=True)
    print(
        "\n| Kernels | Runs | pass | warn | fail | `assert_close` rejects | `allclose` at 1e-2 rejects |"
    )
    print("|---|---|---|---|---|---|---|")
    for title, counts in tally.items():
        columns = ("runs", "pass", "warn", "fail", "assert_close", "allclose")
        print(f"| {title} | {' | '.join(str(counts[each]) for each in columns)} |")
    return tally


def main() -> bool:
    """True if a figure falls short."""
    tally = table(reported_runs()) | table(torch_runs())
    faulty = tally.pop("Reported faults, faulty")
    print(f"\nReported faults with the right kind first: {faulty['named']} of {faulty['runs']}")
    is_short = faulty["pass"] > 1 or faulty["named"] < 0.7 * faulty["runs"]
    if checkout := os.environ.get("KERNELBENCH"):
        tally |= table(kernelbench_runs(Path(checkout) / "KernelBench" / "level1"))
    else:
        print("Set KERNELBENCH to a checkout of KernelBench at v0 to score its modules too.")
    for title, counts in tally.items():
        least = counts["runs"] * (0.95 if title.startswith("KernelBench") else 1)
        if title.endswith("faulty"):
            is_short |= counts["fail"] < least
        else:
            is_short |= (
                counts["fail"] > 0 or counts["warn" if "weaker" in title else "pass"] < least
            )
    return is_short


if __name__ == "__main__":
    sys.exit(main())
