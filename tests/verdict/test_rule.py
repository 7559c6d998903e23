"""The rule: declared arithmetic passes, a weaker one is named, and more damage is never gentler."""

import itertools
import re

import numpy as np
import pytest
from scipy import special

import workbench as wb
from workbench.layers import registry
from workbench.layers.functions import softmax
from workbench.layers.operations import gelu
from workbench.layers.record import Layer, Weight
from workbench.numerics.formats import ARITHMETIC_FORMATS
from workbench.numerics.precision import PRESETS
from workbench.programs.graph import apply, constant, matmul, mean

PRODUCT = wb.case("MatMul", (24, 300), (300, 20))
RANKS = {"pass": 0, "warn": 1, "fail": 2}


def checked(case, function, **options):
    def kernel(case, options):
        with np.errstate(all="ignore"):
            return function(*case.inputs, **case.weights)

    return wb.check(case, wb.backend(kernel, isolate=False), **options)


def narrowed(format, rounding=None):
    return lambda x: ARITHMETIC_FORMATS[format].round(x, rounding)


def with_operands(narrow):
    return lambda a, b: narrow(a) @ narrow(b)


def accumulating(narrow, block):
    def product(a, b):
        total = np.float32(0)
        for k in range(0, len(b), block):
            total = narrow(total + a[:, k : k + block] @ b[k : k + block])
        return total

    return product


def fast_softmax(x):
    """2^x from a cubic."""
    powers = (x - x.max(1, keepdims=True)) * np.float32(np.log2(np.e))
    whole = np.floor(powers)
    y = np.polyval(np.float32([0.07944154, 0.22741129, 0.69314718, 1]), powers - whole)
    y = y * np.exp2(whole)
    return y / y.sum(1, keepdims=True)


def softmax_with_a_half_sum(x):
    powers = np.exp(x - x.max(1, keepdims=True))
    return powers / powers.astype("f2").cumsum(1)[:, -1:]


WEAKER = {
    "TF32": (PRODUCT, with_operands(narrowed("tf32")), {"operands": "tf32"}),
    "truncated to TF32": (
        PRODUCT,
        with_operands(narrowed("tf32", "truncate")),
        {"operands": "tf32", "rounding": "truncate"},
    ),
    "float16 operands": (PRODUCT, with_operands(narrowed("float16")), {"operands": "float16"}),
    "bfloat16 operands": (PRODUCT, with_operands(narrowed("bfloat16")), {"operands": "bfloat16"}),
    "a float16 accumulator": (
        PRODUCT,
        accumulating(narrowed("float16"), 1),
        {"accumulator": "float16"},
    ),
    "a bfloat16 accumulator": (
        PRODUCT,
        accumulating(narrowed("bfloat16"), 8),
        {"accumulator": "bfloat16"},
    ),
    "float16 accumulator": (
        wb.case("Softmax", (12, 200), axis=1),
        softmax_with_a_half_sum,
        {"accumulator": "float16"},
    ),
    "fast approximation of exp": (
        wb.case("Softmax", (12, 50), axis=1),
        fast_softmax,
        {"functions": "fast"},
    ),
}


@pytest.mark.parametrize("name", WEAKER)
def test_a_weaker_arithmetic_is_named_and_passes_once_it_is_declared(name):
    case, kernel, fields = WEAKER[name]
    report = checked(case, kernel)
    assert report.verdict == "warn" and name in report.findings[0].message, report
    assert report.arithmetic == wb.Precision(**fields)
    advice = report.findings[0].message.partition("say precision=")[2].removesuffix(".")
    assert wb.Options(precision=eval(advice, {"wb": wb})).declared == report.arithmetic
    assert checked(case, kernel, precision=report.arithmetic).verdict == "pass"


def test_a_right_kernel_has_the_declared_arithmetic_and_a_wrong_one_has_none():
    assert checked(PRODUCT, np.matmul).arithmetic == wb.Precision()
    assert checked(PRODUCT, lambda a, b: a[:, 1:] @ b[1:]).arithmetic is None


def test_a_large_error_is_not_excused_by_what_was_not_declared():
    case = wb.case("MatMul", (8, 4096), (4096, 8), data="positive")
    kernel = accumulating(narrowed("float16"), 1)
    report = checked(case, kernel, probe=False)
    assert report.verdict == "fail" and 'accumulator="float16"' in report.findings[0].message
    assert not checked(case, kernel, precision=report.arithmetic, probe=False).failed


def test_on_added_data_an_overflow_is_a_warning_that_says_where_it_starts():
    def half_squares(x):
        squares = (x * x).astype("f2").astype("f4")
        return wb.round_to(x / np.sqrt(squares.mean(1, keepdims=True) + 1e-3), "float16")

    case = wb.case("RMSNorm", (8, 64), affine=0)
    report = checked(case, half_squares, precision="fp16s")
    assert (report.verdict, report.findings[0].kind) == ("warn", "overflow"), report
    low, high = map(int, re.findall(r"inputs of (\d+) and (\d+)", report.findings[0].message)[0])
    assert low < np.sqrt(65504) < high == 2 * low
    assert checked(case.replace(data="large"), half_squares, precision="fp16s").verdict == "fail"


