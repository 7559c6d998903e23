def _per_channel_in_packs_of_4(case):
    return case.inputs[0].shape[0] % 8 == 4 and any(w.size > 1 for w in case.weights.values())


FALLING_RAMP = (
    "Its scalar code compares x with the two ends of the ramp, which a negative alpha swaps."
    " Its vector code clamps x * alpha + beta, as its documentation says."
)

CAUSES = {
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
