"""%%opencl, and how mistakes look in a notebook."""

import pickle

import pytest
from IPython.core.interactiveshell import InteractiveShell

import workbench as wb

CASE = wb.case("TanH", (8, 3, 5))
SOURCE = wb.kernel_source("TanH")
BROKEN = """kernel void f(INPUT(x), OUTPUT(y), const Params p) {
    store(y, 0, load(x, 0) * p.gain);
    store(y, 1, mistyped);
}"""


@pytest.fixture
def shell():
    shell = InteractiveShell(user_ns={"case": CASE, "wb": wb})
    wb.load_ipython_extension(shell)
    return shell


@pytest.fixture
def magic(shell, opencl):
    def run(line, cell, above=""):
        text = f"{above}%%opencl {line} device={opencl.device!r}\n{cell}"
        result = shell.run_cell(text, store_history=True)
        return result.error_in_exec or result.result

    return run


def test_it_checks_the_cell_as_it_is_now(shell, magic):
    cells = (SOURCE.replace("tanh(a)", "sin(a)"), SOURCE)
    assert [magic("mine case, pack=4,", cell).verdict for cell in cells] == ["fail", "pass"]
    assert wb.check(CASE, shell.user_ns["mine"], pack=4).verdict == "pass"


def test_a_sweep_shows_a_compile_error_once_with_the_cells_line(magic):
    sweep = magic("mine case, pack=[1, 4],", BROKEN.replace("p.gain", "2"))
    for text in (str(sweep), sweep._repr_html_(), sweep.problem()):
        assert "kernel.cl:4:" in text and text.count("undeclared identifier") == 1, text


def test_blank_lines_count_as_the_editor_counts_them(magic):
    assert "kernel.cl:5:" in magic("mine case,", "\noops", above="\n\n").log


@pytest.mark.parametrize(
    ("line", "cell", "place"),
    [
        ("mine", BROKEN, "kernel.cl:4:"),
        ("mine args=lambda k: [k.x],", "kernel void f(global float *x) {\n x[0] = 1 }", "cl:3:"),
        ("mine", "// nothing yet", "kernels: none"),
    ],
    ids=["ours", "theirs", "empty"],
)
def test_with_no_case_it_refuses_what_does_not_build(shell, magic, line, cell, place):
    error = magic(line, cell)
    assert isinstance(error, wb.WorkbenchError) and place in str(error)
    assert wb.check(CASE, shell.user_ns["mine"]).verdict == "crash"


def test_with_no_case_it_accepts_what_some_case_would_build(magic):
    cell = """kernel void f(INPUT(a), OUTPUT(b), const Params q) {
        const float8 wide = load(a, 0) * exp(q.gain);
        store(b, q.count % 2 + q.steps[1], wide);
    }"""
    assert magic("mine", cell) is None


@pytest.mark.full
def test_with_no_case_it_accepts_every_built_in_kernel(magic):
    for source in {wb.kernel_source(layer) for layer in wb.layer_names() if has_a_kernel(layer)}:
        assert magic("mine", source) is None, source


def has_a_kernel(layer):
    return wb.check(wb.cases(layer)[0], "opencl", probe=False).verdict != "skip"


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ('wb.case("Relu", (4,))', "Did you mean 'ReLU'"),
        ("wb.shrink(case, second=3)", "Did you mean 'seconds'"),
        ("wb.explore(case, pack=4)", "explore: Unknown argument 'pack'"),
        ('wb.heatmap(case, "raw")', "It takes (result, /, **choices)"),
        ('wb.run(wb.case("ReLU", (4,), data=lambda: 1), "reference")', "positional argument"),
        ('wb.heatmap(wb.compare([1], [1])).savefig("no/such.png")', "no/such.png"),
        ("%%opencl mine case, precision=fp16s\n//", "'fp16s' is not defined"),
        ("%%opencl mine case, locl_size=4\n//", "Did you mean 'local_size'"),
        ('%%opencl mine case, backend="numba"\n//', "Unknown keyword 'backend'"),
    ],
)
def test_a_mistake_shows_the_users_line_and_the_message(shell, capsys, cell, words):
    shell.run_cell(cell)
    shown = capsys.readouterr().out
    assert words in shown and len(shown.splitlines()) <= 8, shown
    assert cell in shown or cell.startswith("%%")


def test_ipythons_frames_are_hidden_wherever_it_is_installed(shell, capsys, monkeypatch):
    monkeypatch.setattr("workbench.user_code._INSTALLED", ())
    shell.run_cell("%%opencl 1\n//")
    assert capsys.readouterr().out.startswith("WorkbenchError: Write")


def test_a_public_function_is_still_an_ordinary_one():
    assert pickle.loads(pickle.dumps(wb.check)) is wb.check
    with pytest.raises(TypeError):
        wb.shrink()
