"""The explorer in real JupyterLab, in a real browser."""

import io
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import nbformat
import numpy as np
import pytest
from PIL import Image

from workbench.cli import main

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="there is no Chromium or Chrome on PATH")

CELL = """
import workbench as wb

def mine(case, options):
    (y,) = wb.run(case, "reference", **vars(options))
    if options.pack == 8:
        y[7::8] = 0
    return y

wb.explore(wb.case("Convolution3D", (4, 4, 6, 7), num_output=16, kernel_w=2), mine)
"""


def command(page, name, **arguments):
    page.evaluate(
        "([name, given]) => void jupyterapp.commands.execute(name, given)", [name, arguments]
    )


def run_cell(page, index):
    """Gives its output."""
    page.evaluate(
        "index => { jupyterapp.shell.currentWidget.content.activeCellIndex = index }", index
    )
    command(page, "notebook:run-cell")
    return page.locator(".jp-Cell").nth(index).locator(".jp-OutputArea")


@pytest.fixture
def expect():
    expect = pytest.importorskip("playwright.sync_api").expect
    expect.set_options(timeout=120_000)
    return expect


@contextmanager
def notebook_page(folder, *sources):
    """A page on which a notebook's first cell has been told to run."""
    from playwright.sync_api import sync_playwright

    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(
        nbformat.v4.new_notebook(
            cells=list(map(nbformat.v4.new_code_cell, sources)), metadata=kernel
        ),
        folder / "it.ipynb",
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    token = secrets.token_hex()
    flags = [
        f"--port={port}",
        "--ip=127.0.0.1",
        "--no-browser",
        f"--IdentityProvider.token={token}",
        "--LabApp.expose_app_in_browser=True",
        "--LabApp.news_url=",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
        *(["--allow-root"] if os.geteuid() == 0 else []),
    ]
    settings = {f"JUPYTERLAB_{name}_DIR": str(folder / name) for name in ("SETTINGS", "WORKSPACES")}
    lab = subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *flags],
        cwd=folder,
        env=os.environ | settings,
        stderr=subprocess.DEVNULL,
    )
    try:
        for _ in range(600):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.2)
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=CHROMIUM).new_page(
                viewport={"width": 1500, "height": 1450}
            )
            page.set_default_timeout(120_000)
            page.goto(f"http://127.0.0.1:{port}/lab/tree/it.ipynb?token={token}")
            page.wait_for_function(
                "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
            )
            run_cell(page, 0)
            yield page
    finally:
        lab.terminate()
        lab.wait()


def test_the_explorer_in_jupyterlab(tmp_path, expect):
    with notebook_page(tmp_path, CELL) as page:
        output = page.locator(".jp-OutputArea")
        picture, report = output.locator("img.widget-image"), output.locator(".widget-html pre")

        def changes_to(text, action):
            before = picture.screenshot()
            action()
            expect(report).to_contain_text(text)
            deadline = time.monotonic() + 60
            while picture.screenshot() == before:
                assert time.monotonic() < deadline, "the picture did not change"

        expect(report).to_contain_text("PASS")
        changes_to("FAIL", lambda: output.get_by_label("pack", exact=True).select_option(label="8"))
        expect(report).to_contain_text("c mod 8 = 7")
        changes_to(
            "pack 8, bf16s", lambda: output.get_by_label("precision").select_option(label="bf16s")
        )
        changes_to("PASS", output.get_by_title("pack 4, fp16a").click)
        picture.hover()
        expect(output.get_by_text("expected")).to_contain_text("budget")
        enter(output.get_by_label("shape"), "4, x, y")
        expect(output.get_by_role("alert")).to_contain_text("whole numbers")
        expect(picture).to_be_hidden()
        assert not verdicts(output)


def enter(field, text):
    field.fill(text)
    field.press("Enter")


def verdicts(output):
    return {"pass", "fail", "PASS", "FAIL"} & set(output.inner_text().split())


def is_inside(part, whole):
    inner, outer = part.bounding_box(), whole.bounding_box()
    left, right = inner["x"] - outer["x"], outer["x"] + outer["width"] - inner["x"] - inner["width"]
    return inner["width"] > 30 and min(left, right) > -1


def contrast(part):
    """Between its text and its background, as the pixels have them. WCAG asks for 4.5."""
    pixels = np.asarray(Image.open(io.BytesIO(part.screenshot())).convert("RGB")) / 255
    light = (pixels**2.2 @ (0.2126, 0.7152, 0.0722)).ravel() + 0.05
    return max(light.max() / np.median(light), np.median(light) / light.min())


