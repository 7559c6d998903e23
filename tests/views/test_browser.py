"""The explorer in real JupyterLab, in a real browser."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import nbformat
import pytest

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


@contextmanager
def notebook_page(folder, source):
    """A page on which a notebook of one cell has been told to run."""
    from playwright.sync_api import sync_playwright

    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(
        nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)], metadata=kernel),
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
            page.evaluate("void window.jupyterapp.commands.execute('notebook:run-all-cells')")
            yield page
    finally:
        lab.terminate()
        lab.wait()


def test_the_explorer_in_jupyterlab(tmp_path):
    expect = pytest.importorskip("playwright.sync_api").expect
    expect.set_options(timeout=120_000)
    with notebook_page(tmp_path, CELL) as page:
        output = page.locator(".jp-OutputArea")
        picture, report = output.locator("img.widget-image"), output.locator("pre").last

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
        box = picture.bounding_box()
        picture.hover(position={"x": box["width"] * 0.5, "y": box["height"] * 0.5})
        expect(output.locator(".widget-label", has_text="expected")).to_contain_text("budget")
