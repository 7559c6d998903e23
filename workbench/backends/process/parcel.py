"""A user's function on its way to the worker, which keeps it: its state and its builds last between runs."""

import pickle
import sys
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from typing import Any

from workbench.backends.process.pickling import pickled
from workbench.backends.process.worker import WORKER
from workbench.errors import Crashed, WorkbenchError

# They decide which arithmetic PyTorch's kernels use.
_TORCH_SETTINGS = (
    ("cuda", "matmul", "fp32_precision"),
    ("cudnn", "conv", "fp32_precision"),
    ("cuda", "matmul", "allow_fp16_accumulation"),
    ("cudnn", "deterministic"),
    ("cudnn", "enabled"),
)


@dataclass(frozen=True)
class Parcel:
    message: bytes
    torch_settings: tuple[Any, ...]

    @staticmethod
    def of(function: Any, arguments: Any, timeout: float) -> "Parcel | None":
        """None if it cannot be pickled, or cannot be loaded there."""
        torch = sys.modules.get("torch")
        if torch and (torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")):
            return None
        try:
            message, _ = pickled(function, *_parts(function)), pickled(arguments)
        except WorkbenchError:
            return None
        settings = tuple(getattr(_owner(path), path[-1], None) for path in _TORCH_SETTINGS if torch)
        return Parcel(message, settings) if _arrives(message, timeout) else None

    def opened(self) -> Any:
        function = _loaded(self.message)
        if "torch" in sys.modules:
            for path, value in zip(_TORCH_SETTINGS, self.torch_settings, strict=False):
                if value != getattr(_owner(path), path[-1], None):
                    setattr(_owner(path), path[-1], value)
        return function


def _owner(path: tuple[str, ...]) -> Any:
    return reduce(lambda x, name: getattr(x, name, None), path[:-1], sys.modules["torch"].backends)


def _parts(function: Any) -> list[Any]:
    """It, and the function that it wraps."""
    inner = getattr(function, "func", None) or getattr(function, "forward", None)
    return [function, *(_parts(inner) if inner else ())]


@lru_cache(maxsize=2)
def _loaded(message: bytes) -> Any:
    return pickle.loads(message)


def _can_load(message: bytes) -> bool:
    try:
        return callable(_loaded(message))
    except Exception:
        return False


@lru_cache(maxsize=2)
def _arrives(message: bytes, timeout: float) -> bool:
    try:
        return WORKER.call(pickled(partial(_can_load, message)), timeout)[0]
    except Crashed:
        return False
