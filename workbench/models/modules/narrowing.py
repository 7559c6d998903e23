"""A module as `.half()` or `.bfloat16()` leaves it, but with some submodules in float32."""

import zlib
from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np
import torch

from workbench.errors import require
from workbench.models.modules.calls import array, copied, is_real, mapped, name_of, submodules
from workbench.models.quantization import Quantization
from workbench.numerics.arrays import Array
from workbench.numerics.precision import Precision
from workbench.options import Options

# A kept submodule's output carries its unrounded self, for the next submodule if that is kept too.
_UNROUNDED = "_workbench_unrounded"


def dtype_for(options: Options) -> torch.dtype:
    declared = options.declared
    require(
        declared == Precision(storage=declared.format.name) and declared.format.bits <= 32,
        f"A module really runs, and PyTorch has no {declared}: it sums in float32 and rounds to"
        ' nearest. Use "fp16s", "bf16s" or "fp32".',
    )
    return getattr(torch, declared.storage)


def own_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    every = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    return {name: w for name, w in every if is_real(w)}


def hold(module: torch.nn.Module, name: str, values: torch.Tensor) -> None:
    """For this submodule alone, though the weight may be tied to another's."""
    is_parameter = isinstance(getattr(module, name), torch.nn.Parameter)
    setattr(module, name, torch.nn.Parameter(values, False) if is_parameter else values)


def matrices(part: torch.nn.Module) -> dict[str, int]:
    """The weights that it multiplies its input by, each with its axis of outputs."""
    if isinstance(part, torch.nn.MultiheadAttention):
        return {key: 0 for key, w in own_tensors(part).items() if key.endswith("proj_weight")}
    if isinstance(part, torch.nn.modules.conv._ConvNd):
        axis = int(part.transposed)
    elif isinstance(part, torch.nn.Linear) or type(part).__name__ == "Conv1D":  # GPT-2's Linear
        axis = int(not isinstance(part, torch.nn.Linear))
    else:
        return {}
    return {"weight": axis} if "weight" in own_tensors(part) else {}


def input_channels(part: torch.nn.Module) -> int:
    return -1 - len(part.kernel_size) if isinstance(part, torch.nn.modules.conv._ConvNd) else -1


def _like(x: torch.Tensor, values: Array) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(values)).to(x)


def _quantized_input(quantization: Quantization, name: str, part: Any, args: Any) -> Any:
    if not quantization.activations or not args:
        return None
    held = _like(args[0], quantization.of_input(name, array(args[0]), input_channels(part)))
    return tuple(held if x is args[0] else x for x in args)


