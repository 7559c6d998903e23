"""Other libraries' exceptions as ours."""

from collections.abc import Iterator
from contextlib import contextmanager

from workbench.errors import WorkbenchError


@contextmanager
def from_library(doing: str) -> Iterator[None]:
    """onnx and PyTorch raise many kinds of exception for a bad model."""
    try:
        yield
    except (WorkbenchError, OSError):
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0][:300]
        raise WorkbenchError(f"{doing} ({type(error).__name__}: {cause}).") from error