@pytest.mark.parametrize(
    ("case", "given"),
    [
        (wb.case("UnaryOp", np.zeros(16), op_type=8), np.nan),
        (wb.case("UnaryOp", np.zeros(16), op_type=8), np.inf),
        (wb.case("UnaryOp", np.zeros(16), op_type=15), np.nan),
        (wb.case("TanH", np.full(16, np.inf)), np.nan),
        (wb.case("Softmax", np.array([0, -np.inf] * 8)), np.nan),
        (wb.case("Reduction", np.array([np.inf, 1.0])), np.nan),
    ],
)
@pytest.mark.parametrize("precision", ["fp32", "fp16a", "bf16s"])
def test_nan_for_a_number_or_an_infinity_is_a_fault(case, given, precision):
    (right,) = wb.run(case, "reference", precision=precision)
    assert wb.judge(case, right, precision=precision).verdict == "pass"
    assert wb.judge(case, np.full_like(right, given), precision=precision).verdict == "fail"


DAMAGED = [
    wb.case("Convolution", (64, 9, 9), num_output=16, kernel_w=3, bias_term=1),
    wb.case("Gemm", (16, 200), (200, 24)),
    wb.case("LayerNorm", (16, 96)),
    wb.case("Softmax", (16, 100), axis=1),
    wb.case("SDPA", (16, 4, 8), (16, 9, 8), (16, 9, 8)),
    wb.case("GELU", (16, 5, 7)),
]


@pytest.mark.parametrize("precision", ["fp32", "fp16s", "fp16a", "bf16s"])
@pytest.mark.parametrize("case", DAMAGED, ids=lambda case: case.layer)
def test_more_damage_never_gets_a_gentler_verdict(case, precision, full):
    """Along a random walk on which the damage only grows: in size, or to more elements."""
    (exact,) = wb.run(case, "reference", precision="fp64")
    (right,), size = wb.run(case, "reference", precision=precision), np.sqrt(np.mean(exact**2))
    for seed in range(12 if full else 2):
        rng = np.random.default_rng([seed, len(case.layer), *precision.encode()])
        shape = [size * rng.choice([-1, 1], right.shape), right, size + 0 * right][
            (seed + len(precision)) % 3
        ]
        # By whole channels, or by single elements.
        order = rng.random(right.shape[: 1 if seed % 2 else None])
        order = order.reshape(order.shape + (1,) * (right.ndim - order.ndim))
        amount, share, verdicts = 10 ** rng.uniform(-5, -3), 1.5 * order.min(), []
        while amount < 0.5:
            y = right + amount * shape * (order <= share)
            y = PRESETS[precision].format.round(y)
            verdicts.append(wb.judge(case, y, precision=precision).verdict)
            amount, share = (
                (amount * 5, share) if rng.random() < 0.6 or share > 1 else (amount, share * 6)
            )
        assert verdicts == sorted(verdicts, key=RANKS.get), (seed, verdicts)


@pytest.mark.parametrize("precision", ["fp32", "fp16s", "fp16a", "bf16s"])
@pytest.mark.parametrize("channels", [2, 16])
def test_channels_that_are_a_fifth_off_fail_however_many_they_are(channels, precision):
    (y,) = wb.run(DAMAGED[0], "reference", precision=precision)
    y[:channels] += 0.2 * y.std() * np.random.default_rng(0).choice([-1, 1], y[:channels].shape)
    y = PRESETS[precision].format.round(y)
    assert wb.judge(DAMAGED[0], y, precision=precision).verdict == "fail"


TOKENS, WIDTH, HEADS = 24, 128, 4
MASK = np.triu(np.full((TOKENS, TOKENS), -np.inf, np.float32), 1)
MATRICES = dict.fromkeys("qkvo", (WIDTH, WIDTH)) | {"up": (WIDTH, 512), "down": (512, WIDTH)}


