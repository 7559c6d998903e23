"""Which source files are the user's, and which are ours."""

import site
import sysconfig
from pathlib import Path
from typing import Any

_INSTALLED = (
    sysconfig.get_path("stdlib"),
    site.getusersitepackages(),
    *site.getsitepackages(),
)


def is_users(file: Any) -> bool:
    return isinstance(file, str) and not file.startswith(_INSTALLED) and not is_ours(file)


def is_ours(filename: str) -> bool:
    return Path(filename).is_relative_to(Path(__file__).parent)
