"""Each constant that decides a verdict has a check, which fails once it is four times looser."""

import numpy as np
import pytest

import workbench as wb
from benchmarks import value_faults
from tests.verdict import winograd_kernels
from workbench.numerics import calibration
from workbench.numerics.formats import TF32
from workbench.testcases import oracle
from workbench.verdict import added_data

CHECKS = {}
PRODUCT = wb.case("MatMul", (32, 256), (256, 32))
RANDOM_SIGNS = np.random.default_rng(0).choice([-1, 1], 1 << 16)


def calibrates(name, looser=4.0):
    def register(check):
        CHECKS[name] = check, looser
        return check

    return register


def verdict(case, error, precision="fp32"):
    """On the right answer plus `error(answer, random signs)`."""
    storage = wb.Options(precision=precision).declared.storage
    stored = case.replace(inputs=[wb.round_to(x, storage) for x in case.inputs])
    (y,) = wb.run(stored, "reference", precision="fp64")
    y = y + error(y, RANDOM_SIGNS[: y.size].reshape(y.shape))
    return wb.judge(stored, wb.round_to(y, storage), precision=precision).verdict


def in_one_element(size):
    return lambda y, signs: size * (np.arange(y.size) == 7).reshape(y.shape)


def checked(case, function, **options):
    return wb.check(case, wb.backend(lambda c, o: function(c), isolate=False), **options)


@calibrates("SIGMAS")
def one_element_a_third_off_fails_in_float16():
    assert verdict(PRODUCT, in_one_element(2.0), "fp16a") == "fail"


@calibrates("RMS")
def many_errors_that_are_each_within_their_limit_fail_together():
    assert verdict(PRODUCT, lambda y, signs: 0.45 * signs, "fp16a") == "fail"


@calibrates("RMS_OF_FEW")
def so_do_a_few():
    case = wb.case("MatMul", (4, 256), (256, 4))
    assert verdict(case, lambda y, signs: 0.5 * signs, "fp16a") == "fail"


@calibrates("ROUNDINGS")
def an_addition_that_is_two_ulps_off_fails():
    case = wb.case("BinaryOp", np.ones(64), np.arange(64) / 128)
    assert verdict(case, in_one_element(2 * 2.0**-23)) == "fail"


@calibrates("LIKE_TERMS")
def a_positive_float16_sum_that_is_a_ninth_low_fails():
    case = PRODUCT.replace(data="positive")
    assert verdict(case, lambda y, signs: -0.11 * y, "fp16a") == "fail"


@calibrates("STORED_TOTALS")
def a_total_that_is_stored_at_every_term_is_not_the_declared_arithmetic():
    case = wb.case("MatMul", (32, 96), (96, 32))
    y = wb.run(case, "reference", precision="fp16a")
    assert wb.judge(case, y, precision="fp16s").verdict == "warn"


@calibrates("FAST")
def a_function_that_is_a_thousandth_off_is_no_fast_form():
    assert (
        verdict(wb.case("UnaryOp", (64,), op_type=7), lambda y, signs: 1e-3 * y * signs) == "fail"
    )


@calibrates("WINOGRAD_GROWTH")
def a_larger_tile_than_the_declared_one_is_named():
    x, weights = RANDOM_SIGNS.reshape(1, 256, 256), {"weight_data": np.eye(9)[8], "bias_data": [0]}
    case = wb.case("Convolution", x, num_output=1, kernel_w=3, bias_term=1, weights=weights)
    y = winograd_kernels.kernel("F(6,3)", "fp32")(case, None)
    assert wb.judge(case, y, precision=wb.Precision(algorithm="F(4,3)")).verdict == "warn"


@calibrates("STRASSEN_GROWTH")
def strassens_product_may_not_lose_a_hundred_thousandth_of_its_outputs_size():
    (y,) = wb.run(PRODUCT, "reference", precision="fp64")
    y = y + 1.2e-4 * RANDOM_SIGNS[: y.size].reshape(y.shape)
    assert wb.judge(PRODUCT, y, precision=wb.Precision(algorithm="Strassen")).verdict != "pass"


@calibrates("UNSEEN_ROUNDINGS")
def an_opaque_reference_has_a_budget_of_a_few_dozen_ulps():
    case = wb.case("Mine", np.linspace(1, 2, 64), reference=lambda x: np.sqrt(x.tolist()))
    assert wb.judge(case, np.sqrt(case.inputs[0])).budget[0].max() < 2e-6


