"""The notebooks as tests, and the package as a stranger installs it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.full
def test_a_changed_kernel_fails_the_tour(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__", "kernels", "notebooks")
    shutil.copytree(ROOT / "workbench", tmp_path / "workbench", ignore=ignored)
    shutil.copytree(ROOT / "kernels", tmp_path / "workbench" / "kernels", ignore=ignored)
    shutil.copy(ROOT / "notebooks" / "01_tour.ipynb", tmp_path)
    kernel = tmp_path / "workbench" / "kernels" / "cpu" / "convolution.py"
    kernel.write_text(kernel.read_text().replace("activate(total,", "activate(total * 1.05,"))
    command = [sys.executable, "-m", "pytest", "--nbval", "-x", "01_tour.ipynb"]
    done = subprocess.run(
        command,
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert "Cell outputs differ" in done.stdout and "FAIL" in done.stdout


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job_runs_from_a_clean_install(source, tmp_path):
    def run(program, *arguments):
        clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [tmp_path / "env" / "bin" / program, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=clean, capture_output=True, text=True)

    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("pip", "wheel", "--no-deps", package).check_returncode()
        (package,) = tmp_path.glob("*.whl")
    run("pip", "install", package).check_returncode()
    assert run("workbench", "demo").returncode == 0
    assert run("workbench", "notebooks", "mine").stdout.count(".ipynb") == len(
        list(ROOT.glob("notebooks/*.ipynb"))
    )
    assert (tmp_path / "mine" / "manual" / "images" / "layout.png").exists()
    assert "pip install" in run("workbench", "sweep", "ReLU", "--backend", "ncnn").stdout
    assert run("python", "-c", "import kernels").returncode
