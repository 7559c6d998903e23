// y = activate(p.scale * sum(a * b) + p.c_scale * c). The lanes run along y's outermost axis.
// Each operand has `strides`: how far its unpacked index moves along y's c, d, h and w, and from term
// to term. `share` channels of y read the same elements of b. Within a run of p.run terms, an
// operand's terms are `step` elements apart in its buffer.

// The lanes all hold one element, or one pack; otherwise they are gathered.
#define LANES_ALIKE 0
#define LANES_PACKED 1

__kernel void product(INPUT(a), INPUT(b), INPUT(c), OUTPUT(y), const Params p) {
    const Shape out = y_shape;
    const int position = get_global_id(0), block = get_global_id(1), channel = block * PACK;
    // Without this guard, PoCL tries to vectorise the loops below across work-items, and aborts.
    if (position >= out.size) return;
    const int d = position / (out.h * out.w), h = position / out.w % out.h, w = position % out.w;
    const ivec channels = min(LANE_IDS + channel, out.c - 1);
    const ivec a_lanes = channels * p.a_strides[0], b_lanes = channels / p.share * p.b_strides[0];
    int i = d * p.a_strides[1] + h * p.a_strides[2] + w * p.a_strides[3];
    int j = d * p.b_strides[1] + h * p.b_strides[2] + w * p.b_strides[3];

    vec total = 0;
    for (int k = 0, a_at = 0, b_at = 0, run_end = 0; k < p.terms; k++) {
        if (k == run_end) {
            a_at = at(a, FIRST(a_lanes) + i), b_at = at(b, FIRST(b_lanes) + j);
            run_end += p.run;
        }
        vec left, right;
        if (p.a_lanes == LANES_ALIKE) left = get(a, a_at);
        else if (p.a_lanes == LANES_PACKED) left = load(a, a_at / PACK);
        else gather(left, a, a_lanes + i);
        if (p.b_lanes == LANES_ALIKE) right = get(b, b_at);
        else if (p.b_lanes == LANES_PACKED) right = load(b, b_at / PACK);
        else gather(right, b, b_lanes + j);
        total = R(total + left * right);
        a_at += p.a_step, i += p.a_strides[4];
        b_at += p.b_step, j += p.b_strides[4];
    }
    vec bias;
    gather(bias, c, channels * p.c_strides[0] + d * p.c_strides[1] + h * p.c_strides[2] + w * p.c_strides[3]);
    total = R(total * (real)p.scale + R(bias * (real)p.c_scale));
    store(y, block * out.cstep + position, activate(total, p.activation, p.alpha, p.beta));
}
