"""An LLVM vector as a numba type.

numba does not vectorise loops over a pack well, and has no float16. A `Vec` emits vector
instructions as it is used. `traced` makes a plain function over `Vec`s callable from a kernel: it
runs once, while the kernel compiles, and leaves its instructions inline.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

I32, I64, F32, F16 = ir.IntType(32), ir.IntType(64), ir.FloatType(), ir.HalfType()
# In order of promotion. "half" is held in float32 and rounded to float16 after every operation.
ELEMENTS = {"bool": ir.IntType(1), "index": I64, "int": I32, "float": F32, "half": F32}
_KINDS = list(ELEMENTS)
SCALAR = 0  # the width of a plain number from the kernel


def llvm_type(element: ir.Type, width: int) -> ir.Type:
    return ir.VectorType(element, width) if width else element


class Vec:
    """`width` lanes of one `kind`. One lane, or a plain number, spreads over a wider operand."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value, kind: str, width: int) -> None:
        self.builder, self.value, self.kind, self.width = builder, value, kind, width

    @property
    def is_float(self) -> bool:
        return self.kind in ("float", "half")

    def holding(self, value: ir.Value, kind: str | None = None) -> Vec:
        return Vec(self.builder, value, kind or self.kind, self.width)

    def result(self, value: ir.Value) -> Vec:
        """The outcome of an operation, rounded if the arithmetic is float16."""
        if self.kind == "half":
            short = self.builder.fptrunc(value, llvm_type(F16, self.width))
            value = self.builder.fpext(short, value.type)
        return self.holding(value)

    def to(self, kind: str) -> Vec:
        """Convert the values. Floats go to integers towards zero."""
        builder, target = self.builder, llvm_type(ELEMENTS[kind], self.width)
        if target == self.value.type:
            return self.holding(self.value, kind)
        if kind == "bool":
            return self != 0
        if kind in ("float", "half"):
            convert = builder.uitofp if self.kind == "bool" else builder.sitofp
        elif self.is_float:
            convert = builder.fptosi
        else:
            convert = {"bool": builder.zext, "index": builder.trunc, "int": builder.sext}[self.kind]
        return self.holding(convert(self.value, target), kind)

    def bitcast(self, kind: str) -> Vec:
        target = llvm_type(ELEMENTS[kind], self.width)
        return self.holding(self.builder.bitcast(self.value, target), kind)

    def spread(self, width: int) -> Vec:
        if width == self.width:
            return self
        builder, value = self.builder, self.value
        if self.width == SCALAR:
            value = builder.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0))
        mask = ir.VectorType(I32, width)(None)
        return Vec(builder, builder.shuffle_vector(value, value, mask), self.kind, width)

    def intrinsic(self, name: str, *others: Vec) -> ir.Value:
        """Call llvm.<name>, which takes and gives this vector's type."""
        element, type_ = ELEMENTS[self.kind].intrinsic_name, self.value.type
        suffix = f"v{self.width}{element}" if self.width else element
        signature = ir.FunctionType(type_, [type_] * (1 + len(others)))
        function = cgutils.get_or_insert_function(
            self.builder.module, signature, f"llvm.{name}.{suffix}"
        )
        return self.builder.call(function, [self.value, *(other.value for other in others)])

    def __bool__(self) -> bool:
        raise TypeError("A vector has no single truth value: use where().")

    def __neg__(self) -> Vec:
        return self.holding(self.builder.fneg(self.value)) if self.is_float else self * -1

    def __abs__(self) -> Vec:
        if self.is_float:
            return self.holding(self.intrinsic("fabs"))
        return self.holding(self.builder.select((self < 0).value, (-self).value, self.value))

    def __invert__(self) -> Vec:
        return self ^ (True if self.kind == "bool" else -1)

    # Defined below, from one table.
    __add__: Any
    __sub__: Any
    __mul__: Any
    __truediv__: Any
    __floordiv__: Any
    __mod__: Any
    __and__: Any
    __or__: Any
    __xor__: Any
    __lshift__: Any
    __rshift__: Any
    __radd__: Any
    __rsub__: Any
    __rmul__: Any
    __rtruediv__: Any
    __lt__: Any
    __le__: Any
    __gt__: Any
    __ge__: Any
    __eq__: Any
    __ne__: Any


def unified(*operands: Any) -> list[Vec]:
    """The operands, Python numbers among them, at their widest width and highest kind."""
    builder = next(x.builder for x in operands if isinstance(x, Vec))

    def lift(x: Any) -> Vec:
        if isinstance(x, Vec):
            return x
        kind = {bool: "bool", int: "index"}.get(type(x), "float")
        return Vec(builder, ELEMENTS[kind](x), kind, SCALAR)

    vectors = [lift(x) for x in operands]
    kind = max((x.kind for x in vectors), key=_KINDS.index)
    width = max(x.width for x in vectors)
    if kind == "index" and width:
        kind = "int"
    return [x.to(kind).spread(width) for x in vectors]


def _arithmetic(for_floats: str, for_integers: str) -> Callable[[Any, Any], Vec]:
    def emit(left: Any, right: Any) -> Vec:
        a, b = unified(left, right)
        instruction = for_floats if a.is_float else for_integers
        if not instruction:
            raise TypeError(f"{for_floats or for_integers} does not take {a.kind} vectors.")
        return a.result(getattr(a.builder, instruction)(a.value, b.value))

    return emit


