"""Loading pyopencl, and listing the devices that its drivers offer."""

import atexit
import os
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from workbench.errors import Unsupported
from workbench.interrupts import held

HOW_TO_GET_ONE = (
    "Install your GPU's driver, or PoCL for the CPU: `conda install -c conda-forge pocl-cpu`,"
    " or `pip install 'pyopencl[pocl]'` on Linux x86-64."
)


@cache
def pyopencl() -> Any:
    # Otherwise PoCL compiles again for every work-group size.
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
    # Its caches save us nothing, and fail where the home folder is read-only or damaged.
    os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
    _give_pocl_a_cache()
    try:
        import pyopencl
    except Exception as error:
        raise Unsupported(f"pyopencl did not load ({error}). {HOW_TO_GET_ONE}") from error
    return pyopencl


def _give_pocl_a_cache() -> None:
    """Without a folder to write to, it offers no device."""
    caches = os.environ.get("XDG_CACHE_HOME") or Path(os.environ.get("HOME", "/tmp"), ".cache")
    usual = Path(os.environ.get("POCL_CACHE_DIR") or Path(caches, "pocl", "kcache"))
    try:
        usual.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=usual, buffering=0) as file:
            file.write(b"The disk may be full.")
    except OSError:
        with suppress(OSError):
            folder = os.environ["POCL_CACHE_DIR"] = tempfile.mkdtemp(prefix="workbench-pocl-")
            atexit.register(shutil.rmtree, folder, ignore_errors=True)


@cache
@held()  # the driver's threads start here, and an interrupt must not kill the linker that they run
def all_devices() -> dict[str, Any]:
    """By name, GPUs first. Oclgrind is a simulator, so it comes last."""
    cl, found = pyopencl(), []
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return {}
    for platform in platforms:
        try:
            found += platform.get_devices()
        except cl.Error:  # a driver whose hardware is absent
            continue
    found.sort(key=lambda d: ("Oclgrind" in d.name, not d.type & cl.device_type.GPU))
    named: dict[str, Any] = {}
    for device in found:
        name = f"{device.name.strip()} ({device.platform.name.strip()})"
        named[f"{name} #{len(named)}" if name in named else name] = device
    return named
