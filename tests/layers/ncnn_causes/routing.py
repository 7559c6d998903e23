def _leaves_a_rest_within_rows(case):
    shape = case.input_shapes[0]
    axis = case.params.axis % len(shape)
    taken = sum(part[axis] for part in case.output_shapes)
    return len(shape) >= 3 and axis >= 2 and taken < shape[axis]


def _keeps_packed_channels_and_drops_depth(case):
    shape = case.input_shapes[0]
    return (len(shape), len(case.output_shapes[0]), case.params.c, shape[0] % 4) == (4, 3, 0, 0)


CAUSES = {
    "Reshape": [
        (
            _keeps_packed_channels_and_drops_depth,
            "From four dimensions to three, x86 takes c=0 as the number of packs, not of channels.",
        )
    ],
    "Slice": [
        (
            _leaves_a_rest_within_rows,
            "On x86 the read pointer moves on by the parts alone, so it never skips what the slices"
            " leave over. [[[0, 1, 2], [3, 4, 5]]] with slices=(1, 1), axis=2 gives 0, 2 and 1, 3,"
            " not 0, 3 and 1, 4.",
        )
    ],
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
