"""Triton's interpreter, for tensors that are not on a GPU, whether or not TRITON_INTERPRET is set.

By itself it follows any pointer, computes on the bits of bfloat16 as integers, and truncates to it.
Here each access is checked, and bfloat16 is computed and rounded as a GPU does.
"""

import inspect
import linecache
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter, jit

from workbench.errors import Unsupported
from workbench.user_code import is_ours

_ARITHMETIC = ("binary_op", "ternary_op", "unary_op", "create_fma", "create_dot")
_ACCESSES = {  # where the pointers and the mask are among the arguments of each
    "create_masked_load": (0, 1, "reads"),
    "create_masked_store": (0, 2, "writes"),
    "create_atomic_rmw": (1, 3, "updates"),
}
_LEAST_ADDRESS = 1 << 32


@lru_cache(maxsize=256)
def _interpreted(function: Any) -> Any:
    names = inspect.getclosurevars(function).globals.values()
    homes = (getattr(each, "__module__", None) or getattr(each, "__name__", "") for each in names)
    if "libdevice" in function.__code__.co_names or any("libdevice" in str(x) for x in homes):
        raise Unsupported(f"{function.__name__} uses libdevice, which Triton has only on a GPU")
    return interpreter.InterpretedFunction(function)


def launch(run: Callable[..., Any], kernel: Any, given: dict[str, Any], damage: list[str]) -> Any:
    """`run` launches an interpreted function. `given` has the kernel's tensors by name."""
    builder, prepared = interpreter.interpreter_builder, set()
    patch_language = interpreter._patch_lang
    with ExitStack() as undo:

        def replace(owner: Any, name: str, value: Any) -> None:
            undo.enter_context(patch.object(owner, name, value, create=True))

        def prepare(function: Any) -> Any:
            """Triton makes its language interpret. That is undone here, all of it and in order."""
            undo.callback(getattr(patch_language(function), "restore", bool))
            # Its own fails from numpy 2.4, in every `range` over an argument.
            replace(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
            return SimpleNamespace(restore=bool)

        def call(function: Any, *args: Any, **keywords: Any) -> Any:
            if id(function.fn.__globals__) not in prepared:  # Triton would do it at every call
                prepared.add(id(function.fn.__globals__))
                prepare(function.fn)
            return _interpreted(function.fn).rewrite()(*args, **keywords)

        replace(interpreter, "_patch_lang", prepare)
        for kind in (jit.JITFunction, interpreter.InterpretedFunction):
            replace(kind, "__call__", call)
        replace(jit.JITFunction, "__get__", _as_a_method)
        for name in _ARITHMETIC:
            replace(builder, name, partial(_in_float32, getattr(builder, name)))
        replace(builder, "cast_impl", partial(_cast, builder.cast_impl))
        replace(builder, "get_bf16", lambda value: _narrowed(np.array([value], np.float32)))
        replace(interpreter.ReduceOps, "apply", _reduced(interpreter.ReduceOps.apply))
        for name in _ACCESSES if given and not any(map(_holds_addresses, given.values())) else ():
            replace(builder, name, partial(_checked, getattr(builder, name), name, given, damage))
        with _unwrapped():
            return run(_interpreted(kernel.fn))


def _as_a_method(function: Any, owner: Any, kind: Any = None) -> Any:
    """For x.sum(), which only Triton's compiler would bind."""
    return partial(function, owner) if isinstance(owner, tl.tensor) else function


@contextmanager
def _unwrapped() -> Iterator[None]:
    """The interpreter wraps an error, and so hides the kernel's line."""
    try:
        yield
    except interpreter.InterpreterError as error:
        cause: Any = error
        while isinstance(cause, interpreter.InterpreterError) and cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, NotImplementedError):
            raise Unsupported(f"Triton's interpreter cannot run it: {cause}") from None
        raise cause from None


def _holds_addresses(tensor: Any) -> bool:
    """Then the kernel may follow those too."""
    is_wide = tensor.element_size() == 8 and not tensor.is_floating_point() and tensor.numel()
    return bool(is_wide and tensor.numpy().min() >= _LEAST_ADDRESS)


def _checked(access: Any, kind: str, given: dict[str, Any], damage: list[str], *args: Any) -> Any:
    at, place, verb = _ACCESSES[kind]
    pointers, mask = args[at], args[place]
    size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
    addresses = pointers.data.astype(np.int64)
    ranges = {
        n: (x.untyped_storage().data_ptr(), x.untyped_storage().nbytes()) for n, x in given.items()
    }
    is_outside = np.broadcast_to(mask.data, addresses.shape).astype(bool)
    for start, nbytes in ranges.values():
        is_outside &= (addresses < start) | (addresses + size > start + nbytes)
    if is_outside.any():
        if not damage:
            first = int(addresses[is_outside][0])
            name = min(ranges, key=lambda n: max(ranges[n][0] - first, first - sum(ranges[n])))
            start, nbytes = ranges[name]
            damage.append(
                f"{_line()} {verb} index {(first - start) // size} of {name}, which has"
                f" {nbytes // size} elements. Check its mask."
            )
        inside = interpreter.TensorHandle(mask.data.astype(bool) & ~is_outside, mask.dtype)
        args = (*args[:place], inside, *args[place + 1 :])
    return access(*args)


def _line() -> str:
    for frame, number in traceback.walk_stack(None):
        file = frame.f_code.co_filename
        if not (is_ours(file) or frame.f_globals.get("__name__", "").startswith("triton.")):
            return f"{file.rpartition('/')[2]}:{number} `{linecache.getline(file, number).strip()}`"
    return "the kernel"


def _is_short(value: Any) -> bool:
    return isinstance(value, interpreter.TensorHandle) and value.dtype.scalar == tl.bfloat16


def _widened(value: Any) -> Any:
    if not _is_short(value) or value.data.dtype != np.uint16:
        return value
    wide = (value.data.astype(np.uint32) << 16).view(np.float32)
    return interpreter.TensorHandle(wide, tl.float32)


def _narrowed(values: Any) -> Any:
    short = np.asarray(values).astype(ml_dtypes.bfloat16)
    return interpreter.TensorHandle(short.view(np.uint16), tl.bfloat16)


def _in_float32(operation: Any, *args: Any) -> Any:
    result = operation(*map(_widened, args))
    last = [each for each in args if isinstance(each, interpreter.TensorHandle)][-1]
    return _narrowed(result.data) if _is_short(last) and result.data.dtype == np.float32 else result


def _cast(cast: Any, value: Any, kind: Any) -> Any:
    value = _widened(value)
    return _narrowed(value.data) if kind.scalar == tl.bfloat16 else cast(value, kind)


def _reduced(apply: Any) -> Any:
    def reduced(self: Any, values: Any) -> Any:
        if any(x.dtype == tl.bfloat16 for x in (values if isinstance(values, tuple) else [values])):
            raise Unsupported("Triton's interpreter cannot reduce in bfloat16")
        return apply(self, values)

    return reduced
