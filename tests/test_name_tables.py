"""Every row of the tables of other engines' names is filled, and names a test that exists."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/names-*.md")), ids=lambda page: page.name)
def test_a_test_stands_behind_each_row(page):
    lines = page.read_text("utf-8").splitlines()
    rows = [line for line in lines if line.startswith("|") and not re.match(r"\| ?(Name|-)", line)]
    assert rows
    for row in rows:
        name, here, test = (cell.strip() for cell in re.split(r"(?<!\\)\|", row)[1:-1])
        file, function = re.search(r"(tests/\S+\.py)::(\w+)", test).groups()
        assert name and here, row
        assert f"def {function}(" in (ROOT / file).read_text("utf-8"), row
