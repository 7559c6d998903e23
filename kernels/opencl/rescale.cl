// activate(x * scale_in + bias) * scale_out, with one of each for a channel; then maybe to int8.
__kernel void rescale(INPUT(x), INPUT(scale_in), INPUT(bias), INPUT(scale_out), OUTPUT(y), const Params p) {
    const int position = get_global_id(0), block = get_global_id(1);
    vec value = R(load(x, block * x_shape.cstep + position) * load(scale_in, block) + load(bias, block));
    value = R(activate(value, p.activation, p.alpha, p.beta) * load(scale_out, block));
    if (p.saturate) value = isnan(value) ? (vec)0 : clamp(round(value), -127.0f, 127.0f);
    store(y, block * y_shape.cstep + position, value);
}
