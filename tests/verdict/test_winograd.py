"""The limit admits real Winograd convolutions, and faults in them still fail."""

import itertools

import numpy as np
import pytest
from scipy.signal import correlate

import workbench as wb
from tests.verdict import winograd_kernels as winograd
from workbench.testcases.data import GENERATORS

USABLE = [
    (name, precision)
    for name, precision in itertools.product(winograd.POINTS, winograd.TYPES)
    if precision != "bf16s" or name in ("F(2,3)", "F(4,3) at √2")
]
ROUTINE = [("F(6,3)", "fp32"), ("F(6,3)", "fp16s"), ("F(6,3)", "fp16a"), ("F(4,3) at √2", "bf16s")]
ROUTINE += [("F(2,3)", "bf16s")]
KERNELS = [pytest.param(*k, marks=() if k in ROUTINE else pytest.mark.full) for k in USABLE]
# The fit of the gain allows for twice the noise, which in a long sum of these hides 5%.
NOISIEST = [("F(4,3) at √2", "bf16s"), ("F(6,3)", "fp16a")]
FAULTS = ("dropped term", "missing bias", "halved", "5% too large")


def convolution(channels, size=(9, 8), **keywords):
    keywords = {"num_output": 8, "kernel_w": 3, "pad_left": 1, "bias_term": 1} | keywords
    return wb.case("Convolution", (channels, *size), **keywords)


def checked(case, name, precision, fault=None):
    backend = wb.backend(winograd.kernel(name, fault), isolate=False)
    return wb.check(case, backend, precision=precision, memory=None)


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
        report = checked(case, name, precision)
        assert report.verdict in ("pass", "warn"), report
        judged = wb.judge(case, report.actual, precision=precision)
        assert judged.verdict in ("pass", "warn"), judged


@pytest.mark.parametrize(("name", "precision"), KERNELS)
def test_a_faulty_kernel_fails(name, precision, full):
    for channels, fault in itertools.product((1, 16, 128) if full else (16,), FAULTS):
        report = checked(convolution(channels), name, precision, fault)
        is_hidden = fault == "5% too large" and channels == 128 and (name, precision) in NOISIEST
        assert report.verdict == "fail" or (is_hidden and report.verdict == "warn"), report


def judged_on_one_tap(name, precision, tap):
    """A transform's error has a long tail, and is largest for a tap in a corner."""
    x = np.random.default_rng(0).choice((-1.0, 1.0), (1, 224, 224))
    weights = {"weight_data": np.eye(9)[tap], "bias_data": [0]}
    case = convolution(1, num_output=1).replace(inputs=[x], weights=weights)
    y = winograd.kernel(name)(case, wb.Options(precision=precision))
    return wb.judge(case, y, precision=precision)


@pytest.mark.parametrize(("name", "precision"), KERNELS)
def test_the_limit_of_one_term_admits_the_transform_but_not_half_a_unit(name, precision):
    for tap in (0, 8):
        report = judged_on_one_tap(name, precision, tap)
        assert not report.failed, report
        assert report.limit[0].max() < 0.41


@pytest.mark.parametrize(("channels", "kind"), [(2, "term"), (4, "term"), (16, "inconclusive")])
def test_noise_over_the_limit_is_told_from_a_fault_in_one_element(channels, kind):
    """Among many channels the noise leads the search off so small a fault, and the report says so."""
    case, noisy = convolution(channels, (30, 30), num_output=4), winograd.kernel("F(4,3)")
    report = checked(case, "F(4,3)", "bf16s")
    assert (report.verdict, report.findings[0].kind) == ("warn", "inconclusive")

    def drops_a_term_once(case, options):
        y = noisy(case, options)
        y[2, 9, 9] -= case.weights["weight_data"][2, -1, 1, 1] * case.inputs[0][-1, 9, 9]
        return y

    kernel = wb.backend(drops_a_term_once, isolate=False)
    report = wb.check(case, kernel, precision="bf16s")
    assert (report.failed, report.findings[0].kind) == (kind == "term", kind)


def test_one_run_cannot_tell_the_usual_points_of_f43_in_bfloat16_from_a_fault():
    """It loses over half of a lone term, so no limit can admit it and still see a dropped one."""
    report = judged_on_one_tap("F(4,3)", "bf16s", 8)
    assert np.abs(report.actual[0] - report.expected[0]).max() > 0.5
    assert report.verdict == "fail"


@pytest.mark.parametrize(
    ("backend", "pack", "precision"),
    [
        ("ncnn", 8, "fp32"),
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
        report = wb.judge(case, wb.run(case, backend, **options), **options)
        assert not report.failed, report
