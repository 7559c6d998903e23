"""A declared Winograd transform never fails, an undeclared one is named, and faults still fail."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from scipy.signal import correlate

import workbench as wb
from tests.verdict import winograd_kernels as winograd
from workbench.numerics.precision import PRESETS
from workbench.testcases.data import GENERATORS

EVERY = list(itertools.product(winograd.POINTS, winograd.TYPES))
ROUTINE = [("F(6,3)", "fp32"), ("F(6,3)", "fp16s"), ("F(6,3)", "fp16a"), ("F(4,3) at √2", "bf16s")]
ROUTINE += [("F(2,3)", "bf16s")]
KERNELS = [pytest.param(*k, marks=() if k in ROUTINE else pytest.mark.full) for k in EVERY]
FAULTS = ("dropped term", "missing bias", "halved", "5% too large")


def declared(name, precision):
    return replace(PRESETS[precision], algorithm=name[:6])


def convolution(channels, size=(9, 8), **keywords):
    keywords = {"num_output": 8, "kernel_w": 3, "pad_left": 1, "bias_term": 1} | keywords
    return wb.case("Convolution", (channels, *size), **keywords)


def checked(case, name, precision, fault=None, declares=True, **settings):
    backend = wb.backend(winograd.kernel(name, precision, fault), isolate=False)
    precision = declared(name, precision) if declares else precision
    return wb.check(case, backend, precision=precision, memory=None, **settings)


@pytest.mark.parametrize("name", winograd.POINTS)
def test_the_transforms_compute_a_convolution(name):
    case = convolution(3, pad_left=0)
    x, (weights, bias) = case.inputs[0], case.weights.values()
    expected = np.concatenate([correlate(x, w, "valid") for w in weights]) + bias[:, None, None]
    actual = winograd.convolve(x, weights, bias, 0, name, "fp32")
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize(("name", "precision"), KERNELS)
def test_a_correct_kernel_never_fails(name, precision, full):
    layers = [
        convolution(1),
        convolution(3, activation_type=1),
        convolution(64, (6, 7), num_output=2),
    ]
    cells = (itertools.product if full else zip)(GENERATORS, layers * (1 if full else 4))
    for data, layer in cells:
        case = layer.replace(data=data)
        report = checked(case, name, precision, probe=data == "uniform")
        assert report.verdict in ("pass", "warn"), report
        assert report.arithmetic == declared(name, precision)


@pytest.mark.parametrize(("name", "precision"), KERNELS)
def test_a_faulty_kernel_fails(name, precision, full, request):
    if (name, precision) == ("F(6,3)", "bf16s"):
        request.applymarker(pytest.mark.xfail(strict=True, reason="a dropped tap is missed"))
    for channels, fault in itertools.product((1, 16, 128) if full else (16,), FAULTS):
        report = checked(convolution(channels), name, precision, fault)
        # Where the noise is larger than the fault, the report says that it could not see it.
        is_admitted = fault == "5% too large" and any("too large" in s for s in report.survivors)
        assert report.verdict == "fail" or (is_admitted and precision != "fp32"), report


@pytest.mark.parametrize(("name", "precision"), KERNELS)
def test_the_limit_of_one_term_admits_the_transform(name, precision):
    """Its error has a long tail, and is largest for a tap in a corner."""
    x = np.random.default_rng(0).choice((-1.0, 1.0), (1, 224, 224))
    for tap in (0, 8):
        weights = {"weight_data": np.eye(9)[tap], "bias_data": [0]}
        case = convolution(1, num_output=1).replace(inputs=[x], weights=weights)
        assert not checked(case, name, precision, probe=False).failed


@pytest.mark.parametrize("precision", ["fp32", "fp16s"])
@pytest.mark.parametrize("name", ["F(4,3)", "F(6,3)"])
def test_an_undeclared_transform_is_named(name, precision):
    report = checked(convolution(8, (13, 14)), name, precision, declares=False)
    assert report.verdict == "warn" and f"Winograd {name}" in report.findings[0].message, report
    assert report.arithmetic == declared(name, precision)


def test_an_undeclared_transform_that_loses_much_fails_and_says_what_to_declare():
    report = checked(convolution(8, (13, 14)), "F(6,3)", "bf16s", declares=False)
    assert report.verdict == "fail" and 'algorithm="F(6,3)"' in report.findings[0].message, report


def test_a_term_that_one_element_lacks_is_found_among_a_transforms_noise():
    case, noisy = convolution(4, (30, 30), num_output=4), winograd.kernel("F(4,3)", "fp16a")

    def drops_a_term_once(case, options):
        y = noisy(case, options)
        y[2, 9, 9] -= case.weights["weight_data"][2, -1, 1, 1] * case.inputs[0][-1, 9, 9]
        return y

    kernel = wb.backend(drops_a_term_once, isolate=False)
    report = wb.check(case, kernel, precision=declared("F(4,3)", "fp16a"))
    assert (report.verdict, report.findings[0].kind) == ("fail", "term"), report


@pytest.mark.parametrize(
    ("backend", "pack", "precision"),
    [
        ("ncnn", 1, "fp32"),
        pytest.param("ncnn", 8, "bf16s", marks=pytest.mark.full),
        pytest.param("ncnn-vulkan", 4, "fp16s", marks=pytest.mark.full),
        pytest.param("ncnn-vulkan", 4, "fp16a", marks=pytest.mark.full),
    ],
)
def test_real_ncnn_never_fails(backend, pack, precision):
    options = {"pack": pack, "precision": precision}
    layers = [convolution(16, (20, 19), num_output=16), convolution(64, num_output=32)]
    # Probes are the same for every generator, and each run on Vulkan compiles its shaders again.
    report = wb.check(layers[0], backend, memory=None, **options)
    if report.verdict == "skip":
        pytest.skip(report.findings[0].message)
    assert not report.failed, report
    for data, layer in zip(GENERATORS, itertools.cycle(layers)):
        case = layer.replace(data=data)
        report = wb.check(case, backend, memory=None, probe=False, **options)
        assert not report.failed, report
