CAUSES = {
    "Packing": [
        (
            lambda case: (
                case.params.use_padding and case.input_shapes[0][0] % case.params.out_elempack
            ),
            "ncnn forgets the true channel count and leaves the padding lanes unset, so its output"
            " has another shape. The back end skips it.",
        )
    ],
}