def block(x, w, product, norm, shares, activation, mask):
    """A transformer block with a causal mask. It reads the same on Nodes and on arrays."""
    q, k, v = (
        product(norm(x), w[name]).reshape(TOKENS, HEADS, -1).transpose(1, 0, 2) for name in "qkv"
    )
    mixed = product(shares(product(q, k.transpose(0, 2, 1)) * (WIDTH // HEADS) ** -0.5 + mask), v)
    x = x + product(mixed.transpose(1, 0, 2).reshape(TOKENS, WIDTH), w["o"])
    return x + product(activation(product(norm(x), w["up"])), w["down"])


@pytest.mark.parametrize("depth", [1, 3])
def test_noise_does_not_blow_up_with_depth_or_at_a_mask(depth, monkeypatch):
    def norm(x):
        x = x - mean(x, {1: "w"})
        return x * apply("rsqrt", lambda v: v**-0.5, mean(x * x, {1: "w"}) + 1e-5, ulps=4)

    def reference(p, x, **w):
        for _ in range(depth):
            x = block(x, w, matmul, norm, lambda s: softmax(s, {-1: "key"}), gelu, constant(MASK))
        return x

    def kernel(product):
        def run(x, **w):
            def standardised(x):
                return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)

            for _ in range(depth):
                shares, activation = (
                    (lambda s: special.softmax(s, -1)),
                    lambda h: h * special.ndtr(h),
                )
                x = block(x, w, product, standardised, shares, activation, MASK)
            return x

        return run

    name = f"Blocks{depth}"
    weights = {key: Weight(shape) for key, shape in MATRICES.items()}
    layer = Layer(
        name=name, shapes=lambda p, s: s, weights=lambda p: weights, reference=reference, samples=()
    )
    monkeypatch.setitem(registry.records(), name, layer)
    rng = np.random.default_rng(0)
    given = {key: rng.normal(0, shape[0] ** -0.5, shape) for key, shape in MATRICES.items()}
    case = wb.case(name, (TOKENS, WIDTH), weights=given, data="normal")
    right = checked(case, kernel(np.matmul), probe=False)
    assert right.verdict == "pass", right
    assert np.median(right.budget[0]) < 1e-4 * 3**depth
    halved = checked(case, kernel(with_operands(narrowed("float16"))), probe=False)
    assert halved.verdict == "warn" and "float16" in halved.findings[0].message, halved


def test_a_precision_is_a_record_and_the_names_are_presets():
    assert wb.Options(precision=wb.Precision(storage=np.float16)).precision == "fp16s"
    declared = wb.Precision(operands="tf32", accumulator="float32")
    report = wb.check(PRODUCT, "reference", precision=declared)
    assert report.verdict == "pass" and 1e-4 < report.relative_error < 1e-3
    assert eval(report.replay, {"wb": wb}).options.declared == declared
    sweep = wb.sweep(PRODUCT, "reference", precision=["bf16s", declared])
    assert list(sweep.to_frame().precision) == ["bf16s", "tf32"]
    assert "tf32" in str(sweep) and wb.heatmap(sweep).png()
    assert wb.explore(report).precision.value == "tf32"


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: wb.Precision(storage="tf32"), "storage='tf32'"),
        (lambda: wb.Precision(accumulator="flaot16"), "Did you mean 'float16'"),
        (lambda: wb.Precision(packed_only=True), "16-bit"),
        (
            lambda: wb.Options(precision=wb.Precision(rounding="away"), rounding="truncate"),
            "contradicts",
        ),
        (lambda: wb.check(PRODUCT, probe="no"), "probe='no'"),
    ],
)
def test_mistakes_are_named(make, words):
    with pytest.raises(wb.WorkbenchError, match=words):
        make()


def test_every_combination_of_fields_can_be_run_and_judged():
    case = wb.case("Convolution", (4, 5, 5), num_output=4, kernel_w=3, activation_type=4)
    formats = ("float32", "float16", "bfloat16")
    for storage, accumulator, operands in itertools.product(formats, formats, (None, "bfloat16")):
        declared = wb.Precision(storage=storage, accumulator=accumulator, operands=operands)
        report = wb.check(case, "reference", precision=declared)
        assert report.verdict == "pass", report


def test_operands_that_overflow_on_added_data_are_still_only_a_weaker_arithmetic():
    half = narrowed("float16")
    case = wb.case("InnerProduct", (8, 144), num_output=16, bias_term=1)
    report = checked(
        case, lambda x, weight_data, bias_data: half(x) @ half(weight_data).T + bias_data
    )
    assert (report.verdict, report.arithmetic) == ("warn", wb.Precision(operands="float16"))


def test_rounded_operands_pass_on_data_whose_roundings_do_not_average_out():
    case = wb.case(
        "Convolution3D",
        (32, 2, 12, 12),
        num_output=24,
        kernel_w=3,
        pad_front=2,
        pad_behind=0,
        pad_value=1.0,
        bias_term=1,
        data="ramp",
        seed=3,
    )
    assert (
        wb.check(case, "reference", precision=wb.Precision(operands="bfloat16")).verdict == "pass"
    )


@pytest.mark.parametrize(("size", "type_to"), list(itertools.product((4, 16, 1000), (2, 4))))
def test_a_cast_that_truncates_is_named_though_a_small_gain_would_fit_it_too(size, type_to):
    for seed in range(4):
        case = wb.case("Cast", (size,), type_from=1, type_to=type_to, data="positive", seed=seed)
        outputs = wb.run(case, "reference", rounding="truncate")
        if not np.array_equal(outputs, wb.run(case, "reference")):
            report = wb.judge(case, outputs)
            assert (report.verdict, report.arithmetic.rounding) == ("warn", "truncate"), report


def test_an_excuse_that_few_elements_need_is_doubted():
    case = wb.case("MatMul", (32, 1024), (1024, 32))
    (y,) = wb.run(case, "reference", precision="fp16s")
    y[8:10, :8] *= 1.02
    report = wb.judge(case, wb.round_to(y, "float16"), precision="fp16s")
    assert report.verdict == "warn" and "few elements show it" in report.findings[0].message
    whole = wb.judge(case, wb.run(case, "reference", precision="fp16a"), precision="fp16s")
    assert whole.verdict == "warn" and "few elements" not in whole.findings[0].message
