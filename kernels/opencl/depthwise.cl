// Convolution of each channel by itself. weight_data is (channels, taps), packed like x and y.
__kernel void depthwise(INPUT(x), INPUT(weight_data), INPUT(bias_data), OUTPUT(y), const Params p) {
    const Shape in = x_shape, out = y_shape;
    const int position = get_global_id(0), block = get_global_id(1);
    const int oh = position / out.w, ow = position % out.w;

    vec total = load(bias_data, block);
    for (int kh = 0; kh < p.kernel_h; kh++) {
        const int h = oh * p.stride_h + kh * p.dilation_h - p.pad_h;
        for (int kw = 0; kw < p.kernel_w; kw++) {
            const int w = ow * p.stride_w + kw * p.dilation_w - p.pad_w;
            vec value = (real)p.pad_value;
            if (h >= 0 && h < in.h && w >= 0 && w < in.w)
                value = load(x, block * in.cstep + h * in.w + w);
            const vec weight = load(weight_data, block * weight_data_shape.cstep + kh * p.kernel_w + kw);
            total = R(total + value * weight);
        }
    }
    store(y, block * out.cstep + position, activate(total, p.activation, p.alpha, p.beta));
}
