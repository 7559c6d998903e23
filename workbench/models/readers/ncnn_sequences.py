"""ncnn's Embed, LSTM and GRU, which a model may have though no kernel is checked against them."""

from collections.abc import Mapping, Sequence

import numpy as np

from workbench.errors import require
from workbench.layers.record import Param, Params, Weight, flag
from workbench.models.graph import Outputs
from workbench.models.readers.ncnn_whole import WholeLayer, expit
from workbench.numerics.arrays import Array, Shape

_REVERSE, _BOTH = 1, 2


def _embed_weights(p: Params) -> dict[str, Weight]:
    require(
        p.weight_data_size == p.input_dim * p.num_output,
        f"weight_data_size={p.weight_data_size} is not input_dim × num_output.",
    )
    table = {"table": Weight((p.input_dim, p.num_output), tagged=True)}
    return table | ({"bias_data": Weight((p.num_output,))} if p.bias_term else {})


def _embed_shapes(p: Params, shapes: Sequence[Shape], outputs: int) -> list[Shape]:
    require(len(shapes) == 1 and len(shapes[0]) == 1, "it takes one input of shape (words,).")
    return [(*shapes[0], p.num_output)]


def _embed(p: Params, inputs: Outputs, w: Mapping[str, Array]) -> Outputs:
    require(inputs[0].dtype.kind == "i", "its input must be whole numbers, straight from an Input.")
    return [w["table"][inputs[0].clip(0, p.input_dim - 1)] + w.get("bias_data", 0)]


def _sizes(p: Params) -> tuple[int, int, int, int]:
    """Directions, gates, the length of a gate, and that of an input row."""
    ways, gates = 1 + (p.direction == _BOTH), 4 if "hidden_size" in p else 3
    hidden = p.get("hidden_size", p.num_output)
    size, rest = divmod(p.weight_data_size, max(ways * gates * hidden, 1))
    require(size and not rest, f"weight_data_size={p.weight_data_size} does not fit the rest.")
    return ways, gates, hidden, size


def _recurrent_weights(p: Params) -> dict[str, Weight]:
    ways, gates, hidden, size = _sizes(p)
    shapes = {
        "weight_xc_data": (ways, gates * hidden, size),
        "bias_c_data": (ways, 4, hidden),
        "weight_hc_data": (ways, gates * hidden, p.num_output),
    }
    if hidden != p.num_output:
        shapes["weight_hr_data"] = (ways, p.num_output, hidden)
    return {name: Weight(shape, tagged=True) for name, shape in shapes.items()}


def _recurrent_shapes(p: Params, shapes: Sequence[Shape], outputs: int) -> list[Shape]:
    ways, gates, hidden, size = _sizes(p)
    states = [(ways, p.num_output), (ways, hidden)][: gates - 2]
    require(
        len(shapes[0]) == 2 and shapes[0][1] == size,
        f"the input has shape {shapes[0]}, but must be (steps, {size}).",
    )
    given = [shape if len(shape) > 1 else (1, *shape) for shape in shapes[1:]]
    require(given in ([], states), f"its states have shapes {shapes[1:]}, but must be {states}.")
    return [(shapes[0][0], ways * p.num_output), *(states if outputs > 1 else ())]


def _lstm_step(x: Array, states: Outputs, w: Mapping[str, Array]) -> Outputs:
    sums = x + w["weight_hc_data"] @ states[0]
    into, forget, out, new = sums.reshape(4, -1) + w["bias_c_data"]
    cell = expit(forget) * states[1] + expit(into) * np.tanh(new)
    hidden = expit(out) * np.tanh(cell)
    return [w["weight_hr_data"] @ hidden if "weight_hr_data" in w else hidden, cell]


def _gru_step(x: Array, states: Outputs, w: Mapping[str, Array]) -> Outputs:
    x, h, bias = (
        x.reshape(3, -1),
        (w["weight_hc_data"] @ states[0]).reshape(3, -1),
        w["bias_c_data"],
    )
    reset, update = expit(x[:2] + h[:2] + bias[:2])
    new = np.tanh(x[2] + bias[2] + reset * (h[2] + bias[3]))
    return [(1 - update) * new + update * states[0]]


def _recurrent(p: Params, inputs: Outputs, weights: Mapping[str, Array]) -> Outputs:
    ways, gates, hidden, _ = _sizes(p)
    zeros = [np.zeros((ways, length)) for length in (p.num_output, hidden)][: gates - 2]
    starts = [x.reshape(ways, -1) for x in inputs[1:]] or zeros
    y, ends = np.empty((len(inputs[0]), ways, p.num_output)), []
    for way in range(ways):
        w = {name: each[way] for name, each in weights.items()}
        sums = inputs[0] @ w["weight_xc_data"].T
        states: Outputs = [each[way] for each in starts]
        for time in range(len(y))[:: -1 if way or p.direction == _REVERSE else 1]:
            states = (_lstm_step if gates == 4 else _gru_step)(sums[time], states, w)
            y[time, way] = states[0]
        ends.append(states)
    return [y.reshape(len(y), -1), *map(np.stack, zip(*ends, strict=True))]


_RECURRENT = (
    Param("num_output", 0, least=1),
    Param("weight_data_size", 1),
    Param("direction", 2, choices=(0, _REVERSE, _BOTH)),
    Param("int8_scale_term", 8, choices=(0,)),
)
_EMBED = (
    Param("num_output", 0, least=1),
    Param("input_dim", 1, least=1),
    flag("bias_term", 2),
    Param("weight_data_size", 3),
    Param("int8_scale_term", 18, choices=(0,)),
)
_HIDDEN = Param("hidden_size", 3, follows="num_output", least=1)

LAYERS = (
    WholeLayer("Embed", _EMBED, _embed_shapes, _embed, _embed_weights),
    WholeLayer("LSTM", (*_RECURRENT, _HIDDEN), _recurrent_shapes, _recurrent, _recurrent_weights),
    WholeLayer("GRU", _RECURRENT, _recurrent_shapes, _recurrent, _recurrent_weights),
)
