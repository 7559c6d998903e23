// The maximum or the mean of a box, in up to three dimensions. x and y have the same pack.
// A kernel size of 0 means adaptive boxes, which divide the input evenly among the outputs.
int2 box(int i, int length, int outputs, int size, int stride, int pad) {
    if (size == 0) return (int2)(length * i / outputs, (length * (i + 1) + outputs - 1) / outputs);
    return (int2)(max(i * stride - pad, 0), min(i * stride - pad + size, length));
}

__kernel void pooling(INPUT(x), OUTPUT(y), const Params p) {
    const Shape in = x_shape, out = y_shape;
    const int position = get_global_id(0), block = get_global_id(1);
    const int2 ds = box(position / (out.h * out.w), in.d, out.d, p.kernel_d, p.stride_d, p.pad_d);
    const int2 hs = box(position / out.w % out.h, in.h, out.h, p.kernel_h, p.stride_h, p.pad_h);
    const int2 ws = box(position % out.w, in.w, out.w, p.kernel_w, p.stride_w, p.pad_w);

    vec result = p.average ? 0.0f : -INFINITY;
    for (int d = ds.x; d < ds.y; d++)
    for (int h = hs.x; h < hs.y; h++)
    for (int w = ws.x; w < ws.y; w++) {
        const vec value = load(x, block * in.cstep + (d * in.h + h) * in.w + w);
        result = p.average ? R(result + value) : maximum(result, value);
    }
    const int count = p.count ? p.count : (ds.y - ds.x) * (hs.y - hs.x) * (ws.y - ws.x);
    if (p.average) result = R(result / (float)count);
    store(y, block * out.cstep + position, result);
}
