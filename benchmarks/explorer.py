"""From a changed control to new pixels, in JupyterLab in Chromium."""

import statistics
import sys
import tempfile
from pathlib import Path

from tests.views.test_browser import CHROMIUM, notebook_page

CELL = """
import ipywidgets, matplotlib.pyplot as plt, numpy as np, workbench as wb
case = wb.cases("Convolution3D")[0]
display(wb.explore(case))
choice = ipywidgets.Dropdown(description="peer", options=["fp32", "fp16s", "bf16s"])
output = ipywidgets.Output()

def draw(change=None):
    report = wb.check(case, precision=choice.value)
    error = np.abs(report.actual[0] - report.expected[0]) / report.budget[0]
    with output:
        output.clear_output(wait=True)
        figure, panels = plt.subplots(1, 4, figsize=(10, 5.8), layout="constrained")
        images = error.max((2, 3)), error[0, 0], error.max((1, 3)), error.max((0, 1))
        for axes, image in zip(panels, images):
            figure.colorbar(axes.imshow(image, norm="log", aspect="auto"), label="error / budget")
            axes.set(xlabel="x", ylabel="y", title=choice.value)
        plt.show()

choice.observe(draw, "value")
draw()
display(choice, output)
"""
# Resolves once the picture has a new source and has been decoded and painted.
TIME_A_CHANGE = """async ([select, value, selector]) => {
    const source = () => document.querySelector(selector)?.src;
    const frame = () => new Promise(requestAnimationFrame);
    const before = source(), start = performance.now();
    select.selectedIndex = [...select.options].findIndex(option => option.textContent == value);
    select.dispatchEvent(new Event("change", {bubbles: true}));
    while (!source() || source() == before) await frame();
    await document.querySelector(selector).decode();
    await frame();
    return (performance.now() - start) / 1000;
}"""


def measurements():
    if not CHROMIUM:
        print("The explorer is not measured: there is no Chromium on PATH.", file=sys.stderr)
        return
    pictures = {"precision": "img.widget-image", "peer": ".widget-output .jp-RenderedImage img"}
    times = {label: [] for label in pictures}
    with tempfile.TemporaryDirectory() as folder, notebook_page(Path(folder), CELL) as page:
        page.locator(pictures["peer"]).wait_for()
        for value in ["fp16s", "bf16s", "fp32"] * 4:
            for label, selector in pictures.items():
                select = page.get_by_label(label, exact=True).element_handle()
                times[label].append(page.evaluate(TIME_A_CHANGE, [select, value, selector]))
                page.wait_for_timeout(300)
    ours, peer = map(statistics.median, times.values())
    yield (
        "The explorer, from a control to new pixels",
        "a new four-panel figure in an Output",
        ours,
        peer,
        3.0,
    )
