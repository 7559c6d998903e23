import numpy as np


def _per_channel_in_packs_of_4(case):
    return case.inputs[0].shape[0] % 8 == 4 and any(w.size > 1 for w in case.weights.values())


def _power_of_a_negative(case):
    p = case.params
    operands = [*case.inputs, np.float32(p.b)]
    return p.op_type in (6, 9) and (operands[p.op_type == 9] <= 0).any()


def _has_infinity(case):
    return any(np.isinf(x).any() for x in case.inputs)


INFINITE_DIVISOR = (
    "-ffast-math turns its vector divisions into a refined reciprocal estimate, whose Newton step"
    " multiplies infinity by zero. The scalar tail gives 0 for 1 / inf."
)
FALLING_RAMP = (
    "Its scalar code compares x with the two ends of the ramp, which a negative alpha swaps."
    " Its vector code clamps x * alpha + beta, as its documentation says."
)

CAUSES = {
    "HardSigmoid": [(lambda case: case.params.alpha < 0, FALLING_RAMP)],
    "HardSwish": [(lambda case: case.params.alpha < 0, FALLING_RAMP)],
    "Softplus": [
        (
            lambda case: (case.inputs[0] > 88.7).any(),
            "It computes log(exp(x) + 1), and exp overflows above 88.7.",
        )
    ],
    "Reduction": [
        (
            lambda case: case.params.operation == 10 and (np.abs(case.inputs[0]) > 87).any(),
            "Its log-sum-exp does not subtract the maximum.",
        )
    ],
    "MultiHeadAttention": [
        (
            lambda case: case.params.attn_mask and np.isneginf(case.inputs[-1]).all(-1).any(),
            "A fully masked row gives NaN.",
        )
    ],
    "UnaryOp": [
        (lambda case: case.params.op_type in (14, 15) and _has_infinity(case), INFINITE_DIVISOR)
    ],
    "BinaryOp": [
        (
            _power_of_a_negative,
            "Its vector pow is exp(b * log(a)), and the log of a negative number is NaN, which its"
            " exp clamps to 2.4e38. The scalar tail calls powf.",
        ),
        (
            lambda case: case.params.op_type in (3, 8, 10, 11, 15, 16) and _has_infinity(case),
            INFINITE_DIVISOR,
        ),
        (
            lambda case: case.params.op_type in (6, 9) and _has_infinity(case),
            "Its vector log reads infinity as 2**128, so a negative power of it is not zero.",
        ),
    ],
    "Requantize": [
        (
            _per_channel_in_packs_of_4,
            "On x86 it loads per-channel scales and biases only at pack 8 and 16. At pack 4 every"
            " lane gets the first one's.",
        ),
        (
            lambda case: case.params.activation_type == 6 and case.params.activation_params[0] < 0,
            FALLING_RAMP,
        ),
    ],
}