@calibrates("GROSS")
def five_percent_is_not_excused_by_an_accumulator_that_was_not_declared():
    case = wb.case("MatMul", (32, 2048), (2048, 32))
    y = wb.run(
        case, "reference", precision=wb.Precision(storage="bfloat16", accumulator="bfloat16")
    )
    assert wb.judge(case, y, precision="bf16s").verdict == "fail"


@calibrates("RESEMBLANCE", 1 / 4)
def an_error_that_is_mostly_something_else_is_not_called_tf32():
    a, b = PRODUCT.inputs
    error = TF32.round(a) @ TF32.round(b) - a @ b
    y = a @ b + 0.15 * error + error.std() * RANDOM_SIGNS[: error.size].reshape(error.shape)
    assert wb.judge(PRODUCT, y).failed


@calibrates("LIKENESS")
def noise_that_the_limit_admits_is_not_called_a_truncating_store():
    def lean(y, signs):
        return y * 2.0**-9 * (signs - 1)

    assert verdict(PRODUCT, lean, "bf16s") == "pass"


@calibrates("TOO_GOOD", 1 / 4)
def a_kernel_that_sums_well_is_not_excused_by_a_narrow_accumulator():
    def kernel(case):
        sums = case.inputs[0].sum((1, 2))
        return wb.round_to(np.where(np.abs(sums) > 65504, np.nan, sums) / 8100, "bfloat16")

    case = wb.case("Pooling", (16, 90, 90), pooling_type=1, global_pooling=1)
    assert checked(case, kernel, precision="bf16s").failed


@calibrates("FEWEST")
def six_rows_tell_a_wrong_divisor_from_a_fast_root():
    case = wb.case("RMSNorm", (6, 2048), affine=0)
    assert verdict(case, lambda y, signs: y / 4096) == "fail"


@calibrates("MANY")
def a_few_dozen_results_tell_a_truncating_store():
    case = wb.case("Swish", (64,))
    (y,) = wb.run(case.replace(inputs=[wb.round_to(case.inputs[0], "bfloat16")]), "reference")
    assert (
        wb.judge(case, wb.round_to(y, "bfloat16", "truncate"), precision="bf16s").verdict == "warn"
    )


@calibrates("MARGIN", 1 / 4)
def an_eps_that_is_a_quarter_too_large_is_found():
    def kernel(case):
        return wb.round_to(value_faults.norm(case, eps=0.005), "float16")

    assert checked(wb.case("RMSNorm", (8, 64), eps=0.004), kernel, precision="fp16s").failed


@calibrates("PLAIN_SHARE", 1 / 4)
def a_term_is_probed_if_the_data_hides_it_in_some_outputs():
    a = wb.case("ReLU", (32, 256)).inputs[0].copy()
    a[5, 100] = 1e-3

    def kernel(case):
        a, b = case.inputs
        y = a @ b
        y[5] -= a[5, 100] * b[100]
        return wb.round_to(y, "float16")

    assert checked(PRODUCT.replace(inputs=[a, (256, 32)]), kernel, precision="fp16s").failed


@calibrates("TIE_ULPS")
def a_value_near_a_tie_is_not_on_it():
    x = np.float32(np.r_[127, 100.5 - 1e-4, 3:33])
    case = wb.case(lambda x: wb.round_to(x, "q8_0"), x)
    assert wb.judge(case, np.r_[127, 101, 3:33].astype("f4")).failed


@calibrates("LEAST_CUT")
def a_float8_sum_that_cuts_nothing_leaves_little_room():
    x, w = np.random.default_rng(0).choice([0.5, 1, 1.5, 2], (2, 16, 1024))
    case = wb.case(lambda x, w: x @ w.T, *(wb.tensor(each, "float8_e4m3fn") for each in (x, w)))
    assert (
        wb.judge(case, x @ w.T * (1 + 7e-4 * RANDOM_SIGNS[:256].reshape(16, 16))).verdict != "pass"
    )


def test_every_constant_has_a_check():
    assert set(CHECKS) == {name for name in vars(calibration) if name.isupper()}


@pytest.mark.parametrize("name", CHECKS)
def test_a_constant_is_calibrated(name, monkeypatch, request):
    check, looser = CHECKS[name]
    check()
    value = getattr(calibration, name)
    loose = {k: v * looser for k, v in value.items()} if isinstance(value, dict) else value * looser
    monkeypatch.setattr(calibration, name, loose)
    for kept in (added_data._memory, oracle._built_in):
        kept.cache_clear()
        request.addfinalizer(kept.cache_clear)
    with pytest.raises(AssertionError):
        check()
