// Dynamic weights, of any pack, into the (out, taps * inputs) that the convolutions read.
// Within a group of x, p.steps are the distances between outputs and between inputs.
__kernel void arrange_weights(INPUT(x), OUTPUT(y), const Params p) {
    const Shape out = y_shape;
    const int term = get_global_id(0), block = get_global_id(1);
    const ivec channels = min(LANE_IDS + block * PACK, out.c - 1);
    const ivec rows = channels / p.outputs * p.outputs * out.size + channels % p.outputs * p.steps[0];
    vec value;
    gather(value, x, rows + term % p.inputs * p.steps[1] + term / p.inputs);
    store(y, block * out.cstep + term, value);
}
