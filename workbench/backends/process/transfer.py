"""Messages to and from the worker. Large arrays go beside the pickle, to save copying them."""

import os
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pickle import PickleBuffer
from typing import Any

import numpy as np

_LARGE = 1 << 16  # bytes


class Beside(list[memoryview]):
    """As a pickler's `buffer_callback`, it takes the large buffers."""

    def __call__(self, buffer: PickleBuffer) -> bool:
        if is_large := buffer.raw().nbytes > _LARGE:
            self.append(buffer.raw())
        return not is_large


def send(pipe: Connection, message: Any, buffers: Sequence[memoryview]) -> None:
    pipe.send((message, [len(each) for each in buffers]))
    for left in buffers:
        while left:
            left = left[os.write(pipe.fileno(), left) :]


def receive(pipe: Connection) -> tuple[Any, list[memoryview]]:
    message, sizes = pipe.recv()
    buffers = [np.empty(size, np.uint8).data for size in sizes]
    for left in buffers:
        while left:
            if not (count := os.readv(pipe.fileno(), [left])):
                raise EOFError
            left = left[count:]
    return message, buffers
