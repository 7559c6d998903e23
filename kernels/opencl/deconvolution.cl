// Grouped transposed convolution: each output collects the inputs that reach it.
// The lanes are output channels. weight_data is (out, taps * inputs), packed along out.
// x may have any pack, but has y's if p.depthwise.
__kernel void deconvolution(INPUT(x), INPUT(weight_data), INPUT(bias_data), OUTPUT(y), const Params p) {
    const Shape in = x_shape, out = y_shape;
    const int position = get_global_id(0), block = get_global_id(1);

    const int inputs = in.c / p.group, outputs = out.c / p.group;  // in each group
    const bool one_group = p.group == 1 || outputs % PACK == 0;  // all lanes read the same inputs
    const int first_input = block * PACK / outputs * inputs;
    const ivec first_inputs = min(LANE_IDS + block * PACK, out.c - 1) / outputs * inputs;

    vec total = load(bias_data, block);
    for (int kh = 0; kh < p.kernel_h; kh++)
    for (int kw = 0; kw < p.kernel_w; kw++) {
        const int h = position / out.w + p.pad_h - kh * p.dilation_h;
        const int w = position % out.w + p.pad_w - kw * p.dilation_w;
        const bool inside = h >= 0 && h < in.h * p.stride_h && w >= 0 && w < in.w * p.stride_w;
        if (!inside || h % p.stride_h || w % p.stride_w) continue;
        const int source = h / p.stride_h * in.w + w / p.stride_w;
        const int term = block * weight_data_shape.cstep + (kh * p.kernel_w + kw) * inputs;
        for (int i = 0; i < inputs; i++) {
            vec value;
            if (p.depthwise) value = load(x, block * in.cstep + source);
            else if (one_group) value = get(x, offset(x, first_input + i, source));
            else gather(value, x, (first_inputs + i) * in.size + source);
            total = R(total + value * load(weight_data, term + i));
        }
    }
    store(y, block * out.cstep + position, activate(total, p.activation, p.alpha, p.beta));
}
