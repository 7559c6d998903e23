// Grouped convolution in up to three dimensions. The lanes are output channels.
// weight_data is (out, taps * inputs), packed along out. x may have any pack.
__kernel void convolution(INPUT(x), INPUT(weight_data), INPUT(bias_data), OUTPUT(y), const Params p) {
    const Shape in = x_shape, out = y_shape;
    const int position = get_global_id(0), block = get_global_id(1);
    const int od = position / (out.h * out.w), oh = position / out.w % out.h, ow = position % out.w;

    const int inputs = in.c / p.group, outputs = out.c / p.group;  // in each group
    const bool one_group = p.group == 1 || outputs % PACK == 0;  // all lanes read the same inputs
    const int first_input = block * PACK / outputs * inputs;
    const ivec first_inputs = min(LANE_IDS + block * PACK, out.c - 1) / outputs * inputs;

    vec total = load(bias_data, block);
    int term = block * weight_data_shape.cstep;
    for (int kd = 0; kd < p.kernel_d; kd++)
    for (int kh = 0; kh < p.kernel_h; kh++)
    for (int kw = 0; kw < p.kernel_w; kw++) {
        const int d = od * p.stride_d + kd * p.dilation_d - p.pad_d;
        const int h = oh * p.stride_h + kh * p.dilation_h - p.pad_h;
        const int w = ow * p.stride_w + kw * p.dilation_w - p.pad_w;
        const bool inside = d >= 0 && d < in.d && h >= 0 && h < in.h && w >= 0 && w < in.w;
        const int source = (d * in.h + h) * in.w + w;
        for (int i = 0; i < inputs; i++) {
            vec value = (real)p.pad_value;
            if (inside && one_group) value = get(x, offset(x, first_input + i, source));
            else if (inside) gather(value, x, (first_inputs + i) * in.size + source);
            total = R(total + value * load(weight_data, term + i));
        }
        term += inputs;
    }
    store(y, block * out.cstep + position, activate(total, p.activation, p.alpha, p.beta));
}
