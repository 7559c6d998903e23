"""ncnn's .param files: reading and writing their lines, and making a case of one."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError, require
from workbench.files.paths import MAX_LAYERS, naming, read_text
from workbench.layers import registry
from workbench.layers.record import Layer, Param
from workbench.testcases.case import Case, case

MAGIC = "7767517"
SHAPE_HINTS, FEATURE_MASK = 30, 31
_ARRAY_IDS = -23300
_MAX_BYTES = 2**26
_INTEGER = re.compile(r"[+-]?[0-9]+")
_FLOAT = re.compile(r"[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|inf)", re.IGNORECASE)


@dataclass(frozen=True)
class Line:
    layer: str
    name: str
    bottoms: tuple[str, ...]
    tops: tuple[str, ...]
    values: Mapping[int, Any]  # by id: a number, a string or a tuple of numbers


def read_lines(path: Path) -> dict[int, Line]:
    """A file's layers, by line number."""
    with naming(path):
        numbered = enumerate(read_text(path, _MAX_BYTES).split("\n"), 1)
        texts = [(number, text) for number, text in numbered if text.strip()]
        first, counts = (texts[i][1].split() if len(texts) > i else [] for i in (0, 1))
        require(
            first == [MAGIC],
            f"a .param file starts with a line that holds {MAGIC}, not {' '.join(first)[:40]!r}.",
        )
    with naming(f"{path}, line {texts[min(1, len(texts) - 1)][0]}"):
        require(
            len(counts) == 2 and all(re.fullmatch("[0-9]{1,18}", count) for count in counts),
            f"the counts of layers and blobs must follow {MAGIC}, not {' '.join(counts)[:40]!r}.",
        )
        layers, blobs = map(int, counts)
        require(
            0 < layers <= MAX_LAYERS,
            f"the count of {layers:,} layers is outside the limit of 1 to {MAX_LAYERS:,}.",
        )
        # ncnn stops reading at the count, and one of its own models has a Noop beyond it.
        if layers == len(texts) - 3 and texts[-1][1].split()[0] == "Noop":
            texts.pop()
        require(
            layers == len(texts) - 2,
            f"the count promises {layers} layers, but {len(texts) - 2} lines follow.",
        )
    lines = {}
    for number, text in texts[2:]:
        with naming(f"{path}, line {number}"):
            lines[number] = parse_line(text)
    made = sum(len(line.tops) for line in lines.values())
    # ncnn only reserves room by this count, and its own tools leave it too high.
    require(
        blobs >= made,
        f"{path}, line {texts[1][0]}: the count promises {blobs} blobs, but the layers make {made}.",
    )
    return lines


def parse_line(text: str) -> Line:
    # Only a value can be quoted. Elsewhere a quotation mark is part of a name.
    words = re.findall(r'-?[0-9]+="[^"]*"(?!\S)|\S+', text)
    require(
        len(words) >= 4 and all(re.fullmatch("[0-9]{1,6}", word) for word in words[2:4]),
        "a layer's line starts with its type, its name and its counts of inputs and outputs,"
        f" not {' '.join(words[:4])[:80]!r}.",
    )
    inputs, outputs = int(words[2]), int(words[3])
    blobs, pairs = words[4 : 4 + inputs + outputs], words[4 + inputs + outputs :]
    require(
        len(blobs) == inputs + outputs and not any(re.match(r"-?[0-9]+=", blob) for blob in blobs),
        f"the counts promise {inputs + outputs} blob names, but there are fewer.",
    )
    values: dict[int, Any] = {}
    for pair in pairs:
        id, value = _pair(pair)
        require(id not in values, f"parameter {id} is given twice.")
        values[id] = value
    return Line(words[0], words[1], tuple(blobs[:inputs]), tuple(blobs[inputs:]), values)


