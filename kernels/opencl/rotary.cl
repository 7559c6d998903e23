// Turn pairs of features by an angle that depends on the row. The lanes are heads.
// x and y have the same pack. The caches have a column for each pair, or one for each feature.
__kernel void rotary(INPUT(x), INPUT(cosines), INPUT(sines), OUTPUT(y), const Params p) {
    const Shape in = x_shape, out = y_shape;
    const int position = get_global_id(0), block = get_global_id(1);
    const int row = position / out.w, feature = position % out.w;
    const int apart = p.interleaved ? 1 : out.w / 2;
    const bool is_second = feature / apart % 2 == 1;
    const int column = p.interleaved ? feature / 2 : feature % cosines_shape.size;
    const float cosine = get(cosines, offset(cosines, row, column));
    const float sine = get(sines, offset(sines, row, column));

    const int source = block * in.cstep + position;
    const vec other = is_second ? load(x, source - apart) : -load(x, source + apart);
    store(y, block * out.cstep + position, R(load(x, source) * cosine + R(other * sine)));
}
