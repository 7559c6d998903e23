import os
from functools import cache

import pytest

from benchmarks import language_faults

lacking = cache(language_faults.lacking)


@pytest.fixture(scope="session")
def needs():
    """Skips a test, unless WORKBENCH_TEST_LANGUAGES promises that the language runs here."""

    def needs(language):
        if reason := lacking(language):
            assert language not in os.environ.get("WORKBENCH_TEST_LANGUAGES", "").split(), reason
            pytest.skip(reason)

    return needs