def _pair(word: str) -> tuple[int, Any]:
    key, _, text = word.partition("=")
    require(
        re.fullmatch("-?[0-9]{1,6}", key) and text, f"{word[:80]!r} is not of the form id=value."
    )
    id = int(key)
    if text[0] == '"':
        require(len(text) > 1 and text[-1] == '"', "a quoted string is not closed.")
        return id, text[1:-1]
    if id > _ARRAY_IDS and text[0].isalpha() and not _FLOAT.fullmatch(text):
        return id, text
    items = text.removesuffix(",").split(",")
    if not all(len(item) < 100 and _FLOAT.fullmatch(item) for item in items):
        require(
            id > _ARRAY_IDS and re.search(r"[0-9][whdc]", text),
            f"{word[:80]!r} does not hold numbers.",
        )
        return id, text  # an expression over the inputs' shapes
    numbers = tuple(int(item) if _INTEGER.fullmatch(item) else float(item) for item in items)
    if id > _ARRAY_IDS:
        return id, numbers if "," in text else numbers[0]
    require(
        numbers[0] == len(numbers) - 1,
        f"the array {key} says that it has {numbers[0]} values, but has {len(numbers) - 1}.",
    )
    return _ARRAY_IDS - id, numbers[1:]


def named_params(record: Any, line: Line) -> dict[str, Any]:
    """The line's parameters by name. One that the layer does not support is refused."""
    by_id = {param.id: param for param in record.params}
    params = {param.name: param.in_file for param in record.params if param.in_file is not None}
    for id, value in line.values.items():
        if id not in (SHAPE_HINTS, FEATURE_MASK):
            known = ", ".join(f"{param.id} ({param.name})" for param in record.params) or "none"
            require(id in by_id, f"{record.name} has no parameter {id}. It has: {known}.")
            params[by_id[id].name] = value
    return params


def format_line(line: Line) -> str:
    """In the syntax that every version of ncnn reads alike."""

    def number(value: Any) -> str:
        return f"{value:.8e}" if isinstance(value, float) else str(value)

    def pair(id: int, value: Any) -> str:
        if isinstance(value, tuple):
            return f"{_ARRAY_IDS - id}={','.join(map(number, (len(value), *value)))}"
        return f'{id}="{value}"' if isinstance(value, str) else f"{id}={number(value)}"

    counts = (str(len(line.bottoms)), str(len(line.tops)))
    pairs = (pair(id, value) for id, value in line.values.items())
    return " ".join((line.layer, line.name, *counts, *line.bottoms, *line.tops, *pairs))


def format_lines(lines: Sequence[Line]) -> str:
    counts = f"{len(lines)} {sum(len(line.tops) for line in lines)}"
    return "\n".join((MAGIC, counts, *map(format_line, lines))) + "\n"


def values_by_id(record: Layer, params: Mapping[str, Any]) -> dict[int, Any]:
    """What a line must say: the parameters that ncnn would not assume."""

    def assumed(param: Param) -> Any:
        if param.follows:
            return params[param.follows]
        return param.default if param.in_file is None else param.in_file

    return {
        param.id: params[param.name]
        for param in record.params
        if param.id is not None and params[param.name] != assumed(param)
    }


def case_from_param(line: str, *inputs: Any, **keywords: Any) -> Case:
    """The case for a line pasted from a .param file. The other arguments are those of `case`."""
    require(isinstance(line, str), f"line={line!r} must be a line of a .param file.")
    try:
        parsed = parse_line(line.lstrip("\ufeff"))
        record = registry.record(parsed.layer)
        count = 1 if parsed.layer == "Input" else len(parsed.bottoms)  # what it is fed
        require(
            len(inputs) == count,
            f"it has {count} input(s), so give as many shapes or arrays, not {len(inputs)}.",
        )
        params = named_params(record, parsed) | record.from_blobs(len(parsed.tops))
    except WorkbenchError as error:
        raise WorkbenchError(f"In the .param line: {error}") from None
    return case(parsed.layer, *inputs, **params | keywords)
