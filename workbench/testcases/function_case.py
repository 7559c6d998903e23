"""A case that is made from the user's own function or module, and the arguments of one call of it."""

from __future__ import annotations

import copy
import dataclasses
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError, require, whole_number
from workbench.layers.domain import Domain
from workbench.layers.record import Layer, Params
from workbench.numerics.arrays import Array, Shape, checked_shape
from workbench.numerics.formats import FLOAT32, FORMATS, SMALL_FLOATS, is_float_type
from workbench.programs.graph import leaf
from workbench.references.recording import Operand, Recording, Reference, record, tracer_for
from workbench.references.tracer import Kind
from workbench.references.trees import leaves, mapped
from workbench.room import require_room
from workbench.testcases import custom, filling
from workbench.testcases.case import LONGEST_LITERAL, Case
from workbench.testcases.literals import NAMELESS, Source, keywords, literal
from workbench.testcases.signatures import accepts, argument_names, name_of, uses_torch
from workbench.testcases.sizes import checked_sizes, is_allowed, sizes_of
from workbench.testcases.spec import Spec, tensor

SETTINGS = ("sizes", "such_that", "data", "seed")
OUT = "out"
_BYTES = 28  # for each element of an input, to record the simplest reference


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor among the arguments."""

    index: int


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FunctionCase(Case):
    """`inputs` has the tensors among the arguments, `given` the settings, and `params` the rest."""

    specs: tuple[Spec, ...]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]  # positional and by keyword, with Slots
    library: str  # the reference's
    updates: tuple[int, ...] = ()  # the inputs that it changes, which are the last outputs
    casts: tuple[str | None, ...] = field(default=())  # the outputs' types, where it says

    @property
    def record(self) -> Layer:
        return custom.RECORD

    @property
    def sizes(self) -> dict[str, int]:
        return sizes_of(self.specs, {})

    @property
    def gpu(self) -> str | None:
        return next((spec.device for spec in self.specs if spec.device.startswith("cuda")), None)

    def varies(self, key: int | str) -> bool:
        return isinstance(key, int) and self.specs[key].varies

    def domain(self, index: int) -> Domain:
        return self.specs[index].bounds(self.sizes)

    def axis_names(self, shape: Shape) -> tuple[str, ...]:
        """An axis is known by its length, and among equal ones by its place from the end."""

        def name(axis: int) -> str:
            alike = {
                (name, i - len(spec.shape))
                for spec in self.specs
                for i, name in enumerate(spec.axes)
                if spec.shape[i] == shape[axis]
            }
            aligned = {name for name, place in alike if place == axis - len(shape)}
            names = {name for name, _ in alike}
            names = aligned if len(names) > 1 or shape[axis] == 1 else names
            return names.pop() if len(names) == 1 else ""

        found = list(map(name, range(len(shape))))
        return tuple(n if n and found.count(n) == 1 else f"axis{i}" for i, n in enumerate(found))

    def call(self, function: Callable[..., Any], tensors: Sequence[Any], **more: Any) -> Any:
        args, given = mapped(
            lambda x: tensors[x.index] if isinstance(x, Slot) else x, self.arguments
        )
        if OUT in given and not accepts(function, OUT, by_default=True):
            given = {name: value for name, value in given.items() if name != OUT}
        return function(*args, **given, **more)

    def recorded(self) -> Recording:
        def kind(spec: Spec) -> Kind:
            if not is_float_type(spec.plain):
                return Kind.CONSTANT
            is_narrow = spec.dtype in FORMATS and FORMATS[spec.dtype].bits == 16
            return Kind.VARYING if spec.varies else Kind.FIXED_NARROW if is_narrow else Kind.FIXED

        function, names = self.reference, {}
        assert function is not None
        if hasattr(function, "named_parameters"):  # a copy, as it may keep state
            function = copy.deepcopy(function)
            held = (*function.named_parameters(), *function.named_buffers())  # type: ignore[attr-defined]
            names = {id(value): name for name, value in held}
        operands = [
            Operand(
                leaf(i, x.shape, s.name, self.axis_names(x.shape), s.dtype),
                x.reshape(s.shape),
                kind(s),
            )
            for i, (s, x) in enumerate(zip(self.specs, self.inputs, strict=True))
        ]

        def call(tensors: list[Any]) -> Any:
            for x, spec in zip(tensors, self.specs, strict=True):
                if spec.requires_grad:
                    x.requires_grad_()
            return self.call(function, tensors)

        def tracer() -> Any:
            made = tracer_for(self.library)()
            made.names = names
            return made

        return record(Reference(call, tracer, self.axis_names, self.gpu), operands)

    def fixed_data(self) -> Any:
        return None  # `holding` never changes it

    def holding(self, inputs: Sequence[Array], weights: Mapping[str, Array]) -> FunctionCase:
        def held(index: int, own: Array, other: Array) -> Array:
            spec = self.specs[index]
            if not spec.varies or np.array_equal(own, other):  # its own may lie outside the domain
                return own
            if (low := spec.hidden) is not None:  # it stays a mask, though it may hide more
                return np.where(np.isneginf(other), low, own).astype(own.dtype)
            return self.domain(index).fit(other).astype(own.dtype)

        arrays = tuple(map(held, range(len(inputs)), self.inputs, inputs))
        specs = tuple(
            spec if np.array_equal(x, own) else spec.holding(x)
            for spec, x, own in zip(self.specs, arrays, self.inputs, strict=True)
        )
        return self.holding_specs(specs)

    def holding_specs(self, specs: Sequence[Spec]) -> FunctionCase:
        """The same call, on the examples of those that are new."""
        inputs = (
            own if new is old or new.values is None else new.values.reshape(own.shape)
            for new, old, own in zip(specs, self.specs, self.inputs, strict=True)
        )
        return dataclasses.replace(self, inputs=tuple(inputs), specs=tuple(specs))

    def with_specs(self, specs: Sequence[Spec], **changes: Any) -> FunctionCase:
        reference = changes.pop("reference", self.reference)
        settings = {**self.given, **{n: changes.pop(n) for n in SETTINGS if n in changes}}
        args, given = mapped(lambda x: specs[x.index] if isinstance(x, Slot) else x, self.arguments)
        return _made(reference, args, {**given, **changes}, settings)

    def replace(self, **changes: Any) -> FunctionCase:
        """Made again with other `sizes`, settings or keywords, or with other `inputs` (a list)."""
        specs, inputs = list(self.specs), changes.pop("inputs", None)
        if inputs is not None:
            require(
                isinstance(inputs, list | tuple) and len(inputs) == len(specs),
                f"inputs must be a list with a shape or an array for each of {len(specs)} tensors.",
            )
            specs = list(map(_changed, specs, inputs))
        sizes = checked_sizes(changes.pop("sizes", {}), specs)
        for i, spec in enumerate(specs):
            pairs = zip(spec.axes, spec.shape, strict=True)
            specs[i] = spec.with_shape(tuple(sizes.get(axis, n) for axis, n in pairs))
        return self.with_specs(specs, **changes)

    def answered(self, outputs: Sequence[Array], types: Sequence[str]) -> FunctionCase:
        """As a kernel that gave these sees it.

        Its own output types count, unless they throw away precision that the inputs have. If it
        updates none of the inputs, the reference's updates are taken for scratch work.
        """
        case, returned = self, len(self.output_shapes) - len(self.updates)
        pairs = zip(outputs[returned:], (self.inputs[i] for i in self.updates), strict=False)
        if (
            returned
            and self.updates
            and all(np.array_equal(y, x, equal_nan=True) for y, x in pairs)
        ):
            recording = self.recording
            program = dataclasses.replace(
                recording.program, outputs=recording.program.outputs[:returned]
            )
            names = " and ".join(self.specs[i].name for i in self.updates)
            notes = (
                *recording.notes,
                f"The reference also changes {names}, and the kernel does not.",
            )
            case = dataclasses.replace(
                self,
                output_shapes=self.output_shapes[:returned],
                updates=(),
                recordings={None: Recording(program, recording.types, (), notes)},
            )
        is_quantised = {bool(s.scaled) for s in self.specs if is_float_type(s.plain)} == {
            True
        } or any(np.dtype(s.plain).itemsize == 1 and s.dtype != "bool" for s in self.specs)
        coarsest = max(FORMATS.get(s.dtype, FLOAT32).epsilon for s in self.specs)

        def chosen(said: str | None, given: str, y: Array) -> str:
            usual = said or self.dtype
            if said not in (None, "float32") or given not in FORMATS:
                return usual
            if FORMATS[given].epsilon < FORMATS[usual].epsilon:  # unless it was only widened
                return usual if np.array_equal(FORMATS[usual].round(y), y, True) else given
            return given if is_quantised or FORMATS[given].epsilon <= coarsest else usual

        types = tuple(map(chosen, self.casts, types, outputs))
        # With too few outputs, the verdict will be about their number.
        return dataclasses.replace(
            case, result_types=types * (len(types) >= len(case.output_shapes))
        )

    def generated(self, **changes: Any) -> FunctionCase:
        """Without its examples' values, where a check may replace those."""
        specs = [dataclasses.replace(s, values=None) if s.is_an_example else s for s in self.specs]
        return self.with_specs(specs, **changes)

    def allows(self, sizes: Mapping[str, int]) -> bool:
        blocks = ((s.axes[-1], s.scaled.block) for s in self.specs if s.scaled)
        is_whole = not any(sizes.get(axis, 0) % block for axis, block in blocks)
        return is_whole and is_allowed(self.given.get("such_that"), {**self.sizes, **sizes})

    def source(self, longest: float = LONGEST_LITERAL, spell: Any = literal) -> str | None:
        if any(spec.values is not None and spec.values.size > longest for spec in self.specs):
            return None
        functions = (self.reference, *filter(callable, self.given.values()))
        if spell is literal and NAMELESS in map(literal, functions):
            return None
        spelt = [Source(spec.source(spell)) for spec in self.specs]
        args, given = mapped(lambda x: spelt[x.index] if isinstance(x, Slot) else x, self.arguments)
        settings = {"sizes": self.sizes} if self.sizes else {}
        rest = keywords({**given, **settings, **self.given}, spell)
        return f"wb.case({', '.join([spell(self.reference), *map(spell, args), *rest])})"

    def __str__(self) -> str:
        sizes = ", ".join(f"{name}={n}" for name, n in self.sizes.items())
        shapes = f"({sizes})" if sizes else ", ".join(str(spec.shape) for spec in self.specs)
        return f"{self.layer} {shapes} {', '.join(dict.fromkeys(s.dtype for s in self.specs))}"

    @property
    def __name__(self) -> str:
        shapes = ("x".join(map(str, shape)) for shape in self.input_shapes)
        return "-".join((self.layer, *shapes, self.dtype))


