"""An interrupt stops the caller, loses no finished cell, and never looks like a pass."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from IPython.core.interactiveshell import InteractiveShell

import workbench as wb
from workbench.backends.builtin.reference import Reference
from workbench.cli import main
from workbench.interrupts import held

CASE = wb.case("TanH", (8, 3, 5))


def interrupted_at_8(error=0):
    def kernel(case, options):
        if options.pack == 8:
            raise KeyboardInterrupt
        return np.tanh(case.inputs[0]) + error

    return wb.backend(kernel, isolate=False)


def unfinished(error=0):
    with pytest.raises(KeyboardInterrupt, match="2 of 4 cells"):
        wb.sweep(CASE, interrupted_at_8(error), pack=[1, 4, 8, 16])
    return wb.interrupted_sweep()


def test_the_finished_cells_stay_reachable():
    sweep = unfinished()
    assert ([each.verdict for each in sweep], sweep.unfinished) == (["pass", "pass"], 2)
    assert "Interrupted" in str(sweep) and len(sweep.to_frame()) == 2
    assert len(unfinished(error=1).failures) == 2


def test_an_unfinished_sweep_never_says_that_all_is_well(tmp_path):
    wb.save(unfinished(), tmp_path / "part.wb")
    for sweep in (unfinished(), wb.load(tmp_path / "part.wb")):
        assert "Interrupted" in sweep.problem()
        for name in ("failures", "verdict"):
            with pytest.raises(wb.WorkbenchError, match="2 never ran"):
                getattr(sweep, name)


@pytest.mark.parametrize("call", ["sweep", "assert_layer", "check"])
def test_a_cell_stops_with_one_line(call, capsys):
    shell = InteractiveShell(user_ns={"wb": wb, "case": CASE, "kernel": interrupted_at_8()})
    shell.run_cell(f"wb.{call}(case, kernel, pack=8)\nwent_on = True")
    assert capsys.readouterr().out == "Interrupted.\n" and "went_on" not in shell.user_ns


def test_the_command_prints_what_had_finished(monkeypatch, capsys):
    execute = Reference.execute
    monkeypatch.setattr(
        Reference,
        "execute",
        lambda self, job: execute(self, job) if job.options.pack == 1 else interrupt(),
    )
    command = "sweep ReLU --shape 8 --backend reference --pack 1 4 --precision fp32 --json"
    assert main(command.split()) == 130
    printed = json.loads(capsys.readouterr().out)
    assert (printed["verdict"], len(printed["cells"])) == ("unfinished", 1)


def interrupt():
    raise KeyboardInterrupt


def test_a_compilers_callback_cannot_swallow_an_interrupt():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), held():
            ctypes.CFUNCTYPE(None)(lambda: signal.raise_signal(signal.SIGINT))()
    finally:
        signal.signal(signal.SIGINT, before)


SCRIPT = """
import signal, workbench as wb
from workbench.sweeps import scheduling
signal.signal(signal.SIGINT, signal.default_int_handler)
scheduling._cores = lambda: 2
case = wb.case("Convolution", (16, 9, 7), num_output=16, kernel_w=3)
cases = [case.replace(seed=seed) for seed in range(3000)]
mine = wb.opencl_kernel(wb.kernel_source(case))
backend = {backend}
try:
    print("started", flush=True)
    wb.sweep(cases, backend, pack={packs}, precision=["fp32", "bf16s"])
except KeyboardInterrupt:
    print(sum(each.failed for each in wb.interrupted_sweep()), wb.check(case, backend).verdict)
"""


@pytest.mark.full
@pytest.mark.parametrize("seconds", [0.2, 0.7, 1.3, 2.1, 4])
@pytest.mark.parametrize(
    ("backend", "packs"),
    [('"reference"', 1), ('"numba"', 4), ('"opencl"', [1, 4]), ("mine", [1, 4])],
)
def test_an_interrupt_is_quiet_at_any_moment(opencl, backend, packs, seconds, tmp_path):
    """To the whole group, as Jupyter and terminals send it: amid builds, and as workers start."""
    caches = {"NUMBA_CACHE_DIR": str(tmp_path), "POCL_CACHE_DIR": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT.format(backend=backend, packs=packs)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | caches,
        start_new_session=True,
    ) as process:
        process.stdout.readline()
        time.sleep(seconds)
        children = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        assert process.communicate(timeout=120) == ("0 pass\n", "")
    alive = psutil.wait_procs(children, 5)[1]
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []
