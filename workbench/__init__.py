"""The kernel workbench: is it rounding or a bug, where is it, and what do I change?"""

import inspect

from workbench.backends.builtin.sources import kernel_source
from workbench.backends.choose import backend, devices
from workbench.backends.devices.device_mat import DeviceMat
from workbench.backends.user.c_kernel import c_kernel
from workbench.backends.user.cuda_kernel import cuda_kernel
from workbench.backends.user.glsl_kernel import glsl_kernel
from workbench.backends.user.numba_kernel import numba_kernel
from workbench.backends.user.opencl_kernel import opencl_kernel
from workbench.entry import entry_point
from workbench.errors import KernelError, WorkbenchError
from workbench.files.ncnn_param import case_from_param
from workbench.files.tensor_file import read_tensor
from workbench.layers.modes import elemwise_modes
from workbench.layers.registry import layer_names
from workbench.magics import load_ipython_extension
from workbench.models.diffing.diff import diff
from workbench.models.load import load_model
from workbench.models.plan import save_model
from workbench.models.planning.planner import plan
from workbench.models.run import run_model
from workbench.models.tracing import trace
from workbench.numerics.catalog import round_to
from workbench.numerics.precision import Precision
from workbench.options import Options
from workbench.references.gradient import gradient
from workbench.store import load, save
from workbench.sweeps.shrink import shrink
from workbench.sweeps.sweep import assert_layer, interrupted_sweep, sweep
from workbench.tensors.convert import convert_layout
from workbench.tensors.mat import Mat
from workbench.testcases.case import cases
from workbench.testcases.make import case
from workbench.testcases.spec import tensor
from workbench.verdict.assertion import assert_matches
from workbench.verdict.check import check, run
from workbench.verdict.judge import judge
from workbench.verdict.rules import compare
from workbench.views.explorer import explore
from workbench.views.heatmap import heatmap
from workbench.views.saved_page import save_page

__all__ = [
    "DeviceMat",
    "KernelError",
    "Mat",
    "Options",
    "Precision",
    "WorkbenchError",
    "assert_layer",
    "assert_matches",
    "backend",
    "c_kernel",
    "case",
    "case_from_param",
    "cases",
    "check",
    "compare",
    "convert_layout",
    "cuda_kernel",
    "devices",
    "diff",
    "elemwise_modes",
    "explore",
    "glsl_kernel",
    "gradient",
    "heatmap",
    "interrupted_sweep",
    "judge",
    "kernel_source",
    "layer_names",
    "load",
    "load_ipython_extension",
    "load_model",
    "numba_kernel",
    "opencl_kernel",
    "plan",
    "read_tensor",
    "round_to",
    "run",
    "run_model",
    "save",
    "save_model",
    "save_page",
    "shrink",
    "sweep",
    "tensor",
    "trace",
]

for _name in __all__:
    if inspect.isfunction(globals()[_name]):
        globals()[_name] = entry_point(globals()[_name], __name__)


def __dir__() -> list[str]:
    """So that completion offers the public names, and not the modules behind them."""
    return __all__
