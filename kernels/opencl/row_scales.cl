// For dynamic quantisation: y = 127 / the largest magnitude in each row of x, or 1 if that is 0.
// The lanes are rows. Term k of a row is at row * p.row_stride + k * p.term_stride, unpacked.
__kernel void row_scales(INPUT(x), OUTPUT(inverse), OUTPUT(y), const Params p) {
    const int block = get_global_id(1);
    const ivec starts = min(LANE_IDS + block * PACK, y_shape.c - 1) * p.row_stride;
    vec top = 0.0f;
    for (int k = 0; k < p.terms; k++) {
        vec value;
        gather(value, x, starts + k * p.term_stride);
        top = maximum(fabs(value), top);
    }
    const vec scale = top == 0.0f ? (vec)1.0f : 127.0f / top;
    store(y, block, scale);
    store(inverse, block, 1.0f / scale);
}
