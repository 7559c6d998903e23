from workbench.layers.families import convolution, pooling


def dilated_beyond_the_output(case):
    p = case.params
    square = p.kernel_w == p.kernel_h and p.dilation_w == p.dilation_h
    narrow = min(case.output_shapes[0][1:], default=1) < p.dilation_w
    return square and narrow and p.stride_w == p.stride_h == 1


def odd_depth_padding(case):
    p = case.params
    if p.pad_mode != pooling.SAME_LOWER or p.global_pooling or p.adaptive_pooling:
        return False
    depth = pooling.windows(p, case.input_shapes[0])[0]
    return depth.before != depth.after


def odd_depth_padding_in_a_convolution(case):
    depth = convolution.windows(case.params, case.input_shapes[0])[0]
    return case.params.pad_left == convolution.SAME_LOWER and depth.before != depth.after


def negative_same_padding(case):
    p, is_pooling = case.params, "pad_mode" in case.params
    if is_pooling and (p.global_pooling or p.adaptive_pooling):
        return False
    same = p.pad_mode >= pooling.SAME_UPPER if is_pooling else p.pad_left < 0
    geometry = (pooling if is_pooling else convolution).windows(p, case.input_shapes[0])
    needed = [window.same_padding for window in geometry]
    return same and min(needed) < 0 < max(needed)


def in_int8(case):
    return bool(case.params.int8_scale_term)


def depthwise_int8_by_eight(case):
    p = case.params
    return in_int8(case) and p.group == p.num_output == len(case.inputs[0]) and p.group % 8 == 0


def grouped_int8_by_eight(case):
    return in_int8(case) and case.params.num_output // case.params.group % 8 == 0


DILATION = (
    dilated_beyond_the_output,
    "Without packing, x86 prepares only an inner undilated layer, but an output narrower than the"
    " dilation takes the ordinary path, whose weights were never prepared. It crashes.",
)
SAME = (
    negative_same_padding,
    "Where one axis needs SAME padding and a stride skips the end of another, the other's negative"
    " padding is applied too. Windows shift, and packed tensors are written out of bounds.",
)
INT8_PADDING = (
    lambda case: in_int8(case) and case.params.pad_value <= -1 and len(case.inputs[0]) % 8 == 0,
    "At pack 8 the pad value is sign-extended before it is ORed into each byte, so seven lanes get -1.",
)
ODD_DEPTH = "SAME_LOWER puts the odd element of the depth's padding behind."
CAUSES = {
    "Convolution": [
        DILATION,
        SAME,
        INT8_PADDING,
        (
            lambda case: in_int8(case) and case.inputs[0].ndim == 1,
            "x86 takes the int8 path before it looks for a vector, which it then reads as one row.",
        ),
    ],
    "ConvolutionDepthWise": [
        DILATION,
        SAME,
        INT8_PADDING,
        (
            depthwise_int8_by_eight,
            "At pack 8, the scales are inverted by the 12-bit estimate rcpps.",
        ),
        (
            grouped_int8_by_eight,
            "Packed, the output is whatever the heap held; unpacked, it is right. Not traced.",
        ),
    ],
    "Convolution3D": [SAME, (odd_depth_padding_in_a_convolution, ODD_DEPTH)],
    "Pooling": [SAME],
    "Pooling3D": [
        SAME,
        (odd_depth_padding, ODD_DEPTH),
    ],
    "Reduction": [
        (
            lambda case: case.params.operation == 10 and abs(case.inputs[0]).max() > 88,
            "LogSumExp does not subtract the maximum, so exp overflows or underflows.",
        )
    ],
}