def function_case(reference: Callable[..., Any], /, *args: Any, **given: Any) -> FunctionCase:
    """A keyword that the reference takes is its own, even if it has the name of a setting."""
    settings = {n: given.pop(n) for n in SETTINGS if n in given and not accepts(reference, n)}
    return _made(reference, tuple(map(_shape_as_tensor, args)), given, settings)


def _shape_as_tensor(value: Any) -> Any:
    is_a_shape = isinstance(value, tuple) and value and all(isinstance(n, Integral) for n in value)
    return tensor(value) if is_a_shape else value


def _changed(spec: Spec, source: Any) -> Spec:
    if isinstance(source, tuple):
        return spec.with_shape(source if spec.shape else ())
    new = tensor(source, spec.dtype if spec.is_narrow and not isinstance(source, Spec) else None)
    kept = {"axes": spec.axes, "domain": spec.domain, "fixed": spec.fixed}
    is_alike = new is not source and len(new.shape) == len(spec.shape)
    return dataclasses.replace(new, **kept) if is_alike else new  # type: ignore[arg-type]


def _made(reference: Any, args: Any, given: Any, settings: dict[str, Any]) -> FunctionCase:
    try:
        return _recorded(_unrecorded(reference, args, given, settings))
    except WorkbenchError as error:
        raise type(error)(f"{name_of(reference)}: {error}") from error.__cause__


