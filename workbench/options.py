"""How a case is run. Every function takes these as keywords, under the same names."""

from dataclasses import dataclass, fields, replace
from typing import Any

from workbench.errors import known_names, one_of, require, whole_number
from workbench.numerics.formats import ROUNDINGS
from workbench.numerics.precision import Precision, as_precision

PACKS = (1, 4, 8, 16)

_CHOICES = {"pack": PACKS, "rounding": (None, *ROUNDINGS)}


@dataclass(frozen=True, kw_only=True)
class Options:
    """docs/api.md gives the meaning of each option."""

    pack: int = 1
    precision: str | Precision = "fp32"
    pad_channels: bool = False
    rounding: str | None = None
    shape_hint: bool = False
    threads: int = 1
    pack_inputs: bool = True
    cast_inputs: bool = True

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name == "threads":
                value = whole_number(name, value, 1)
            elif name == "precision":
                value = as_precision(value).spelled
            else:
                value = one_of(name, value, _CHOICES.get(name, (False, True)))
            object.__setattr__(self, name, value)
        stores = as_precision(self.precision).rounding
        require(
            len({self.rounding, stores} - {None}) < 2,
            f"rounding={self.rounding!r} contradicts the precision's rounding, {stores!r}.",
        )

    @property
    def declared(self) -> Precision:
        """The precision as a record, with `rounding` in it."""
        precision = as_precision(self.precision)
        return replace(precision, rounding=self.rounding) if self.rounding else precision

    def changed(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        return {
            f.name: getattr(self, f.name)
            for f in fields(self)
            if getattr(self, f.name) != f.default
        }


OPTION_NAMES = tuple(field.name for field in fields(Options))


def parse_options(keywords: dict[str, Any]) -> Options:
    known_names("option", keywords, OPTION_NAMES)
    return Options(**keywords)
