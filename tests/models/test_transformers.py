"""Pretrained transformers from the Hugging Face hub."""

import copy
import sys

import numpy as np
import pytest

import workbench as wb

pytestmark = pytest.mark.full

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["The kernel gives other answers in sixteen bits, and nobody knows why.", "Is it rounding?"]


def fetched(load, *arguments, **keywords):
    try:
        return load(*arguments, **keywords)
    except OSError as error:
        pytest.skip(f"{arguments[0]} could not be fetched: {error}")


def pretrained(name, kind="AutoModel"):
    with pytest.MonkeyPatch.context() as patch:
        # In a checkout, transformers would take our folder for the PyPI package of that name.
        patch.setitem(sys.modules, "kernels", None)
        transformers = pytest.importorskip("transformers")
        tokenizer = fetched(transformers.AutoTokenizer.from_pretrained, name)
        module = fetched(getattr(transformers, kind).from_pretrained, name, use_kernels=False)
    return module, tokenizer(TEXTS, padding=True, return_tensors="pt")


@pytest.fixture(scope="module")
def exported():
    hub = pytest.importorskip("huggingface_hub")
    path = fetched(hub.hf_hub_download, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return wb.load_model(path), {name: x.numpy() for name, x in pretrained(MINILM)[1].items()}


@pytest.mark.parametrize(("precision", "cast"), [("fp16s", "half"), ("bf16s", "bfloat16")])
@pytest.mark.parametrize(
    ("name", "kind"), [(MINILM, "AutoModel"), ("google-t5/t5-small", "T5EncoderModel")]
)
def test_a_trace_gives_what_the_module_really_loses(name, kind, precision, cast):
    module, batch = pretrained(name, kind)
    module.requires_grad_(False)  # as in inference: otherwise attention takes another kernel
    exact = module(**batch).last_hidden_state
    real = getattr(copy.deepcopy(module), cast)()(**batch).last_hidden_state
    trace = wb.trace(module, batch, precision=precision)
    error = float((real - exact).norm() / exact.norm())
    assert trace.output_errors["last_hidden_state"] == pytest.approx(error, rel=0.02)
    assert trace.first_overflow is None
    assert max(row.own_error for row in trace) < 0.05


def test_a_mask_constant_blanks_no_row(exported):
    trace = wb.trace(*exported)
    assert np.isfinite(trace.to_frame().accumulated_error).all()
    assert "clamp it" in trace[trace.first_overflow].remedy
    assert 5e-4 < trace.error < 1e-2


def test_an_export_agrees_with_its_module_until_one_is_changed(exported):
    module, batch = pretrained(MINILM)
    assert wb.diff(module, exported[0], batch).first_divergence is None
    module.encoder.layer[3].output.LayerNorm.eps = 1e-3
    found = wb.diff(exported[0], module, exported[1])
    assert found.first_divergence == "encoder.layer.3.output.LayerNorm"
    assert wb.diff(module, exported[0], batch).first_divergence.startswith(
        "/encoder/layer.3/output/LayerNorm/"
    )
