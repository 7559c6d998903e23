"""Around a Python function that launches Triton kernels: where they run, and guards for its outputs."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import numpy as np

from workbench.backends.base import NOWHERE
from workbench.backends.process.serving import uncounted
from workbench.backends.user.lending import Loan
from workbench.errors import Raised
from workbench.numerics.arrays import Array, type_name
from workbench.numerics.formats import FORMATS
from workbench.references.trees import leaves
from workbench.testcases.signatures import uses
from workbench.testcases.spec import Spec, is_torch

_EMPTY = ("empty", "empty_like", "empty_strided", "new_empty")
_FILLED = ("zeros", "zeros_like", "new_zeros", "full", "full_like", "new_full")  # for atomics
_SLOWDOWN = 10  # of the time limit, for each interpreted launch


@dataclass
class Watched:
    damage: list[str] = field(default_factory=list)
    loans: list[Loan] = field(default_factory=list)  # in place of what torch.empty gave

    def unwritten(self, result: Any, values: Array) -> Array:
        for each in self.loans:
            if each.tensor is result:
                is_same = np.broadcast_to(each.returned()[1], each.spec.shape)
                return is_same.reshape(values.shape)
        return NOWHERE

    def all_damage(self) -> list[str]:
        outside = (each.spec for each in self.loans if each.returned()[2])
        return [
            *self.damage,
            *(f"the kernel wrote outside its {x.name} of {x.shape}." for x in outside),
        ]


@contextmanager
def watching(launcher: Any, pattern: int | None) -> Iterator[Watched]:
    """With a `pattern`, what the launcher allocates is poisoned and guarded."""
    watched = Watched()
    with ExitStack() as undo:
        if "triton" in sys.modules and "torch" in sys.modules:
            for owner, name, value in _replacements(watched):
                undo.enter_context(patch.object(owner, name, value))
            if pattern is not None and uses(launcher, "triton"):
                undo.enter_context(_lending(watched, pattern))
        yield watched


def _replacements(watched: Watched) -> Iterator[tuple[Any, str, Any]]:
    import torch
    from triton.compiler.errors import CompilationError
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    from workbench.backends.devices import triton_interpreter

    compiled, interpreted, bench = JITFunction.run, InterpretedFunction.run, Autotuner._bench

    def run(kernel: Any, *args: Any, **keywords: Any) -> Any:
        given = _tensors(kernel, args, keywords)
        if isinstance(kernel, JITFunction) and not _are_on_the_host(given):
            try:
                return compiled(kernel, *args, **keywords)
            except CompilationError as error:
                raise Raised("The kernel did not build.", _log(error, kernel)) from None
        return uncounted(_SLOWDOWN)(triton_interpreter.launch)(
            lambda own: interpreted(own, *args, **keywords),
            kernel,
            given if _are_on_the_host(given) else {},
            watched.damage,
        )

    def timed(tuner: Any, *args: Any, **keywords: Any) -> Any:
        """The interpreter's times mean nothing, so it takes the first configuration."""
        if _are_on_the_host(_tensors(tuner, args, keywords)):
            return [0.0] * 3
        with torch._C.DisableTorchFunction():  # its scratch memory, 256 MB a time, needs no guards
            return bench(tuner, *args, **keywords)

    yield from ((JITFunction, "run", run), (InterpretedFunction, "run", run))
    yield Autotuner, "_bench", timed
    if hasattr(JITFunction, "_do_compile"):
        yield JITFunction, "_do_compile", uncounted()(JITFunction._do_compile)


def _tensors(kernel: Any, args: Any, keywords: Any) -> dict[str, Any]:
    """By name. A descriptor, or a tensor under another type, has its own as `base`."""
    named = dict(zip(kernel.arg_names, args, strict=False)) | keywords
    return {
        name + f"[{i}]" * bool(i): tensor
        for name, value in named.items()
        for i, each in enumerate(leaves(value))
        if is_torch(tensor := each if is_torch(each) else getattr(each, "base", None))
    }


def _are_on_the_host(tensors: dict[str, Any]) -> bool:
    return bool(tensors) and all(each.device.type == "cpu" for each in tensors.values())


def _log(error: Any, kernel: Any) -> str:
    """Triton counts lines from the kernel's `def`."""
    line = getattr(error.node, "lineno", None)
    if line is None or not hasattr(kernel, "raw_src"):
        return str(error)
    above = next(i for i, text in enumerate(kernel.raw_src) if text.lstrip().startswith("def "))
    place = f"{kernel.fn.__code__.co_filename}:{kernel.starting_line_number + above + line - 1}"
    return f"{place}: {error}" + f"\n{error.__cause__}" * bool(error.__cause__)


def _lending(watched: Watched, pattern: int) -> Any:
    import torch

    class Lending(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            made = func(*args, **(kwargs or {}))
            name = getattr(func, "__name__", "")
            is_new = name in _EMPTY + _FILLED and made.numel() and made.device.type != "meta"
            if not is_new or type_name(made.dtype) not in (*FORMATS, "int32", "int64"):
                return made
            spec = Spec(
                shape=tuple(made.shape),
                dtype=type_name(made.dtype),
                axes=(),
                device=str(made.device),
                strides=made.stride(),
                requires_grad=made.requires_grad,
                name=f"torch.{name}",
            )
            watched.loans.append(Loan(spec, None, pattern, "torch"))
            if name in _FILLED:
                watched.loans[-1].tensor.detach().copy_(made.detach())
            return watched.loans[-1].tensor

    return Lending()
