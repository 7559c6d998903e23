"""ONNX's Loop and Scan.

onnx.reference's Loop never starts without a condition and joins its turns' outputs wrongly, and its
Scan knows one axis and one direction.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun

from workbench.errors import require


def _turn(given: Mapping[str, Any], operands: Sequence[Any]) -> list[Any]:
    own = dict(zip(given["body"].input_names, operands, strict=True))
    return given["body"].run(None, given["context"] | own, given["attributes"])


class Loop(OpRun):
    def need_context(self) -> bool:
        return True

    def _run(self, most: Any, goes_on: Any = None, *carried: Any, **given: Any) -> tuple[Any, ...]:
        require(goes_on is not None or most is not None, "it has no count and no condition.")
        goes_on, turns = np.array(True) if goes_on is None else goes_on, []
        for turn in count() if most is None else range(most.item()):
            if not goes_on:
                break
            goes_on, *made = _turn(given, [np.array(turn), goes_on, *carried])
            turns.append(made[len(carried) :])
            carried = tuple(made[: len(carried)])
        scans = range(len(self.output) - len(carried))
        return *carried, *(np.array([each[i] for each in turns]) for i in scans)


class Scan(OpRun):
    def need_context(self) -> bool:
        return True

    def _run(self, *operands: Any, **given: Any) -> tuple[Any, ...]:
        require(self.run_params["opsets"][""] > 8, "the Scan of opset 8 is not supported.")

        def ways(side: str, tensors: Sequence[Any]) -> Iterator[tuple[Any, int, int]]:
            """Each tensor, with its axis and its step."""
            axes, backward = (
                given.get(f"scan_{side}_{name}") or [0] * len(tensors)
                for name in ("axes", "directions")
            )
            return zip(tensors, axes, (-1 if each else 1 for each in backward), strict=True)

        held = len(operands) - given["num_scan_inputs"]
        carried, turns = list(operands[:held]), []
        scanned = (
            np.moveaxis(x, axis, 0)[::step] for x, axis, step in ways("input", operands[held:])
        )
        for items in zip(*scanned, strict=True):
            made = _turn(given, [*carried, *map(np.asarray, items)])
            carried = made[:held]
            turns.append(made[held:])
        scans = ways("output", list(zip(*turns, strict=True)))
        return *carried, *(np.stack(each[::step], axis) for each, axis, step in scans)
