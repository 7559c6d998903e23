"""Measure each piece of work beside its peer: `python -m benchmarks [module ...]`."""

import importlib
import sys

MODULES = ("cpu", "real_sizes", "sweeps", "explorer", "trace", "gpu")

if __name__ == "__main__":
    chosen = sys.argv[1:] or (*MODULES, "growth")
    print("| Work | Peer | Ours | Peer's | Peer ÷ ours | Aim |\n|---|---|---|---|---|---|")
    for name in (name for name in chosen if name != "growth"):
        for work, peer, ours, theirs, aim in importlib.import_module(
            f"benchmarks.{name}"
        ).measurements():
            ratio = f"{theirs / ours:.2f}" + (" (short)" if theirs / ours < aim else "")
            print(
                f"| {work} | {peer} | {ours * 1e3:.4g} ms | {theirs * 1e3:.4g} ms | {ratio} | {aim:.2g} |",
                flush=True,
            )
    if "growth" in chosen:
        importlib.import_module("benchmarks.growth").main()
