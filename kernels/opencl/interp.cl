// Resizing through 1 (nearest), 2 (linear) or 4 (cubic) taps. x and y have the same pack.
// p.taps, p.step and p.start each hold the value for h, then for w.
float coefficient(float away, int taps) {
    const float t = fabs(away);
    if (taps < 4) return taps == 1 ? 1.0f : 1.0f - t;
    return t <= 1.0f ? (1.25f * t - 2.25f) * t * t + 1.0f : -0.75f * (t - 1.0f) * (t - 2.0f) * (t - 2.0f);
}

__kernel void interp(INPUT(x), OUTPUT(y), const Params p) {
    const Shape in = x_shape, out = y_shape;
    const int position = get_global_id(0), block = get_global_id(1);
    const float h = (float)(position / out.w) * p.step[0] + p.start[0];
    const float w = (float)(position % out.w) * p.step[1] + p.start[1];
    const int top = (int)floor(h) - (p.taps[0] - 1) / 2, left = (int)floor(w) - (p.taps[1] - 1) / 2;

    vec total = -0.0f;  // unlike 0, it keeps the sign of a zero that is only moved
    for (int j = top; j < top + p.taps[0]; j++) {
        const int source = block * in.cstep + clamp(j, 0, in.h - 1) * in.w;
        vec row = -0.0f;
        for (int i = left; i < left + p.taps[1]; i++)
            row = R(row + load(x, source + clamp(i, 0, in.w - 1)) * coefficient(w - i, p.taps[1]));
        total = R(total + row * coefficient(h - j, p.taps[0]));
    }
    store(y, block * out.cstep + position, total);
}