SLOW = """
import pathlib, time, numpy as np, workbench as wb

def slow(case, options):
    while pathlib.Path("wait").exists() and options.pack >= int(pathlib.Path("wait").read_text()):
        pathlib.Path("waiting").touch()
        time.sleep(0.05)
    return np.tanh(case.inputs[0]) + (case.inputs[0].size == 9)

case = wb.case("TanH", (8, 3, 5))
wb.explore(case, slow)
"""


def interrupt_once_waiting(page, folder):
    while not (folder / "waiting").exists():
        page.wait_for_timeout(50)
    command(page, "notebook:interrupt-kernel")


@pytest.mark.full
def test_the_verdict_belongs_to_the_controls(tmp_path, expect, opencl, monkeypatch):
    for name in ("POCL_CACHE_DIR", "NUMBA_CACHE_DIR"):  # so that there are builds to interrupt
        monkeypatch.setenv(name, str(tmp_path / "cache"))
    with notebook_page(tmp_path, SLOW, "time.sleep(1000)") as page:
        output = page.locator(".jp-OutputArea").first
        picture, shape = output.locator("img.widget-image"), output.get_by_label("shape")
        status, alert = output.get_by_role("status"), output.get_by_role("alert")

        picture.hover()
        expect(output.get_by_text("expected")).to_be_visible()
        page.mouse.move(0, 0)
        expect(output.get_by_text("expected")).to_have_count(0)

        (tmp_path / "wait").write_text("1")
        enter(shape, "9")
        expect(status).to_contain_text("Working")
        assert not verdicts(output) and picture.is_hidden()
        interrupt_once_waiting(page, tmp_path)
        expect(alert).to_contain_text("Interrupted")
        assert not verdicts(output) and picture.is_hidden()
        (tmp_path / "wait").unlink()
        output.get_by_title("pack 1, fp32").click()
        expect(output).to_contain_text("FAIL  TanH (9,)")

        for backend in ("opencl", "numba"):
            output.get_by_label("back end").select_option(label=backend)
            expect(output).to_contain_text(f"{backend}, pack 1")
            expect(status).to_contain_text("Filling the grid")
            command(page, "notebook:interrupt-kernel")
            expect(alert).to_contain_text("Interrupted")
            expect(output.get_by_title("pack 16, bf16s")).to_have_text("…")
            assert "crash" not in output.inner_text()

        run_cell(page, 1)
        expect(page.locator(".jp-InputPrompt").last).to_contain_text("*")
        output.get_by_label("back end").select_option(label="reference")
        expect(status).to_contain_text("Waiting")
        assert not verdicts(output)
        command(page, "notebook:interrupt-kernel")
        for text in ("3", "4", "5"):
            enter(shape, text)
        expect(output).to_contain_text("PASS  TanH (5,)")
        expect(status).to_have_count(0)
        expect(shape).to_have_value("5")


SWEEPS = """
for seed in range(3):
    cases = [case.replace(seed=each) for each in range(3000)]
    assert not wb.sweep(cases, slow, pack=[1, 4]).failures
print("went on")
"""
BROKEN = """%%opencl mine case, pack=[1, 4, 8], precision=["fp32", "fp16s"]
kernel void f(INPUT(x), OUTPUT(y), const Params p) {
    store(y, 0, mistyped);
}"""


@pytest.mark.full
def test_a_cell_that_stops_says_why_in_a_few_lines(tmp_path, expect, opencl):
    cells = SLOW.replace("wb.explore(case, slow)", ""), SWEEPS, "wb.interrupted_sweep()", BROKEN
    with notebook_page(tmp_path, *cells) as page:
        output = run_cell(page, 1)
        expect(output).to_contain_text("/6000")
        page.wait_for_timeout(6000)  # by now it has moved to other processes
        command(page, "notebook:interrupt-kernel")
        expect(output).to_contain_text("cells had finished")
        expect(run_cell(page, 2)).to_contain_text("Interrupted, with")
        assert len(output.inner_text().strip().splitlines()) == 1
        output = run_cell(page, 3)
        expect(output).to_contain_text("kernel.cl:3:")
        assert output.inner_text().count("mistyped'") == 1
        page.screenshot(path=tmp_path / "stopped.png")


TRACE = """
open("m.param", "w").write("7767517\\n2 2\\nInput x 0 1 x\\nConvolution 卷积 1 1 x y 0=8 1=3 6=216")
wb.explore(wb.trace(wb.load_model("m.param", seed=0), np.ones((3, 9, 9))))
"""


