"""What a SPIR-V module takes: its buffers, push constants and specialisation constants."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.backends.devices.parameters import Parameter
from workbench.errors import Unsupported

# The specification's numbers: for instructions, decorations and storage classes.
_NAME, _MEMBER_NAME, _EXECUTION_MODE, _CAPABILITY = 5, 6, 16, 17
_BOOL, _INT, _FLOAT, _VECTOR, _MATRIX = range(20, 25)
_ARRAY, _RUNTIME_ARRAY, _STRUCT, _POINTER = 28, 29, 30, 32
_CONSTANT, _COMPOSITE, _SPEC_COMPOSITE, _SPEC_CONSTANTS = 43, 44, 51, (48, 49, 50)
_FUNCTION, _VARIABLE, _ACCESS_CHAIN, _ARRAY_LENGTH = 54, 59, 65, 68
_DECORATE, _MEMBER_DECORATE, _ADD, _SUBTRACT = 71, 72, 128, 130
_SPEC_ID, _BUFFER_BLOCK, _STRIDE, _BUILT_IN, _BINDING, _SET, _OFFSET = 1, 3, 6, 11, 33, 34, 35
_UNIFORM, _PUSH_CONSTANT = 2, 9
_LOCAL_SIZE, _WORKGROUP_SIZE = 17, 25
_HEADER, _BOUND = 5, 3  # words; the one that is above every id
_ALIGNMENT = 256  # bytes; the most that a device may ask of a binding's offset


@dataclass(frozen=True)
class Binding:
    place: tuple[int, int]  # its set and its number
    parameter: Parameter
    is_uniform: bool
    lead: int  # the bytes of guard that are bound before it
    trail: int  # and after it


class Module:
    """`code` has every index into a buffer moved up by that binding's `lead`.

    Otherwise an index of -1 would wrap around, and a device would drop the access without a trace.
    The guards are taken off each length() again.
    """

    def __init__(self, code: bytes, guard: int) -> None:
        words = np.frombuffer(code, np.uint32).tolist()
        self._header, self._lines, at = words[:_HEADER], list[list[int]](), _HEADER
        while at < len(words):
            self._lines.append([words[at] & 0xFFFF, *words[at + 1 : at + (words[at] >> 16)]])
            at += words[at] >> 16
        self._names: dict[Any, str] = {x[0]: _text(x[1:]) for x in self._all(_NAME)}
        self._names |= {(x[0], x[1]): _text(x[2:]) for x in self._all(_MEMBER_NAME)}
        self._marks: dict[Any, list[int]] = {(x[0], x[1]): x[2:] for x in self._all(_DECORATE)}
        self._marks |= {(x[0], x[1], x[2]): x[3:] for x in self._all(_MEMBER_DECORATE)}
        self._types = {x[1]: x for x in self._lines if _BOOL <= x[0] <= _POINTER}
        self._values = {x[1]: x[2:] for x in self._all(_CONSTANT, *_SPEC_CONSTANTS)}
        self.capabilities = {x[0] for x in self._all(_CAPABILITY)}
        self._shifts: dict[int, int] = {}  # in elements, by variable
        self._excess: dict[int, int] = {}  # of its length
        self.bindings = list(self._bindings(guard))
        self.pushed = [  # each with the offsets of its numbers
            member
            for pointer, _, space, *_ in self._all(_VARIABLE)
            if space == _PUSH_CONSTANT
            for member in self._members(self._types[pointer][3], 0)
        ]
        self.constants: dict[int, tuple[str, Parameter]] = {}
        for kind, result, *_ in self._all(*_SPEC_CONSTANTS):
            for number in self._marks.get((result, _SPEC_ID), ()):
                name, dtype = self._names.get(result, ""), self._numbers(kind)[0]
                text = f"constant {number}, {name or 'a size'}, is {dtype}"
                self.constants[number] = name, Parameter(text, "value", dtype)
        self.code = self._shifted()

    def local_size(self) -> list[tuple[int, int | None]]:
        """Along each axis: the size, and the number of any constant that changes it."""
        for _, result, *sizes in self._all(_COMPOSITE, _SPEC_COMPOSITE):
            if self._marks.get((result, _BUILT_IN)) == [_WORKGROUP_SIZE]:
                return [
                    (self._values[x][0], self._marks.get((x, _SPEC_ID), [None])[0]) for x in sizes
                ]
        declared = (x[2:] for x in self._all(_EXECUTION_MODE) if x[1] == _LOCAL_SIZE)
        return [(size, None) for size in next(declared, (1, 1, 1))]

    def _all(self, *codes: int) -> list[list[int]]:
        return [line[1:] for line in self._lines if line[0] in codes]

    def _bindings(self, guard: int) -> Iterator[Binding]:
        aliases = defaultdict(list)
        for pointer, result, space, *_ in self._all(_VARIABLE):
            for number in self._marks.get((result, _BINDING), ()):
                place = self._marks.get((result, _SET), [0])[0], number
                aliases[place].append((result, self._types[pointer][3], space))
        for place, variables in sorted(aliases.items()):
            variable, block, space = variables[0]
            if self._types[block][0] != _STRUCT:
                raise Unsupported(f"binding {place[1]} is an image or an array, and not one buffer")
            is_uniform = space == _UNIFORM and (block, _BUFFER_BLOCK) not in self._marks
            strides = {each: self._stride(kind) for each, kind, _ in variables}
            unit = math.lcm(*filter(None, strides.values()))
            trail = 0 if is_uniform else guard // unit * unit
            unit = math.lcm(_ALIGNMENT, unit)
            lead = guard // unit * unit * all(self._can_shift(*each[:2]) for each in variables)
            self._shifts |= {each: lead // stride for each, stride in strides.items() if lead}
            self._excess |= {each: (lead + trail) // n for each, n in strides.items() if n}
            is_plain = len(variables) == 1 and len(self._types[block]) == 3
            dtype, lanes = self._numbers(self._types[block][2]) if is_plain else (None, 1)
            name = self._names.get(variable) or self._names.get((block, 0))
            text = f"binding {place[1]}, {name}, holds {dtype or 'a struct'}"
            parameter = Parameter(text, "pointer", dtype, lanes)
            yield Binding(place, parameter, is_uniform, lead, trail)

    def _stride(self, block: int) -> int:
        """Of the array of no fixed length with which it ends; or 0."""
        last = self._types[block][-1]
        return self._marks[last, _STRIDE][0] if self._types[last][0] == _RUNTIME_ARRAY else 0

    def _can_shift(self, variable: int, block: int) -> bool:
        """It is one such array, which is only ever indexed by 32-bit integers."""
        if len(self._types[block]) > 3 or not self._stride(block):
            return False
        odd = {x[0] for x in self._all(_INT) if x[1] != 32}
        suspects = {x[2] for x in self._lines if len(x) > 2 and x[1] in odd}
        chains = (x for x in self._all(_ACCESS_CHAIN) if x[2] == variable)
        return all(len(x) > 4 and x[4] not in suspects for x in chains)

    def _shifted(self) -> bytes:
        header, lines, constants = list(self._header), list[list[int]](), list[list[int]]()
        integer = next((x[0] for x in self._all(_INT) if x[1] == 32), 0)

        def new_id() -> int:
            header[_BOUND] += 1
            return header[_BOUND] - 1

        def constant(value: int) -> int:
            constants.append([_CONSTANT, integer, new_id(), value])
            return constants[-1][2]

        for line in self._lines:
            if line[0] == _ACCESS_CHAIN and line[3] in self._shifts:
                shift = [_ADD, integer, index := new_id(), line[5], constant(self._shifts[line[3]])]
                lines += [shift, [*line[:5], index, *line[6:]]]
            elif line[0] == _ARRAY_LENGTH:
                lines.append([*line[:2], whole := new_id(), *line[3:]])
                lines.append([_SUBTRACT, *line[1:3], whole, constant(self._excess[line[3]])])
            else:
                lines.append(line)
        first = next(i for i, line in enumerate(lines) if line[0] == _FUNCTION)
        lines[first:first] = constants
        words = (word for code, *rest in lines for word in (code | len(rest) + 1 << 16, *rest))
        return np.array([*header, *words], np.uint32).tobytes()

    def _numbers(self, kind: int) -> tuple[np.dtype[Any] | None, int]:
        """The type of the numbers that it is made of, and how many a vector of them has."""
        code, _, *rest = self._types[kind]
        if code in (_ARRAY, _RUNTIME_ARRAY, _MATRIX):
            return self._numbers(rest[0])
        if code == _VECTOR:
            return self._numbers(rest[0])[0], rest[1]
        if code == _FLOAT:
            return np.dtype("bfloat16" if rest[1:] == [0] else f"float{rest[0]}"), 1
        if code == _INT:
            return np.dtype(f"{'' if rest[1] else 'u'}int{rest[0]}"), 1
        return np.dtype("uint32") if code == _BOOL else None, 1

    def _members(self, struct: int, start: int) -> Iterator[tuple[Parameter, list[int]]]:
        for i, kind in enumerate(self._types[struct][2:]):
            at, (code, _, *rest) = start + self._marks[struct, i, _OFFSET][0], self._types[kind]
            dtype, lanes = self._numbers(kind)
            if code == _STRUCT:
                yield from self._members(kind, at)
                continue
            name, rows = self._names.get((struct, i)), [at]
            if dtype is None or code == _MATRIX:
                raise Unsupported(f"the push constant {name} is a matrix or an array of structs")
            if code == _ARRAY:
                stride = self._marks[kind, _STRIDE][0]
                rows = [at + n * stride for n in range(self._values[rest[1]][0])]
            offsets = [row + n * dtype.itemsize for row in rows for n in range(lanes)]
            text = (
                f"the push constant {name} is {f'{len(offsets)} of ' * (len(offsets) > 1)}{dtype}"
            )
            yield Parameter(text, "value", dtype, len(offsets)), offsets


def _text(words: list[int]) -> str:
    return np.array(words, np.uint32).tobytes().partition(b"\0")[0].decode(errors="replace")
