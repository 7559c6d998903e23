// Local response normalisation, across channels or within each. x and y have the same pack.
__kernel void lrn(INPUT(x), OUTPUT(y), const Params p) {
    const Shape in = x_shape;
    const int position = get_global_id(0), block = get_global_id(1), reach = p.size / 2;

    vec total = 0.0f, value;
    if (p.across) {
        for (int shift = -reach; shift < p.size - reach; shift++) {
            const ivec channels = LANE_IDS + block * PACK + shift;
            gather(value, x, channels < in.c ? channels * in.size + position : (ivec)-1);
            total = R(total + value * value);
        }
    } else {
        const int top = position / in.w - reach, left = position % in.w - reach;
        for (int h = max(top, 0); h < min(top + p.size, in.h); h++)
        for (int w = max(left, 0); w < min(left + p.size, in.w); w++) {
            value = load(x, block * in.cstep + h * in.w + w);
            total = R(total + value * value);
        }
    }
    const vec factor = R(pow(R(total * p.scale + p.bias), (vec)-p.beta));
    store(y, block * y_shape.cstep + position, R(load(x, block * in.cstep + position) * factor));
}
