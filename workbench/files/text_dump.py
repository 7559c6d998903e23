"""Numbers printed as text: by printf, numpy, PyTorch or a spreadsheet."""

import re
from dataclasses import dataclass

import numpy as np

from workbench.errors import require
from workbench.numerics.arrays import Array
from workbench.numerics.formats import FLOAT16, FLOAT32

_NUMBER = re.compile(
    r"[+-]?(?:(?P<whole>[0-9]*)\.?(?P<part>[0-9]*)(?:e(?P<power>[+-]?[0-9]{1,4}))?|inf|infinity|nan)",
    re.IGNORECASE,
)
_RULE = re.compile(r"\s*(-{3,}|={3,})\s*")  # ncnn's pretty_print ends each channel with one
_MICROSOFT = re.compile(r"1\.#(INF|IND|QNAN|SNAN)0*")
_WRAPPING = re.compile(
    r"(^|\s)#(?!N/A|[A-Z/0]+[!?]).*|\b(np\.)?(array|tensor)\(|\b(dtype|device|grad_fn)=[^\s,)]+|(?<=nan)\(\w*\)|(?<=[0-9.])f\b"
)
_SEPARATORS = re.compile(r'[\s,;\[\](){}"]+')
_BARE_COMMA = re.compile(r"[0-9],[0-9]")
_OTHER_SEPARATOR = re.compile(r'[0-9]"?[ \t;]+"?[+-]?[0-9]|"[+-]?[0-9]+,[0-9]')
_ONE_WITH_A_COMMA = re.compile(r"[+-]?[0-9]+(,[0-9]+([eE][+-]?[0-9]+)?)?")
_EMPTY_FIELD = re.compile(r"(^|[0-9.] *[,;]) *[,;][ ,;]*[+-]?[0-9.]")
_ACCOUNTING = re.compile(r"\([0-9.]+\)")
_SAMPLE, _FEWEST_TELLING = 256, 4  # different values
_BY_CHANCE = 1e-3


@dataclass(frozen=True)
class Printed:
    values: Array  # rows by columns if the text is a table, else flat
    digits: int  # the most significant digits that any number has
    last_place: int  # the lowest power of ten that any number shows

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
    distinct = np.unique(values[np.isfinite(values)])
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


def parse_numbers(text: str) -> Printed:
    rows, digits, last_place = [], 1, 0
    require(
        "," not in text or not all(map(_ONE_WITH_A_COMMA.fullmatch, text.split())),
        "its numbers seem to have decimal or thousands commas. Print with decimal points alone;"
        " if they are two columns, put a space after each comma.",
    )
    for number, line in enumerate(text.split("\n"), 1):
        line = _MICROSOFT.sub(lambda found: "inf" if found[1] == "INF" else "nan", line)
        line = _WRAPPING.sub(" ", line).replace("\u2212", "-")
        if _RULE.fullmatch(line):
            continue
        at = f"line {number}"
        require("..." not in line, f"{at} has '...': the printer left values out. Print them all.")
        require(
            not (_BARE_COMMA.search(line) and _OTHER_SEPARATOR.search(line)),
            f"{at}, {line.strip()[:40]!r}, seems to have decimal or thousands commas. Print with"
            " decimal points alone, as the C locale does.",
        )
        require(not _EMPTY_FIELD.search(line), f"{at} has an empty field before a number.")
        require(
            not _ACCOUNTING.search(line),
            f"{at} has a lone number in parentheses. If it is negative, use a minus sign.",
        )
        words = [word for word in _SEPARATORS.split(line) if word]
        for word in words:
            found = _NUMBER.fullmatch(word)
            require(
                found and (found["whole"] is None or found["whole"] or found["part"]),
                f"{at} has {word[:40]!r}, which is not a number. Remove the line, or start it with #.",
            )
            if found and found["whole"] is not None:
                digits = max(digits, len((found["whole"] + found["part"]).lstrip("0")))
                last_place = min(last_place, int(found["power"] or 0) - len(found["part"]))
        if words:
            rows.append(np.array([float(word) for word in words]))
    require(rows, "it holds no numbers.")
    is_table = len({len(row) for row in rows}) == 1 and min(len(rows), len(rows[0])) > 1
    return Printed(np.stack(rows) if is_table else np.concatenate(rows), digits, last_place)