def _unrecorded(reference: Any, args: Any, given: Any, settings: dict[str, Any]) -> FunctionCase:
    specs: list[Spec] = []

    def slotted(name: str, argument: Any) -> Any:
        first, is_nested = len(specs), len(list(leaves(argument))) > 1

        def slot(value: Any) -> Any:
            if not hasattr(value, "shape") or isinstance(value, np.generic) or callable(value):
                return value
            spec = value if isinstance(value, Spec) else tensor(value)
            specs.append(
                dataclasses.replace(spec, name=name + f"[{len(specs) - first}]" * is_nested)
            )
            return Slot(len(specs) - 1)

        return mapped(slot, argument)

    names = argument_names(reference, len(args))
    arguments = tuple(map(slotted, names, args)), {n: slotted(n, x) for n, x in given.items()}
    require(specs, "there is no tensor among the arguments. Give an array, a shape or a wb.tensor.")
    sizes = sizes_of(specs, checked_sizes(settings.pop("sizes", {}), specs))
    require(is_allowed(settings.get("such_that"), sizes), f"such_that does not hold for {sizes}.")
    specs = [
        s.with_shape(tuple(sizes.get(a, n) for a, n in zip(s.axes, s.shape, strict=True)))
        for s in specs
    ]
    libraries = {spec.library for spec in specs} - {""}
    require(
        len(libraries) < 2, "some tensors are numpy's and some PyTorch's. Use one kind for all."
    )
    shapes = [spec.shape for spec in specs]
    require_room(_BYTES * sum(map(math.prod, shapes)), shapes)
    seed = whole_number("seed", settings.get("seed", 0), 0)
    deciding = [spec for spec in specs if spec.varies] or specs
    coarsest = max((FORMATS.get(s.dtype, FLOAT32) for s in deciding), key=lambda f: f.epsilon)
    plain = dict(zip(names, arguments[0], strict=True)) | arguments[1]
    drawn = [s.drawn(_filled(s, sizes, settings.get("data", "uniform"), seed)) for s in specs]
    return FunctionCase(
        layer=name_of(reference),
        params=Params({n: x for n, x in plain.items() if isinstance(x, int | float | str)}),
        inputs=tuple(values for _, values in drawn),
        weights=Params({}),
        output_shapes=(),
        dtype=coarsest.name.replace("64", "32"),
        strides=tuple(s.strides if min(s.strides or [-1]) >= 0 else None for s in specs),
        reference=reference,
        given_inputs=tuple(s.values if s.is_an_example else s.shape for s in specs),  # type: ignore[misc]
        given=settings,
        specs=tuple(spec for spec, _ in drawn),
        arguments=arguments,
        library=libraries.pop() if libraries else "torch" if uses_torch(reference) else "",
    )


def _filled(spec: Spec, sizes: Mapping[str, int], draw: Any, seed: int) -> Array:
    shape = spec.shape or (1,)
    if spec.values is not None:
        return spec.values.reshape(shape)
    dtype = "float64" if is_float_type(spec.plain) else spec.dtype
    values = filling.filled(spec.name, shape, draw, seed, dtype, spec.bounds(sizes))
    if small := SMALL_FLOATS.get(spec.dtype):
        values = np.where(np.isinf(values), values, values.clip(-small.largest, small.largest))
    return filling.aliased(shape, spec.stored(values), spec.strides)


def _recorded(case: FunctionCase) -> FunctionCase:
    """Where nothing says which library the reference is written for, each is tried."""
    if not case.library:
        with suppress(*[WorkbenchError] * ("torch" in sys.modules)):
            return _recorded(dataclasses.replace(case, library="numpy"))
        case = dataclasses.replace(case, library="torch")
    recording = case.recording
    shapes = (checked_shape("the result", node.shape) for node in recording.program.outputs)
    return dataclasses.replace(
        case, output_shapes=tuple(shapes), updates=recording.updates, casts=recording.types
    )
