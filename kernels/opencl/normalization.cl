// Normalisation with a two-pass variance. x and y have the same pack, and may be one buffer.
// A group is p.length positions of p.channels channels. With one channel, each lane is a group of its
// own; with more, lanes are combined. A work-item has p.span blocks, which no group straddles.

// The mean of x - centre, or of its square, over the channels from start up to end.
vec moment(INPUT(x), const Params p, int row, int start, int end, vec centre, bool squared) {
    vec total = 0.0f;
    for (int block = start / PACK; block * PACK < end; block++) {
        const ivec channels = LANE_IDS + block * PACK;
        for (int i = row; i < row + p.length; i++) {
            vec value = R(load(x, block * x_shape.cstep + i) - centre);
            if (squared) value = R(value * value);
            total = (channels >= start && channels < end) ? R(total + value) : total;
        }
    }
    if (p.channels > 1) total = lane_sum(total);
    return R(total / (float)(p.length * p.channels));
}

__kernel void normalization(INPUT(x), INPUT(gamma_data), INPUT(beta_data), OUTPUT(y), const Params p) {
    const Shape in = x_shape, out = y_shape;
    const int rows = out.size / p.length, piece = get_global_id(0);
    const int row = piece % rows * p.length, first_block = piece / rows * p.span;
    const int width = p.channels > 1 ? p.channels : PACK;  // the channels that are measured at once

    int start = first_block * PACK;
    vec mean = 0.0f, gain = 0.0f;
    for (int block = first_block; block < min(first_block + p.span, out.blocks); block++) {
        // Measure each group that starts in this block, before any of it is overwritten.
        for (; start < min((block + 1) * PACK, out.c); start += width) {
            const int end = min(start + width, out.c);
            vec centre = 0.0f;
            if (p.centred) centre = moment(x, in, p, row, start, end, centre, false);
            const vec variance = moment(x, in, p, row, start, end, centre, true);
            const ivec onwards = LANE_IDS + block * PACK >= start;
            mean = onwards ? centre : mean;
            gain = onwards ? R(rsqrt(R(variance + p.eps))) : gain;
        }
        for (int i = 0; i < p.length; i++) {
            const vec gamma = p.per_channel ? load(gamma_data, block) : (vec)get(gamma_data, i);
            const vec beta = p.per_channel ? load(beta_data, block) : (vec)get(beta_data, i);
            const vec value = R(R(load(x, block * in.cstep + row + i) - mean) * gain);
            store(y, block * out.cstep + row + i, R(value * gamma + beta));
        }
        // The last lane's group may go on in the next block.
        mean = lane(mean, PACK - 1), gain = lane(gain, PACK - 1);
    }
}
