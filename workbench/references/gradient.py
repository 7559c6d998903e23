"""The backward pass of a PyTorch function, as a function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from workbench.errors import require, whole_number
from workbench.references.trees import leaves


@dataclass(frozen=True)
class Gradient:
    forward: Callable[..., Any]
    wrt: tuple[int, ...] | None
    outputs: int

    @property
    def __name__(self) -> str:
        return f"gradient_of_{getattr(self.forward, '__name__', type(self.forward).__name__).strip('<>')}"

    def __call__(self, *args: Any, **keywords: Any) -> tuple[Any, ...]:
        import torch

        given, upstream = list(args[: -self.outputs]), args[-self.outputs :]
        floats = [i for i, x in enumerate(given) if torch.is_tensor(x) and x.is_floating_point()]
        wrt = floats if self.wrt is None else self.wrt
        require(
            wrt and set(wrt) <= set(floats),
            "wb.gradient needs PyTorch float tensors: the arguments of the forward function, and"
            " then the gradient of each of its outputs.",
        )
        for i in wrt:
            given[i] = given[i].detach().requires_grad_()
        with torch.enable_grad():
            results = list(leaves(self.forward(*given, **keywords)))[: self.outputs]
            return torch.autograd.grad(
                results, [given[i] for i in wrt], upstream, materialize_grads=True
            )


def gradient(
    forward: Callable[..., Any], *, wrt: Sequence[int] | None = None, outputs: int = 1
) -> Callable[..., Any]:
    """A function of `forward`'s arguments and then the gradients of its first `outputs` results.

    It gives the gradient of each float tensor argument, or of those at the positions `wrt`.
    """
    require(callable(forward), f"forward={forward!r} is not a function.")
    positions = None if wrt is None else tuple(whole_number("wrt", i, 0) for i in wrt)
    return Gradient(forward, positions, whole_number("outputs", outputs, 1))
