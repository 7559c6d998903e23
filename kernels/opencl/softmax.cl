// Softmax over p.length packs. x and y have the same pack.
// Along the packed axis (p.across) the packs are the blocks of one position, and the lanes are
// combined too. Along any other axis they are p.inner apart, and each lane is a row of its own.
// In attention (p.attention), a row of -inf is fully masked, and its shares are 0 rather than NaN.
__kernel void softmax(INPUT(x), OUTPUT(y), const Params p) {
    const Shape in = x_shape, out = y_shape;
    const int row = get_global_id(0);
    int block = 0, position = row, x_step = in.cstep, y_step = out.cstep;
    if (!p.across) {
        const int rows = in.size / p.length;  // in a block
        block = row / rows;
        position = row % rows / p.inner * p.inner * p.length + row % p.inner;
        x_step = y_step = p.inner;
    }
    const int source = block * in.cstep + position, target = block * out.cstep + position;

    vec top = -INFINITY;
    for (int i = 0; i < p.length; i++) {
        const ivec channels = LANE_IDS + (p.across ? i : block) * PACK;
        top = channels < out.c ? maximum(top, load(x, source + i * x_step)) : top;
    }
    if (p.across) top = lane_max(top);
    if (p.attention) top = top == -INFINITY ? (vec)0 : top;

    vec total = 0.0f;
    for (int i = 0; i < p.length; i++) {
        const ivec channels = LANE_IDS + (p.across ? i : block) * PACK;
        const vec power = R(exp(R(load(x, source + i * x_step) - top)));
        total = channels < out.c ? R(total + power) : total;
    }
    if (p.across) total = lane_sum(total);
    if (p.attention) total = total == 0 ? (vec)1 : total;

    for (int i = 0; i < p.length; i++) {
        const vec power = R(exp(R(load(x, source + i * x_step) - top)));
        store(y, target + i * y_step, R(power / total));
    }
}
