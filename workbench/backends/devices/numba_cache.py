"""numba's cache on disk, made harmless: if it is absent, full or damaged, that costs only a build."""

from contextlib import suppress
from typing import Any

from numba import njit
from numba.core.caching import FunctionCache


class _Forgiving(FunctionCache):
    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # unpickling a damaged file can raise anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(Exception):
            super().save_overload(signature, result)


def with_cache(compiled: Any) -> Any:
    """In place of `cache=True`, for a dispatcher or a cfunc that has compiled nothing yet."""
    with suppress(RuntimeError):  # there is no folder that it may write to
        compiled._cache = _Forgiving(compiled.__wrapped__)
    return compiled


def cached_njit(function: Any) -> Any:
    return with_cache(njit(nogil=True, error_model="numpy")(function))
