"""Where real ncnn disagrees with a reference, and why. One module per layer family.

Each module's CAUSES maps a layer to (applies, cause) pairs, where `applies` takes a case.
"""

import importlib
import pkgutil

TRACED_IN = "1.0.20261020"


def cause_for(case):
    for module in pkgutil.iter_modules(__path__):
        causes = importlib.import_module(f"{__name__}.{module.name}").CAUSES
        for applies, cause in causes.get(case.layer, ()):
            if applies(case):
                return cause
    return None
