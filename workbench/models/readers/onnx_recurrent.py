"""ONNX's RNN, GRU and LSTM. onnx.reference ignores their lengths, clip and activations."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit

from workbench.errors import one_of
from workbench.models.readers.onnx_call import Call
from workbench.numerics.arrays import Array

# Each function, and the defaults of the alpha and the beta that it takes.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "relu": (lambda x: np.maximum(x, 0),),
    "tanh": (np.tanh,),
    "sigmoid": (expit,),
    "softsign": (lambda x: x / (1 + np.abs(x)),),
    "softplus": (lambda x: np.logaddexp(x, 0),),
    "leakyrelu": (lambda a, x: np.where(x < 0, a * x, x), 0.01),
    "thresholdedrelu": (lambda a, x: np.where(x > a, x, 0), 1.0),
    "elu": (lambda a, x: np.where(x < 0, a * np.expm1(x), x), 1.0),
    "affine": (lambda a, b, x: a * x + b, 1.0, 0.0),
    "scaledtanh": (lambda a, b, x: a * np.tanh(b * x), 1.0, 1.0),
    "hardsigmoid": (lambda a, b, x: np.clip(a * x + b, 0, 1), 0.2, 0.5),
}
_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


def _activations(call: Call) -> Iterator[Callable[[Array], Array]]:
    given = call.attributes
    numbers = [iter(given.get(f"activation_{name}", ())) for name in ("alpha", "beta")]
    for name in given.get("activations") or _USUAL[call.operator] * 2:
        function, *usual = _FUNCTIONS[one_of("activations", name.lower(), _FUNCTIONS)]
        yield partial(function, *map(next, numbers, usual))


def recurrent(call: Call) -> tuple[Array, ...]:
    given, (directions, _, size) = call.attributes, call[2].shape
    is_batch_first = given.get("layout", 0)
    x, *starts = (
        each.swapaxes(0, 1) if is_batch_first and each is not None else each
        for each in (call[0], call[5], call[6])
    )
    states = np.zeros((2, directions, x.shape[1], size), x.dtype)  # hidden, and an LSTM's cell
    for state, start in zip(states, starts, strict=True):
        state[...] = 0 if start is None else start
    lengths = np.full(x.shape[1], len(x)) if call[4] is None else call[4]
    y = np.zeros((len(x), *states.shape[1:]), x.dtype)
    functions, count = list(_activations(call)), len(_USUAL[call.operator])
    for d in range(directions):
        step = partial(_step, call, d, functions[d * count : (d + 1) * count])
        for t in range(len(x))[:: -1 if d or given.get("direction") == "reverse" else 1]:
            live = t < lengths
            states[0, d, live], states[1, d, live] = step(x[t, live], *states[:, d][:, live])
            y[t, d, live] = states[0, d, live]
    states[:, :, lengths == 0] = 0
    return (y.transpose(2, 0, 1, 3), *states.swapaxes(1, 2)) if is_batch_first else (y, *states)


def _step(call: Call, d: int, functions: Any, x: Array, h: Array, c: Array) -> tuple[Array, Array]:
    """The next hidden state and cell, in direction `d`."""
    given, r, size = call.attributes, call[2][d], h.shape[1]
    bias = np.zeros((2, len(r))) if call[3] is None else call[3][d].reshape(2, -1)
    fed, kept = x @ call[1][d].T + bias[0], h @ r.T + bias[1]

    def gate(which: int, total: Array) -> Array:
        return functions[which](total.clip(-given.get("clip", np.inf), given.get("clip", np.inf)))

    if call.operator == "RNN":
        return gate(0, fed + kept), c
    if call.operator == "GRU":
        update, reset = np.split(gate(0, (fed + kept)[:, :-size]), 2, 1)
        if given.get("linear_before_reset"):
            recalled = reset * kept[:, -size:]
        else:
            recalled = (reset * h) @ r[-size:].T + bias[1, -size:]
        return (1 - update) * gate(1, fed[:, -size:] + recalled) + update * h, c
    admit, emit, forget, new = np.split(fed + kept, 4, 1)
    peepholes = np.zeros(3) if call[7] is None else call[7][d].reshape(3, -1)
    admit = gate(0, admit + peepholes[0] * c)
    forget = 1 - admit if given.get("input_forget") else gate(0, forget + peepholes[2] * c)
    c = forget * c + admit * gate(1, new)
    return gate(0, emit + peepholes[1] * c) * functions[2](c), c
