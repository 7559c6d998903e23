"""Files that hold their tensors' types and shapes: numpy's, safetensors and PyTorch's."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import safe_open

from workbench.errors import WorkbenchError, is_out_of_memory, known_names, require
from workbench.files.paths import check_size
from workbench.numerics.arrays import MAX_ELEMENTS, Array, checked_shape

_MAX_BYTES = 8 * MAX_ELEMENTS + 2**16  # of one array
_MOST_LISTED = 12

Choice = Callable[[Collection[str]], str]


def read_npy(path: Path) -> Array:
    check_size(path, _MAX_BYTES)
    # Mapped, so that a header's claim is held against the file's size before memory is taken.
    with _reading(".npy file of numbers"), np.errstate(all="ignore"):
        return np.lib.format.open_memmap(path, "r")


def read_archive(path: Path, kind: str, key: str | None, usual_key: str | None) -> Array:
    """The tensor at `key`. Without one, the only tensor, or else the one at `usual_key`."""

    def choose(keys: Collection[str]) -> str:
        require(keys, "it holds no tensor.")
        wanted = key if key is not None else next(iter(keys)) if len(keys) == 1 else usual_key
        if wanted in keys:
            return str(wanted)
        if key is not None and len(keys) <= _MOST_LISTED:
            known_names("key", [key], keys)
        listed = ", ".join(map(repr, list(keys)[:_MOST_LISTED]))
        raise WorkbenchError(
            f"it holds {len(keys):,} tensors{'' if wanted is None else f', none named {wanted!r}'}:"
            f" {listed}{', ...' * (len(keys) > _MOST_LISTED)}. Choose one with key= or --key."
        )

    check_size(path)
    with _reading(f"{kind} file of numbers"):
        return ARCHIVES[kind](path, choose)


@contextmanager
def _reading(kind: str) -> Iterator[None]:
    """These libraries raise many kinds of exception for a bad file."""
    try:
        yield
    except (WorkbenchError, PermissionError):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise WorkbenchError(
            f"it is not a whole {kind}: it is truncated, or its header is wrong ({error!s:.200})."
        ) from None


def _npz(path: Path, choose: Choice) -> Array:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        key = choose(archive.files)
        assert archive.zip
        size = archive.zip.getinfo(f"{key}.npy").file_size
        require(size <= _MAX_BYTES, f"{key!r} unpacks to over the limit of {_MAX_BYTES:,} bytes.")
        return archive[key]


def _safetensors(path: Path, choose: Choice) -> Array:
    with safe_open(path, "numpy") as archive:
        key = choose(archive.keys())
        stored = archive.get_slice(key)
        checked_shape(repr(key), stored.get_shape() or (1,))
        require(
            not stored.get_dtype().startswith(("F8", "F6", "F4")),
            f"{key!r} has the type {stored.get_dtype()}. Save it as float16 or wider.",
        )
        return archive.get_tensor(key)


def _pytorch(path: Path, choose: Choice) -> Array:
    try:
        import torch
    except ImportError as error:
        raise WorkbenchError(f"reading it needs PyTorch ({error}).") from None

    def named(value: Any, *keys: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, torch.Tensor):
            yield ".".join(map(str, keys)), value
        elif isinstance(value, Mapping | list | tuple):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from named(item, *keys, key)

    try:
        loaded = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        # PyTorch's own message advises loading the file as code.
        require(
            "weights_only" not in str(error),
            "it is damaged, or holds more than tensors, such as a module or a numpy array, and"
            " loading those could run code. Save a tensor or a state_dict with torch.save.",
        )
        raise
    tensors = dict(named(loaded))
    tensor = tensors[choose(tensors)].detach()
    checked_shape("the tensor", tensor.shape or (1,))
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    is_narrow = tensor.is_floating_point() and tensor.element_size() == 1
    return (tensor.float() if is_narrow else tensor).numpy(force=True)


ARCHIVES: dict[str, Callable[[Path, Choice], Array]] = {
    ".npz": _npz,
    ".safetensors": _safetensors,
    **dict.fromkeys((".pt", ".pth", ".ckpt"), _pytorch),
}
