// Copy a large tensor into another pack on a CPU, where a work-item for each pack costs more than the
// copy. A work-item moves p.lanes channels by p.span positions, which stay in the first-level cache.
// PACK is the narrower of the two packs, and there are no padding lanes.
__kernel void repack_spans(INPUT(x), OUTPUT(y), const Params p) {
    const int start = get_global_id(0) * p.span, first = get_global_id(1) * p.lanes;
    const long count = min(p.span, y_shape.size - start);
    const long x_step = x_shape.pack / PACK, y_step = y_shape.pack / PACK;
    for (int channel = first; channel < first + p.lanes; channel += PACK) {
        const long source = offset(x, channel, start) / PACK, target = offset(y, channel, start) / PACK;
        for (long i = 0; i < count; i++)
            JOIN(y_format, _store)(y, target + i * y_step, load(x, source + i * x_step));
    }
}
