"""How the user's code travels to another process."""

import sys
import threading
from typing import Any

from workbench.backends.process.transfer import Beside
from workbench.backends.process.triton_pickling import teach_pickle
from workbench.errors import WorkbenchError
from workbench.user_code import is_users

_pickling = threading.RLock()


def pickled(task: Any, *functions: Any, beside: Beside | None = None) -> bytes:
    """A user's `functions` travel by value: the worker may not be able to import them."""
    import cloudpickle

    teach_pickle()
    modules = {sys.modules.get(getattr(each, "__module__", None) or "") for each in functions}
    by_value = [module for module in modules if is_users(getattr(module, "__file__", None))]
    _pickling.acquire()  # the list of such modules is global
    for module in by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(task, buffer_callback=beside)
    except Exception as error:
        raise WorkbenchError(
            f"The kernel cannot be sent to the worker process: {error}. Create such objects inside"
            " the function, or run it in this process with wb.backend(kernel, isolate=False)."
        ) from error
    finally:
        for module in by_value:
            cloudpickle.unregister_pickle_by_value(module)
        _pickling.release()