def _comparison(symbol: str) -> Callable[[Any, Any], Vec]:
    def emit(left: Any, right: Any) -> Vec:
        a, b = unified(left, right)
        on_floats = a.builder.fcmp_unordered if symbol == "!=" else a.builder.fcmp_ordered
        compare = on_floats if a.is_float else a.builder.icmp_signed
        return a.holding(compare(symbol, a.value, b.value), "bool")

    return emit


# Integer // and % round towards zero, as in C.
_ARITHMETIC = {
    "add": _arithmetic("fadd", "add"),
    "sub": _arithmetic("fsub", "sub"),
    "mul": _arithmetic("fmul", "mul"),
    "truediv": _arithmetic("fdiv", ""),
    "floordiv": _arithmetic("", "sdiv"),
    "mod": _arithmetic("frem", "srem"),
    "and": _arithmetic("", "and_"),
    "or": _arithmetic("", "or_"),
    "xor": _arithmetic("", "xor"),
    "lshift": _arithmetic("", "shl"),
    "rshift": _arithmetic("", "ashr"),
}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


class Traceable(types.Type):
    """A numba type that traced functions can take."""

    def enter(self, builder: ir.IRBuilder, value: ir.Value) -> Any:
        raise NotImplementedError


class VecType(Traceable):
    def __init__(self, kind: str, width: int) -> None:
        self.kind, self.width = kind, width
        super().__init__(f"Vec({kind} x {width})")

    def enter(self, builder: ir.IRBuilder, value: ir.Value) -> Vec:
        return Vec(builder, value, self.kind, self.width)


@register_model(VecType)
class _VecModel(models.PrimitiveModel):
    def __init__(self, manager: Any, type_: VecType) -> None:
        super().__init__(manager, type_, llvm_type(ELEMENTS[type_.kind], type_.width))


_PLAIN = {"bool": types.boolean, "index": types.int64, "int": types.int32}


def _trace(function: Callable[..., Any], builder: ir.IRBuilder, kinds: Any, values: Any) -> Any:
    def enter(type_: Any, value: ir.Value) -> Any:
        if isinstance(type_, Traceable):
            return type_.enter(builder, value)
        if isinstance(type_, types.UniTuple):
            return tuple(enter(type_.dtype, x) for x in cgutils.unpack_tuple(builder, value))
        kind = {types.Boolean: "bool", types.Float: "float"}.get(type(type_), "index")
        plain = _PLAIN.get(kind, types.float32)
        return Vec(
            builder, cpu_target.target_context.cast(builder, value, type_, plain), kind, SCALAR
        )

    return function(*map(enter, kinds, values))


def _result_type(function: Callable[..., Any], kinds: Any) -> Any:
    """Found by tracing into a scratch module."""
    signature = ir.FunctionType(
        ir.VoidType(), [cpu_target.target_context.get_value_type(k) for k in kinds]
    )
    scratch = ir.Function(ir.Module(), signature, "scratch")
    builder = ir.IRBuilder(scratch.append_basic_block())
    return _type_of(_trace(function, builder, kinds, scratch.args))


def _type_of(result: Any) -> Any:
    if result is None:
        return types.none
    if isinstance(result, tuple):
        return types.UniTuple(_type_of(result[0]), len(result))
    if result.width == SCALAR:
        return _PLAIN.get(result.kind, types.float32)
    return VecType(result.kind, result.width)


def _register(key: Any, function: Callable[..., Any], *patterns: tuple[Any, ...]) -> None:
    known: dict[Any, Any] = {}
    is_operator = key is not function

    class Template(AbstractTemplate):
        def generic(self, args: Any, keywords: Any) -> Any:
            kinds = tuple(map(types.unliteral, args))
            items = (
                k.dtype if isinstance(k, types.UniTuple) and not is_operator else k for k in kinds
            )
            usable = all(isinstance(k, Traceable | types.Number | types.Boolean) for k in items)
            if (
                keywords
                or not usable
                or (is_operator and not any(isinstance(k, VecType) for k in kinds))
            ):
                return None
            if kinds not in known:
                known[kinds] = _result_type(function, kinds)(*kinds)
            return known[kinds]

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        result = _trace(function, builder, signature.args, values)
        if isinstance(result, tuple):
            return cgutils.pack_array(builder, [x.value for x in result])
        return context.get_dummy_value() if result is None else result.value

    Template.key = key
    infer_global(key, types.Function(Template))
    for pattern in patterns:
        lower_builtin(key, *pattern)(lower)


def traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let kernels call `function`. Other traced functions call it as plain Python.

    It may take and give tuples of like vectors, which stay in registers. Its loops are unrolled.
    """
    _register(function, function, (types.VarArg(types.Any),))
    return function


def _define_operators() -> None:
    plain = (types.Number, types.Boolean)
    pairs = [(VecType, VecType), *((VecType, k) for k in plain), *((k, VecType) for k in plain)]
    for name, emit in _ARITHMETIC.items():
        setattr(Vec, f"__{name}__", emit)
        setattr(Vec, f"__r{name}__", lambda self, other, emit=emit: emit(other, self))
        _register(getattr(operator, f"__{name}__"), emit, *pairs)
        _register(getattr(operator, f"__i{name}__"), emit, *pairs)
    for name, symbol in _COMPARISONS.items():
        setattr(Vec, f"__{name}__", _comparison(symbol))
        _register(getattr(operator, name), _comparison(symbol), *pairs)
    for key, method in (
        (operator.neg, Vec.__neg__),
        (operator.invert, Vec.__invert__),
        (abs, Vec.__abs__),
    ):
        _register(key, method, (VecType,))


_define_operators()