class Narrowed:
    """One copy of a module, whose kept submodules can be changed without rounding all again."""

    def __init__(
        self,
        original: torch.nn.Module,
        dtype: torch.dtype,
        quantization: Quantization | None = None,
    ) -> None:
        self.quantization = quantization
        self.module, self.dtype = copied(original), dtype
        self.parts = submodules(self.module)
        self.wide = {
            name: {key: w.detach().float() for key, w in own_tensors(part).items()}
            for name, part in self.parts.items()
        }
        self.narrow = {
            name: {key: w.to(dtype) for key, w in each.items()} for name, each in self.wide.items()
        }
        for name, part in self.parts.items() if quantization else ():
            for key, axis in matrices(part).items():
                assert quantization
                w = self.wide[name][key]
                self.narrow[name][key] = _like(w, quantization.of_weights(array(w), axis))
        self._hooks: list[Any] = []
        self.keep(())

    @property
    def input_type(self) -> torch.dtype:
        """With anything kept, the module rounds its own inputs, unless a kept submodule reads them."""
        return torch.float32 if self.kept else self.dtype

    def inside(self, names: Collection[str]) -> set[str]:
        """These submodules, and all that they hold."""
        held = {each for name in names for each in self.parts[name].modules()}
        return {name for name, part in self.parts.items() if part in held}

    def _hold(self, kept: set[str]) -> None:
        self.kept = kept
        for hook in self._hooks:
            hook.remove()
        self._hooks = []
        for name, part in self.parts.items():
            for key, w in (self.wide if name in kept else self.narrow)[name].items():
                hold(part, key, w)
            if self.quantization and name not in kept and matrices(part):
                hook = partial(_quantized_input, self.quantization, name)
                self._hooks.append(part.register_forward_pre_hook(hook))

    def keep(self, names: Collection[str], rounds_inputs: bool = False) -> None:
        self._hold(self.inside(names))
        if not (self.kept or rounds_inputs) or self.dtype == torch.float32:
            return
        kept = [self.parts[name] for name in self.kept]
        border = _Border(self.dtype, is_whole=self.module in kept)
        self._around(kept, border.enter, border.leave)
        self._hooks += [
            self.module.register_forward_pre_hook(border.start, with_kwargs=True, prepend=True),
            self.module.register_forward_hook(border.finish),
        ]

    def narrow_only(self, names: Collection[str]) -> None:
        """The reverse: all is in float32 but these."""
        self._hold(self.parts.keys() - self.inside(names))
        inner = {each for name in names for each in self.inside([name]) - {name}}

        def cast(dtype: torch.dtype, tree: Any) -> Any:
            return mapped(lambda _, x: x.to(dtype) if is_real(x) else x, tree)

        self._around(
            [self.parts[name] for name in names if name not in inner],
            lambda _, *given: cast(self.dtype, given),
            lambda _, args, result: cast(torch.float32, result),
        )

    def _around(self, parts: list[torch.nn.Module], before: Any, after: Any) -> None:
        for part in parts:
            self._hooks += [
                part.register_forward_pre_hook(before, with_kwargs=True),
                part.register_forward_hook(after, always_call=True),
            ]


class _Border:
    """Casts on the way into the outermost kept submodule that is running, and out of it."""

    def __init__(self, dtype: torch.dtype, is_whole: bool) -> None:
        self.dtype, self.depth, self.whole = dtype, 0, is_whole

    def start(self, _: Any, args: Any, kwargs: Any) -> Any:
        return None if self.whole else mapped(self._narrowed, (args, kwargs))

    def enter(self, _: Any, args: Any, kwargs: Any) -> Any:
        self.depth += 1
        return mapped(self._widened, (args, kwargs)) if self.depth == 1 else None

    def leave(self, _: Any, args: Any, result: Any) -> Any:
        self.depth -= 1
        return None if self.depth or self.whole else mapped(self._narrowed, result)

    def finish(self, _: Any, args: Any, result: Any) -> Any:
        return mapped(lambda _, y: unrounded(y), result)

    def _widened(self, _: str, x: Any) -> Any:
        return unrounded(x).float() if is_real(x) and x.dtype == self.dtype else x

    def _narrowed(self, _: str, x: Any) -> Any:
        return narrowed(x, self.dtype) if is_real(x) else x


def narrowed(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if x.dtype == dtype or dtype.itemsize > 2:
        return x.to(dtype)
    with torch.inference_mode(False):  # whose tensors do not count their changes
        y = x.to(dtype)
    setattr(y, _UNROUNDED, (x.float(), y._version))
    return y


def unrounded(x: Any) -> Any:
    wide, version = getattr(x, _UNROUNDED, (None, None))
    return wide if wide is not None and version == x._version else x


def fingerprint(module: torch.nn.Module) -> str:
    """Of its structure, so that a plan outlasts fine-tuning."""
    parts = [(name, name_of(part)) for name, part in module.named_modules()]
    shapes = [(name, tuple(w.shape)) for name, w in module.named_parameters(remove_duplicate=False)]
    return f"{zlib.crc32(repr((parts, shapes)).encode()):08x}"


def applied(
    module: torch.nn.Module,
    options: Options,
    quantization: Quantization | None,
    keep: Collection[str],
) -> torch.nn.Module:
    low = Narrowed(module, dtype_for(options), quantization)
    low.keep(keep, rounds_inputs=True)
    for w in low.module.parameters():  # a kept one is still the original's
        w.data = w.data.clone()
    return low.module
