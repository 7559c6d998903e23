"""The manual's examples run, and the tests that it cites exist."""

import re
from pathlib import Path

import nbformat
import pytest

from docs.make_layers import built_in, parameters
from workbench.layers.registry import records
from workbench.views.words import WORDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page)], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch, opencl):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for example in examples(page):
        exec(compile(example, str(page), "exec"), names)
    for name, test in names.items():
        if name.startswith("test_"):
            test(test.pytestmark[0].args[1][0])


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_tour_explains_its_words_before_it_uses_them():
    opening = nbformat.read(ROOT / "notebooks" / "01_tour.ipynb", 4).cells[0].source
    assert dict(re.findall(r"\| \*\*(\w+)\*\* \| (.*) \|", opening)) == WORDS


def test_a_test_stands_behind_each_name():
    page = (ROOT / "docs" / "names.md").read_text("utf-8")
    tables = re.findall(r"\| Name \| Here \| Test \|\n.*\n((?:\|.*\n)+)", page)
    rows = "".join(tables).splitlines()
    assert len(rows) > 60
    for row in rows:
        *cells, tests = (cell.strip() for cell in re.split(r"(?<!\\)\|", row)[1:-1])
        cited = re.findall(r"(tests/[\w/]+\.py)::(\w+)", tests)
        assert all(cells) and cited, row
        for file, name in cited:
            assert f"def {name}(" in (ROOT / file).read_text("utf-8"), row


def test_the_layer_table_follows_the_records():
    lines = (ROOT / "docs" / "layers.md").read_text("utf-8").splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if line.startswith("| ")][1:]
    wanted = [(name, built_in(each), parameters(each)) for name, each in sorted(records().items())]
    assert [(row[0], row[1], row[-1]) for row in rows] == wanted, "run python docs/make_layers.py"
