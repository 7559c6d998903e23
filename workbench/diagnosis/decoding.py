"""Slips in reading a scaled format: another block's scale, swapped nibbles, a missing zero point."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from workbench.diagnosis.fitting import Fitter
from workbench.numerics.arrays import Array
from workbench.numerics.formats import FLOAT16
from workbench.numerics.scaled import Fields, Scaled, Terms, packed_bits, unpacked_bits
from workbench.programs.graph import Node
from workbench.programs.mutant import Mutant
from workbench.programs.primitives import Input, Quantize
from workbench.reports.report import Finding
from workbench.testcases.function_case import FunctionCase
from workbench.testcases.oracle import Oracle

Slips = Iterator[tuple[str, Terms]]  # the words, and what the kernel then sees

_CALLED = {"zeros": "zero point", "m": "minimum", "mins": "minimum"}
_SINGLED = 8  # blocks at each end of a row, each of which is suspected alone
_LARGEST = 1 << 20  # elements; in a larger tensor only the end blocks are


@dataclass(frozen=True, eq=False)
class _Tensor:
    node: Node
    name: str
    format: Scaled
    fields: Fields

    @cached_property
    def terms(self) -> Terms:
        return self.format.terms(self.fields)

    def with_headers(self, changed: Fields) -> Terms:
        """The codes are shared, since there are scores of these."""
        without = self.fields | changed | {"codes": self.fields["codes"][..., :0]}
        return replace(self.format.terms(without), levels=self.terms.levels)

    def singled(self, count: int) -> list[int]:
        most = _SINGLED if self.node.size <= _LARGEST else 1
        return sorted({*range(count)[:most], *range(count)[-most:]}) if count > 1 else []

    def mutant(self, kind: str, words: str, wrong: Terms) -> Mutant:
        slip = f"in {self.name} ({self.format.name}), {words}"
        return Mutant(self.node, kind, slip, lambda _: wrong.values.astype(float))


def misread_format(fitter: Fitter) -> Finding | None:
    """The kernel may also quantise its activations, and not have said so."""
    tensors, precision = list(_tensors(fitter.oracle)), fitter.precision
    for operands in dict.fromkeys((precision.operands, "q8_0")) if tensors else ():
        # A slip is of these very bytes, so it cannot be tried on other data.
        trying = replace(fitter, precision=replace(precision, operands=operands), other=None)
        for kind, slips in _KINDS.items():
            if fit := trying.best(_suspects(tensors, kind, slips)):
                return fit.finding
        # If the blocks add much the same to every output, a factor on any of them fits.
        fits = [fit for x in tensors for each in _of_one_block(x) if (fit := trying.best(each))]
        if len(fits) == 1:
            return fits[0].finding
    return None


def _tensors(oracle: Oracle) -> Iterator[_Tensor]:
    """The inputs in a scaled format, and what the reference rounds to one."""
    if not isinstance(case := oracle.case, FunctionCase):
        return
    for node in oracle.program.live:
        if isinstance(node.op, Input) and (spec := case.specs[int(node.op.key)]).scaled:
            yield _Tensor(node, spec.name, spec.scaled, spec.scaled.unpack(spec.parts))
        elif isinstance(node.op, Quantize) and not node.shape[-1] % node.op.format.block:
            fields = node.op.format.quantize(oracle.values[node.operands[0]], node.op.rounding)
            yield _Tensor(node, f"the result of {node.where}", node.op.format, fields)


def _suspects(
    tensors: list[_Tensor], kind: str, slips: Callable[[_Tensor], Slips]
) -> Iterator[Mutant]:
    """In each tensor alone; then in all of one format, which a kernel reads with the same code."""
    alike = defaultdict(list)
    for x in tensors:
        for words, wrong in slips(x):
            yield (mutant := x.mutant(kind, words, wrong))
            alike[x.format, words].append((x.name, mutant))
    for (format, words), found in alike.items():
        names, (first, *others) = zip(*found, strict=True)
        if others:
            slip = f"in {' and '.join(names)} ({format.name}), {words}"
            yield replace(first, slip=slip, also=tuple(others))


def _of_one_block(x: _Tensor) -> Iterator[list[Mutant]]:
    """For each block: that it is dropped, or that its scale is off by any factor."""

    def of(block: int) -> list[Mutant]:
        without = replace(x.terms, scales=scales * (np.arange(scales.shape[-1]) != block))
        dropped = x.mutant("term", f"block {block} of each row is dropped", without)
        scaled = x.mutant("block_scale", f"the scale of block {block} of each row is", without)
        return [
            replace(dropped, advice="Check the bounds and the start of the loop over the blocks."),
            replace(scaled, says=lambda amount: f"{scaled.slip} × {1 - amount:.3g}"),
        ]

    scales = x.terms.scales
    return map(of, x.singled(scales.shape[-1]))


def _offsets(x: _Tensor) -> Slips:
    if (zeros := x.terms.zeros) is not None:
        zero = "the zero point" + f" of {zeros.flat[0]}" * bool(np.ptp(zeros) == 0)
        yield f"{zero} is missing: subtract it from each code", replace(x.terms, zeros=None)
        yield f"{zero} is added", replace(x.terms, zeros=-1.0 * zeros)
        yield f"{zero} is 1 too high", replace(x.terms, zeros=zeros + 1.0)
        yield f"{zero} is 1 too low", replace(x.terms, zeros=zeros - 1.0)
    if (minimums := x.terms.minimums) is not None:
        zero = "the zero point, which is the block's minimum,"
        yield f"{zero} is missing", replace(x.terms, minimums=None)
        yield f"{zero} has the wrong sign", replace(x.terms, minimums=-minimums)


def _nibbles(x: _Tensor) -> Slips:
    """`run` is the distance between the two codes of a byte."""
    format, codes = x.format, x.fields["codes"]
    if not (run := format.nibble_run):
        return
    data, high = packed_bits(codes, 4, run), codes.view(np.uint8) & 0xF0
    right = f"A byte's low nibble is element j, and its high one j + {run}"
    readings = [("the nibbles of each byte are swapped", data >> 4 | data << 4, run)]
    readings += [
        (f"the nibbles of each byte are taken for elements j and j + {other}", data, other)
        for other in (1, 4, 8, 16, 32)
        if other != run and data.shape[-1] % other == 0
    ]
    for words, read, other in readings:
        wrong = x.fields | {"codes": unpacked_bits(read, 4, other) | high}
        yield f"{words}. {right}", format.terms(format.unpack(format.pack(wrong)))


def _codes(x: _Tensor) -> Slips:
    format, levels = x.format, x.terms.levels
    low, high = format.ranges["codes"][0], format.ranges["codes"][-1]
    if format.element:
        flushed = levels * (np.abs(levels) >= format.element.smallest_normal)
        yield "subnormal codes are read as zero", replace(x.terms, levels=flushed)
    elif low < 0:
        yield "signed codes are read as unsigned", replace(x.terms, levels=levels % (2 * high + 2))
        for wrong in (-low, low + 1, 0):
            lowest = np.where(levels == low, wrong, levels)
            yield f"the code {low} is read as {wrong}", replace(x.terms, levels=lowest)
    elif format.nibble_run:
        yield "the bits above the fourth are lost", replace(x.terms, levels=levels % 16)


def _scales(x: _Tensor) -> Slips:
    headers = {name: each for name, each in x.fields.items() if name not in ("codes", "sums")}
    # A kernel may take one of another block's numbers, or all of them.
    together = (
        tuple(name for name in headers if headers[name].shape == each.shape)
        for each in headers.values()
    )
    for names in dict.fromkeys([*zip(headers), *together]):
        what, shape = _CALLED.get(" ".join(names), "scale"), headers[names[0]].shape
        for words, places in _misplaced(x, shape, what).items():
            yield words, x.with_headers({n: headers[n].take(places.reshape(shape)) for n in names})
    if (halves := headers.get("d")) is not None and halves.dtype == np.float16:
        flushed = halves * (np.abs(halves) >= FLOAT16.smallest_normal)
        yield "a subnormal float16 scale is read as zero", x.with_headers({"d": flushed})
    if (small := headers.get("scales")) is not None and small.dtype == np.int8:
        yield "signed scales are read as unsigned", x.with_headers({"scales": small.view("u1")})
    yield "the scale's sign is lost", replace(x.terms, scales=np.abs(x.terms.scales))


def _misplaced(x: _Tensor, shape: tuple[int, ...], what: str) -> dict[str, Array]:
    """The block whose number each one takes. Slips that come to the same go by the first's words."""
    count = shape[-1]
    right = np.arange(np.prod(shape))
    rows, i = right.reshape(-1, count), np.arange(count)
    block = "block" if count > 1 else "row"
    found = {
        f"every block takes the {what} of its row's first block": rows[:, 0 * i],
        f"every row takes the {what}s of the first row": rows[[0] * len(rows)],
    }
    for step, which in ((1, "before"), (-1, "after")):
        taken = f"each {block} takes the {what} of the {block} {which} it"
        found[taken] = np.roll(right, step)
        found[f"{taken}, within its row"] = np.roll(rows, step, 1)
        found[f"{taken}, but for the row's end"] = rows[:, (i - step).clip(0, count - 1)]
        found[f"each row takes the {what}s of the row {which} it"] = np.roll(rows, step, 0)
    found[f"each odd block takes the {what} of the even one before it"] = rows[:, i // 2 * 2]
    found[f"each pair of blocks has its {what}s swapped"] = rows[:, (i ^ 1).clip(max=count - 1)]
    found[f"block i takes the {what} of block i / 2"] = rows[:, i // 2]
    found[f"the {what}s are indexed [block, row], not [row, block]"] = right.reshape(count, -1).T
    for index in x.singled(count):
        for other in {0, index - 1, index + 1} & {*range(count)} - {index}:
            taken = f"block {index} of each row takes the {what} of block {other}"
            found[taken] = rows[:, np.where(i == index, other, i)]
    first = {right.tobytes(): ""}
    return {
        words: places
        for words, places in found.items()
        if first.setdefault(places.tobytes(), words) == words
    }


_KINDS = {"zero_point": _offsets, "nibbles": _nibbles, "codes": _codes, "block_scale": _scales}
