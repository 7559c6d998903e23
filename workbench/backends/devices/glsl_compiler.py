"""From GLSL to SPIR-V, with glslang."""

import re
import shutil
import tempfile
from pathlib import Path

from workbench.backends.devices.c_compiler import run
from workbench.backends.devices.device import DID_NOT_BUILD, Source
from workbench.errors import Crashed, Unsupported

_VERSION = re.compile(r"^[ \t]*#[ \t]*version\b.*", re.MULTILINE)


def spirv(source: Source, preamble: str, ending: str) -> bytes:
    """`preamble` goes after the #version line, which must come first."""
    program = shutil.which("glslangValidator") or shutil.which("glslang")
    if program is None:
        raise Unsupported(
            "glslang is not installed. On Debian or Ubuntu: `apt install glslang-tools`."
        )
    version = _VERSION.search(source.text)
    first = version[0] if version else "#version 450"
    # glslang's log numbers its sources: the preamble is 1, and the user's text 0.
    own = _VERSION.sub("", source.text, count=1)
    lines = [first, "#line 1 1", preamble, "#line 1 0", own, "", ending, ""]
    with tempfile.TemporaryDirectory(prefix="workbench-") as folder:
        text, result = Path(folder, "kernel.comp"), Path(folder, "kernel.spv")
        text.write_text("\n".join(lines), "utf-8")
        command = [program, "-V", "--target-env", "vulkan1.1", *source.flags]
        done = run([*command, "-o", str(result), str(text)])
        if not done.returncode and result.exists():
            return result.read_bytes()
    log = (done.stdout + done.stderr).replace(f"{text}\n", "").partition("\n\n\n")[0].strip()
    places = {str(text): source.file, "0": source.file, "1": "preamble"}
    log = re.sub(r"(?<=: )(\S+)(?=:\d+:)", lambda match: places.get(match[1], match[1]), log)
    raise Crashed(DID_NOT_BUILD, log.replace("shader_main", "main"))
