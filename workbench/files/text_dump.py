"""Numbers printed as text: by printf, numpy, PyTorch or a spreadsheet."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import islice

import numpy as np

from workbench.errors import require
from workbench.files.text_table import Brackets, Row, empty_field, table
from workbench.numerics.arrays import Array
from workbench.numerics.formats import FLOAT16, FLOAT32

SHEETS = (".csv", ".tsv")
TEXT = (".txt", *SHEETS, ".log", ".text")

_NUMBER = re.compile(
    r"[+-]?(?:(?P<whole>[0-9]*)\.?(?P<part>[0-9]*)(?:e(?P<power>[+-]?[0-9]{1,4}))?|inf|infinity|nan)",
    re.IGNORECASE,
)
# ncnn's pretty_print ends each channel with a rule, and Excel is told the separator with sep=.
_RULE = re.compile(r"\s*(-{3,}|={3,}|sep=.)\s*")
_NAME = re.compile(r"(?!(nan?|n/a|null|none|inf|infinity|true|false)$|.*\d\.\d)[^\W\d][^:=]*", re.I)
_MICROSOFT = re.compile(r"1\.#(INF|IND|QNAN|SNAN)0*")
_WRAPPING = re.compile(
    r"(^|\s)#(?!N/A|[A-Z/0]+[!?]).*|\b(np\.)?(array|tensor|float[0-9]+|u?int[0-9]+)\("
    r"|\b(dtype|device|grad_fn|requires_grad)=[^\s,)]+|(?<=nan)\(\w*\)|(?<=[0-9.])f\b"
)
_WORDS = re.compile(r'[\[\]{}]|[^\s,;\[\](){}"]+')
_FIELDS = re.compile(r"[,;\t]")
_GROUPED = re.compile("[0-9][\u00a0\u2009\u202f][0-9]{3}(?![0-9])")
_BARE_COMMA = re.compile(r"[0-9],[0-9]")
_OTHER_SEPARATOR = re.compile(r'[0-9]"?[ \t;]+"?[+-]?[0-9]|"[+-]?[0-9]+,[0-9]')
_ONE_WITH_A_COMMA = re.compile(r"[+-]?[0-9]+(,[0-9]+([eE][+-]?[0-9]+)?)?")
_EMPTY_FIELD = re.compile(r'(^ *[,;]|[0-9.fn]"? *[,;]) *("")? *[,;][ ,;"]*[+-]?[0-9.in]')
_EMPTY_TAB = re.compile(r"\t *\t\s*\S")
_CORNER = re.compile(r' *("")? *[,;]')
_NO_FIELD = re.compile(r' *[,;"\t][\s,;"]*')
_ACCOUNTING = re.compile(r"\([0-9.]+\)")
_SAMPLE, _FEWEST_TELLING = 256, 4  # different values
_BY_CHANCE = 1e-3


@dataclass(frozen=True)
class Printed:
    values: Array  # in the shape of its brackets, or rows by columns if it is a table, or flat
    digits: int  # the most significant digits that any number has
    last_place: int  # the lowest power of ten that any number shows
    is_nested: bool = False  # its shape is that of its brackets

    @property
    def is_coarse(self) -> bool:
        return min(self.digits, -self.last_place) < 3

    def resolution(self, values: Array) -> Array:
        """How far each value may be from the one that was printed, once it is read into float32."""
        with np.errstate(all="ignore"):
            first = np.floor(np.log10(np.abs(values, dtype=np.float64)))
            place = np.fmax(first - self.digits + 1, self.last_place)
            return np.where(np.isfinite(values), (10.0**place + FLOAT32.ulp(values)) / 2, 0)


def as_printed(values: Array) -> Printed | None:
    """How the values were printed, if their few digits show that they came through text."""
    if values.dtype.kind != "f":
        return None
    for tried in (values.ravel()[:: values.size // _SAMPLE**2 + 1], values):  # sorting all is slow
        if (distinct := np.unique(tried[np.isfinite(tried)])).size > _SAMPLE:
            break
    some = distinct[:: distinct.size // _SAMPLE + 1]
    # Whole numbers, halves and the like are short in binary too, and a kernel may well make them.
    telling = some[(FLOAT16.round(some) != some) & (np.rint(some) != some)]
    if not telling.size:
        return None
    printed = parse_numbers(" ".join(np.format_float_scientific(each, trim="-") for each in some))
    chance = np.prod(np.minimum(FLOAT32.ulp(telling) / printed.resolution(telling), 1))
    # A few short numbers may be a faulty kernel's constants.
    is_telling = telling.size >= _FEWEST_TELLING or printed.digits > _FEWEST_TELLING
    return printed if is_telling and chance < _BY_CHANCE else None


def parse_numbers(text: str, is_sheet: bool = False, sizes: Collection[int] = ()) -> Printed:
    """`sizes` are the numbers of values that are expected, if any are."""
    rows: list[Row] = []
    brackets, digits, last_place = Brackets(), 1, 0
    require(
        "," not in text
        or not all(map(_ONE_WITH_A_COMMA.fullmatch, text.split()))
        or (is_sheet and 2 * text.count(",") in sizes),
        "its numbers seem to have decimal or thousands commas. Print with decimal points alone;"
        " if they are two columns, put a space after each comma.",
    )
    lines = text.split("\n")
    for number, line in enumerate(lines, 1):
        line = _MICROSOFT.sub(lambda found: "inf" if found[1] == "INF" else "nan", line)
        line = _WRAPPING.sub(" ", line).replace("\u2212", "-")
        if _RULE.fullmatch(line):
            continue
        has_corner = bool(_CORNER.match(line)) or (is_sheet and line.startswith("\t"))
        if is_sheet and not rows and (names := _count_names(line, islice(lines, number, None))):
            zeros = np.zeros(names, bool)
            rows.append(Row(number, zeros, zeros, has_corner, is_names=True))
            continue
        at = f"line {number}"
        require("..." not in line, f"{at} has '...': the printer left values out. Print them all.")
        require(
            not (_BARE_COMMA.search(line) and _OTHER_SEPARATOR.search(line)),
            f"{at}, {line.strip()[:40]!r}, seems to have decimal or thousands commas. Print with"
            " decimal points alone, as the C locale does.",
        )
        require(not _GROUPED.search(line), f"{at} seems to have spaces between its thousands.")
        require(
            not (_EMPTY_FIELD.search(line) or (is_sheet and _EMPTY_TAB.search(line))),
            empty_field(number),
        )
        require(
            not _ACCOUNTING.search(line),
            f"{at} has a lone number in parentheses. If it is negative, use a minus sign.",
        )
        values, is_whole = [], []
        for word in _WORDS.findall(line):
            brackets.add(word)
            if word in "[]{}":
                continue
            found = _NUMBER.fullmatch(word)
            require(
                found and (found["whole"] is None or found["whole"] or found["part"]),
                f"{at} has {word[:40]!r}, which is not a number. Remove the line, or start it with #.",
            )
            if found and found["whole"] is not None:
                digits = max(digits, len((found["whole"] + found["part"]).lstrip("0")))
                last_place = min(last_place, int(found["power"] or 0) - len(found["part"]))
            values.append(float(word))
            is_whole.append(word.lstrip("+-").isdigit())
        if values or _NO_FIELD.fullmatch(line):
            ends_empty = line.rstrip(" ").endswith((",", ";", "\t", '""'))
            rows.append(Row(number, np.array(values), np.array(is_whole), has_corner, ends_empty))
    numbers = [row.values for row in rows if not row.is_names]
    require(any(map(len, numbers)), "it holds no numbers.")
    if shape := brackets.shape():
        flat = np.concatenate(numbers)
        return Printed(flat.reshape(shape), digits, last_place, is_nested=True)
    return Printed(table(rows, is_sheet, sizes), digits, last_place)


def _count_names(line: str, following: Iterable[str]) -> int:
    """How many columns the line names: 0 unless it is all different words, and none is a value."""
    names = [name for field in _FIELDS.split(line) if (name := field.strip().strip('"'))]
    if not names or len(set(names)) < len(names) or not all(map(_NAME.fullmatch, names)):
        return 0
    below = _FIELDS.split(next(filter(str.strip, following), ""))
    is_title = len(names) == 1 and len(below) > 2  # one name may be above an index and a column
    return 0 if is_title else len(names)