@pytest.mark.full
def test_the_explorers_fit_a_narrow_window_and_a_dark_theme(tmp_path, expect):
    with notebook_page(tmp_path, SLOW, TRACE, 'wb.check(case, "numbaa")') as page:
        page.set_viewport_size({"width": 1024, "height": 3600})
        outputs = [page.locator(".jp-OutputArea").first, run_cell(page, 1)]
        error = run_cell(page, 2)
        expect(error).to_contain_text("Did you mean")
        command(page, "apputils:change-theme", theme="JupyterLab Dark")
        expect(page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
        expect(page.locator("#jupyterlab-splash")).to_have_count(0)
        for width in (1024, 800, 480):
            if width < 500:  # the list of files would leave the notebook 110 pixels
                command(page, "application:toggle-left-area")
            page.set_viewport_size({"width": width, "height": 3600})
            page.wait_for_timeout(1000)
            page.screenshot(path=tmp_path / f"{width}.png")
            for output, least in zip(outputs, (28, 4), strict=True):
                parts = output.locator("select, input, button, img").filter(visible=True).all()
                assert len(parts) >= least and "Warning" not in output.inner_text()
                assert [each for each in parts if not is_inside(each, output)] == [], width
        enter(outputs[0].get_by_label("shape"), "?")
        assert contrast(outputs[0].get_by_role("alert")) > 4.5
        assert contrast(error.locator("pre")) > 4.5
        page.screenshot(path=tmp_path / "alert.png")


@pytest.mark.full
def test_a_reopened_notebook_shows_the_last_picture(tmp_path, expect):
    with notebook_page(tmp_path, SLOW, TRACE) as page:
        page.set_viewport_size({"width": 1400, "height": 3000})
        output, stills = page.locator(".jp-OutputArea").first, page.locator(".jp-RenderedImage img")
        expect(run_cell(page, 1).locator("img.widget-image").last).to_be_visible()
        enter(output.get_by_label("shape"), "9")
        expect(output).to_contain_text("FAIL")
        expect(output.get_by_role("status")).to_have_count(0)
        expect(stills.first).to_be_hidden()
        last = output.locator("img.widget-image").evaluate(PIXELS)
        command(page, "docmanager:save")
        while "Explorer: FAIL" not in (tmp_path / "it.ipynb").read_text("utf-8"):
            page.wait_for_timeout(100)
        page.evaluate("jupyterapp.shell.currentWidget.sessionContext.session.kernel.restart()")
        for step in (lambda: None, page.reload):  # dead controls must go at once, too
            step()
            expect(stills.filter(visible=True)).to_have_count(2)
            page.wait_for_timeout(5000)  # JupyterLab gives up on a widget's model after two seconds
            assert stills.first.evaluate(PIXELS) == last
            assert not page.locator(".jp-OutputArea select").filter(visible=True).count()
            assert "widget" not in page.locator(".jp-Notebook").inner_text()
        page.screenshot(path=tmp_path / "reopened.png")


@pytest.mark.full
def test_the_copied_notebooks_show_their_pictures_and_open_the_manual(tmp_path, expect):
    assert main(["notebooks", str(tmp_path)]) == 0
    with notebook_page(tmp_path, "") as page:
        page.set_viewport_size({"width": 1200, "height": 9000})
        command(page, "docmanager:open", path="01_tour.ipynb")
        explorer = page.locator(".jp-CodeCell", has_text="wb.explore(")
        expect(explorer.locator("img")).to_be_visible()
        page.wait_for_timeout(5000)  # JupyterLab gives up on a widget's model after two seconds
        assert "widget" not in explorer.inner_text()
        page.screenshot(path=tmp_path / "tour.png")
        command(page, "docmanager:open", path="02_packing.ipynb")
        page.get_by_role("link", name="ncnn's and MNN's names").click()
        expect(page.get_by_role("tab", name="names.md")).to_be_visible()
        page.screenshot(
            path=tmp_path / "manual.png", clip={"x": 0, "y": 0, "width": 1200, "height": 700}
        )


PIXELS = """image => {
    const canvas = new OffscreenCanvas(image.naturalWidth, image.naturalHeight).getContext("2d");
    canvas.drawImage(image, 0, 0);
    const {data} = canvas.getImageData(0, 0, image.naturalWidth, image.naturalHeight);
    return data.reduce((hash, value) => (hash * 31 + value) % 1000000007);
}"""


@pytest.mark.full
def test_the_demos_page_fits_a_phone_and_explains_its_words(tmp_path, expect):
    from playwright.sync_api import sync_playwright

    assert main(["demo", "--html", str(tmp_path / "demo.html")]) == 0
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_page(viewport={"width": 380, "height": 1600}, is_mobile=True)
        page.goto((tmp_path / "demo.html").as_uri())
        page.screenshot(path=tmp_path / "demo.png")
        assert page.evaluate("document.documentElement.scrollWidth") == 380
        explained = page.locator("dt").all_inner_texts()
        assert {"fp16p", "fp16s", "fp16a", "pack", "lane", "budget"} <= set(explained)
