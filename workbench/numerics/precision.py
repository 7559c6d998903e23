"""The arithmetic that a kernel declares. The names such as "fp16s" are presets of it."""

from dataclasses import dataclass, fields
from typing import Any

from workbench.errors import one_of, require
from workbench.numerics.catalog import SCALED_NAMES, format_name, scaled_format
from workbench.numerics.formats import (
    ACCUMULATORS,
    FLOAT32,
    FLOATS,
    FORMATS,
    ROUNDINGS,
    SMALL_FLOATS,
    Format,
)
from workbench.numerics.scaled import Scaled

WINOGRAD = ("F(2,3)", "F(4,3)", "F(6,3)")
_CHOICES: dict[str, tuple[Any, ...]] = {
    "storage": (*FORMATS, "int8", *SMALL_FLOATS),
    "operands": (None, *FLOATS, "int8"),
    "accumulator": tuple(ACCUMULATORS),
    "intermediates": (None, *FORMATS),
    "rounding": (None, *ROUNDINGS),
    "functions": ("exact", "fast"),
    "algorithm": ("direct", *WINOGRAD),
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
            choose = format_name if name in ("storage", "operands") else one_of
            object.__setattr__(self, name, choose(name, value, _CHOICES[name]))
        require(
            self.format.bits == 16 or not self.packed_only,
            f"packed_only=True needs 16-bit storage, not storage={self.storage!r}.",
        )

    @property
    def is_quantized(self) -> bool:
        return self.storage == "int8"

    @property
    def narrow(self) -> Format | Scaled | None:
        """A storage that only inputs or weights have, while results stay in float32."""
        return SMALL_FLOATS.get(self.storage) or scaled_format(self.storage)

    @property
    def scaled_operands(self) -> Scaled | None:
        return scaled_format("int8_tensor" if self.operands == "int8" else self.operands or "")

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
        return next((name for name, each in self._presets().items() if each == self), None)

    def _presets(self) -> dict[str, "Precision"]:
        """A format's name stands for a precision too."""
        if self.narrow:
            return {self.storage: Precision(storage=self.storage)}
        return PRESETS | {"tf32": _TF32}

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
            theirs = vars(presets[name])
            return [f"{key}={value}" for key, value in vars(self).items() if theirs[key] != value]

        presets = self._presets()
        nearest = min(presets, key=lambda n: (presets[n].storage != self.storage, len(others(n))))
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
_TF32 = Precision(operands="tf32")
FORMAT_PRECISIONS = ("tf32", *SMALL_FLOATS, *SCALED_NAMES)


def as_precision(value: Any) -> Precision:
    if isinstance(value, Precision):
        return value
    name = format_name("precision", value, (*PRESETS, "tf32", *SMALL_FLOATS))
    return _TF32 if name == "tf32" else PRESETS.get(name) or Precision(storage=name)
