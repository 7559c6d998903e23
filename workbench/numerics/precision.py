"""The arithmetic that a kernel declares. The names such as "fp16s" are presets of it."""

from dataclasses import dataclass, fields
from typing import Any

from workbench.errors import one_of, require
from workbench.numerics.formats import ARITHMETIC_FORMATS, FLOAT32, FORMATS, ROUNDINGS, Format

WINOGRAD = ("F(2,3)", "F(4,3)", "F(6,3)")
_CHOICES: dict[str, tuple[Any, ...]] = {
    "storage": (*FORMATS, "int8"),
    "operands": (None, *ARITHMETIC_FORMATS),
    "accumulator": tuple(FORMATS),
    "intermediates": (None, *FORMATS),
    "rounding": (None, *ROUNDINGS),
    "functions": ("exact", "fast"),
    "algorithm": ("direct", *WINOGRAD, "Winograd8", "Strassen"),  # the last two are never guessed
    "packed_only": (False, True),
}


@dataclass(frozen=True, kw_only=True, repr=False)
class Precision:
    """What a kernel stores and computes in. docs/verdicts.md gives the meaning of each field."""

    storage: str = "float32"
    operands: str | None = None
    accumulator: str = "float32"
    intermediates: str | None = None
    rounding: str | None = None
    functions: str = "exact"
    algorithm: str = "direct"
    packed_only: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            value = getattr(value, "__name__", value)  # np.float16 for "float16"
            value = value.replace(" ", "") if isinstance(value, str) else value
            object.__setattr__(self, name, one_of(name, value, _CHOICES[name]))
        require(
            self.format.bits == 16 or not self.packed_only,
            f"packed_only=True needs 16-bit storage, not storage={self.storage!r}.",
        )

    @property
    def is_quantized(self) -> bool:
        return self.storage == "int8"

    @property
    def format(self) -> Format:
        """That of float tensors. A quantised layer's stay in float32."""
        return FORMATS.get(self.storage, FLOAT32)

    def format_at(self, pack: int) -> Format:
        return FLOAT32 if self.packed_only and pack < 4 else self.format

    @property
    def arithmetic(self) -> Format:
        """That of everything but sums. No processor computes functions in bfloat16."""
        is_throughout = self.accumulator == self.storage != "bfloat16"
        return FORMATS[self.accumulator] if is_throughout else FLOAT32

    @property
    def preset(self) -> str | None:
        return next((name for name, each in PRESETS.items() if each == self), None)

    @property
    def spelled(self) -> "str | Precision":
        """As it is given to `precision=`: a preset goes by its name."""
        return self.preset or self

    def changed(self) -> dict[str, Any]:
        values = ((f.name, getattr(self, f.name), f.default) for f in fields(self))
        return {name: value for name, value, default in values if value != default}

    def __repr__(self) -> str:
        keywords = ", ".join(f"{name}={value!r}" for name, value in self.changed().items())
        return f"wb.Precision({keywords})".replace("'", '"')

    def __str__(self) -> str:
        """The nearest preset, and what differs from it."""

        def others(name: str) -> list[str]:
            theirs = vars(PRESETS[name])
            return [f"{key}={value}" for key, value in vars(self).items() if theirs[key] != value]

        nearest = min(PRESETS, key=lambda n: (PRESETS[n].storage != self.storage, len(others(n))))
        return " ".join([nearest, *others(nearest)])


PRESETS = {
    "fp32": Precision(),
    "fp16p": Precision(storage="float16", packed_only=True),
    "fp16s": Precision(storage="float16"),
    "fp16a": Precision(storage="float16", accumulator="float16"),
    "bf16s": Precision(storage="bfloat16"),
    "int8": Precision(storage="int8"),
    "fp64": Precision(storage="float64", accumulator="float64"),
}
PRECISIONS = tuple(PRESETS)
FLOAT_PRECISIONS = PRECISIONS[:5]
SINGLE = PRESETS["fp32"]


def as_precision(value: Any) -> Precision:
    return value if isinstance(value, Precision) else PRESETS[one_of("precision", value, PRESETS)]
