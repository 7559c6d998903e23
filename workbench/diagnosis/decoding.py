"""Slips in reading a scaled format: another block's scale, swapped nibbles, a missing zero point."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from workbench.diagnosis.fitting import Fitter
from workbench.numerics.arrays import Array
from workbench.numerics.formats import FLOAT16
from workbench.numerics.scaled import Fields, Scaled, Terms, packed_bits, unpacked_bits
from workbench.programs.graph import Node
from workbench.programs.mutant import Mutant
from workbench.programs.primitives import Input
from workbench.reports.report import Finding
from workbench.testcases.function_case import FunctionCase

Slips = Iterator[tuple[str, Array]]  # the words, and the values that the kernel then sees

_CALLED = {"zeros": "zero point", "m": "minimum", "mins": "minimum"}
_SINGLED = 8  # blocks at each end of a row, each of which is suspected alone
_ACTIVATIONS = ("q8_0", "q8_K")


def misread_format(fitter: Fitter) -> Finding | None:
    """The kernel may also quantise its activations, and not have said so."""
    case, precision = fitter.oracle.case, fitter.precision
    suspects = [
        each
        for node in fitter.oracle.program.live
        if isinstance(node.op, Input) and isinstance(case, FunctionCase)
        if (spec := case.specs[int(node.op.key)]).scaled
        for each in _suspects(node, spec.scaled, spec.scaled.unpack(spec.parts))
    ]
    for operands in (precision.operands, *_ACTIVATIONS) if suspects else ():
        # A slip is of one tensor's bytes, so it cannot be tried on other data.
        trying = replace(fitter, precision=replace(precision, operands=operands), other=None)
        if fit := trying.best(suspects):
            return fit.finding
    return None


def _suspects(node: Node, format: Scaled, fields: Fields) -> Iterator[Mutant]:
    terms, start = format.terms(fields), f"in {node.op.name} ({format.name}), "
    kinds = {
        "zero_point": _offsets(terms),
        "nibbles": _nibbles(format, fields),
        "codes": _codes(format, fields, terms),
        "block_scale": _scales(format, fields, terms),
    }
    for kind, slips in kinds.items():
        for words, values in slips:
            if not np.array_equal(values, terms.values):
                yield Mutant(node, kind, start + words, lambda _, x=values: x.astype(float))  # type: ignore[misc]
    for block in _singled(terms):
        alone = np.where(np.arange(terms.scales.shape[-1]) == block, 0, terms.scales)

        def says(amount: float, block: int = block) -> str:
            return f"{start}the scale of block {block} of each row is × {1 - amount:.3g}"

        def change(_: object, scales: Array = alone) -> Array:
            return replace(terms, scales=scales).values.astype(float)

        advice = "Check the bounds and the start of the loop over the blocks."
        yield Mutant(node, "term", f"{start}block {block} of each row is dropped", change, advice)
        yield Mutant(node, "block_scale", says(1), change, says=says)


def _singled(terms: Terms) -> list[int]:
    blocks = range(terms.scales.shape[-1])
    return sorted({*blocks[:_SINGLED], *blocks[-_SINGLED:]}) if len(blocks) > 1 else []


def _offsets(terms: Terms) -> Slips:
    if (zeros := terms.zeros) is not None:
        zero = "the zero point" + f" of {zeros.flat[0]}" * bool(np.ptp(zeros) == 0)
        yield f"{zero} is missing: subtract it from each code", replace(terms, zeros=None).values
        for words, wrong in (
            ("added", -1.0 * zeros),
            ("1 too high", zeros + 1.0),
            ("1 too low", zeros - 1.0),
        ):
            yield f"{zero} is {words}", replace(terms, zeros=wrong).values
    if (minimums := terms.minimums) is not None:
        zero = "the zero point, which is the block's minimum,"
        yield f"{zero} is missing", replace(terms, minimums=None).values
        yield f"{zero} has the wrong sign", replace(terms, minimums=-minimums).values


def _nibbles(format: Scaled, fields: Fields) -> Slips:
    """`run` is the distance between the two codes of a byte."""
    if not (run := format.nibble_run):
        return
    codes = fields["codes"]
    data, high = packed_bits(codes, 4, run), codes.view(np.uint8) & 0xF0
    right = f"A byte's low nibble is element j, and its high one j + {run}"
    readings = [("the nibbles of each byte are swapped", data >> 4 | data << 4, run)]
    readings += [
        (f"the nibbles of each byte are taken for elements j and j + {other}", data, other)
        for other in (1, 4, 8, 16, 32)
        if other != run and data.shape[-1] % other == 0
    ]
    for words, read, other in readings:
        wrong = fields | {"codes": unpacked_bits(read, 4, other) | high}
        yield f"{words}. {right}", format.decode(format.pack(wrong))


def _codes(format: Scaled, fields: Fields, terms: Terms) -> Slips:
    low, high = format.ranges["codes"][0], format.ranges["codes"][-1]
    if format.element:
        flushed = terms.levels * (np.abs(terms.levels) >= format.element.smallest_normal)
        yield "subnormal codes are read as zero", replace(terms, levels=flushed).values
    elif low < 0:
        unsigned = terms.levels % (2 * high + 2)
        yield "signed codes are read as unsigned", replace(terms, levels=unsigned).values
        for wrong in (-low, low + 1, 0):
            lowest = np.where(terms.levels == low, wrong, terms.levels)
            yield f"the code {low} is read as {wrong}", replace(terms, levels=lowest).values
    elif format.nibble_run:
        low_bits = terms.levels % 16
        yield "the bits above the fourth are lost", replace(terms, levels=low_bits).values


def _scales(format: Scaled, fields: Fields, terms: Terms) -> Slips:
    others = [name for name in fields if name not in ("codes", "sums")]
    # A kernel may take all of another block's header, or one of its numbers.
    for names in dict.fromkeys([*((name,) for name in others), tuple(others)]):
        what = _CALLED.get(" ".join(names), "scale")
        for versions in zip(*(_misplaced(fields[name], what) for name in names), strict=False):
            wrong = {name: each[1] for name, each in zip(names, versions, strict=True)}
            if len({words for words, _ in versions}) == 1:
                yield versions[0][0], format.terms(fields | wrong).values
    if (halves := fields.get("d")) is not None and halves.dtype == np.float16:
        flushed = halves * (np.abs(halves) >= FLOAT16.smallest_normal)
        yield (
            "a subnormal float16 scale is read as zero",
            format.terms(fields | {"d": flushed}).values,
        )
    yield "the scale's sign is lost", replace(terms, scales=np.abs(terms.scales)).values


def _misplaced(scales: Array, what: str) -> Slips:
    count = scales.shape[-1]
    flat, rows = scales.ravel(), scales.reshape(-1, count)
    block = "block" if count > 1 else "row"
    found: dict[str, Array] = {}
    for step, which in ((1, "before"), (-1, "after")):
        taken = f"each {block} takes the {what} of the {block} {which} it"
        found[taken] = np.roll(flat, step)
        found[f"{taken}, within its row"] = np.roll(rows, step, 1)
        found[f"{taken}, but for the row's end"] = rows[
            :, (np.arange(count) - step).clip(0, count - 1)
        ]
        found[f"each row takes the {what}s of the row {which} it"] = np.roll(rows, step, 0)
    found[f"every block takes the {what} of its row's first block"] = rows[:, [0] * count]
    found[f"every row takes the {what}s of the first row"] = rows[[0] * len(rows)]
    found[f"each odd block takes the {what} of the even one before it"] = rows[
        :, np.arange(count) // 2 * 2
    ]
    found[f"block i takes the {what} of block i / 2"] = rows[:, np.arange(count) // 2]
    found[f"the {what}s are indexed [block, row], not [row, block]"] = flat.reshape(count, -1).T
    for index in sorted({*range(count)[:_SINGLED], *range(count)[-_SINGLED:]}):
        for other in {0, index - 1, index + 1} & {*range(count)} - {index}:
            taken = f"block {index} of each row takes the {what} of block {other}"
            found[taken] = rows[:, np.where(np.arange(count) == index, other, np.arange(count))]
    for words, values in found.items():
        yield words, values.reshape(scales.shape)
