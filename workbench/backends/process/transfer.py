"""Messages to and from the worker. Large arrays go beside the pickle, to save copying them."""

import os
import socket
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pickle import PickleBuffer
from typing import Any

import numpy as np

_LARGE, _ROOM = 1 << 16, 1 << 22  # bytes


class Beside(list[memoryview]):
    """As a pickler's `buffer_callback`, it takes the large buffers."""

    def __call__(self, buffer: PickleBuffer) -> bool:
        if is_large := buffer.raw().nbytes > _LARGE:
            self.append(buffer.raw())
        return not is_large


def roomy_pipe() -> list[Connection]:
    """Each time that a pipe fills, the two processes must wake each other."""
    ends = socket.socketpair()
    for end in ends:
        end.setblocking(True)
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _ROOM)
    return [Connection(end.detach()) for end in ends]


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
