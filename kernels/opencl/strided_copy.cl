// Fill y with elements of x, in any order. Their packs and formats may differ.
//
// y's channel is split into two digits and its position into four. Digit i has p.length[i] values,
// and reads x at p.start[i] + digit on an axis of p.extent[i] elements, p.stride[i] apart when unpacked.
// p.border says what lies beyond the extent. `fill` holds the constant, one for each channel of y.
enum { CONSTANT, REPLICATE, REFLECT, WRAP, KEEP };
enum { CHANNEL_DIGITS = 2, DIGITS = 6 };

// What these digits of `index` add to the index in x, or -1 beyond the border.
int source(int index, int first, int last, const Params *p) {
    int flat = 0;
    for (int axis = last - 1; axis >= first; axis--) {
        const int end = p->extent[axis] - 1;
        int i = index % p->length[axis] + p->start[axis];
        index /= p->length[axis];
        if (i < 0 || i > end) {
            if (p->border == REPLICATE) i = i < 0 ? 0 : end;
            else if (p->border == REFLECT) i = i < 0 ? -i : 2 * end - i;
            else if (p->border == WRAP) i %= end + 1;
            else return -1;
        }
        flat += i * p->stride[axis];
    }
    return flat;
}

__kernel void strided_copy(INPUT(x), INPUT(fill), OUTPUT(y), const Params p) {
    const int position = get_global_id(0), block = get_global_id(1);
    const int index = block * y_shape.cstep + position;
    const int shift = source(position, CHANNEL_DIGITS, DIGITS, &p);

    int flats[PACK];
    bool is_reached = false, is_pack = x_shape.pack == PACK;
    for (int i = 0; i < PACK; i++) {
        const bool is_channel = block * PACK + i < y_shape.c;
        const int origin = is_channel && shift >= 0 ? source(block * PACK + i, 0, CHANNEL_DIGITS, &p) : -1;
        flats[i] = origin < 0 ? -1 : origin + shift;
        is_reached = is_reached || origin >= 0;
        if (is_channel) is_pack = is_pack && origin >= 0 && flats[i] == flats[0] + i * x_shape.size;
    }
    if (!is_reached && p.border == KEEP) return;

    vec value;
    if (is_pack && at(x, flats[0]) % PACK == 0) {
        value = load(x, at(x, flats[0]) / PACK);
    } else {
        const ivec sources = VLOAD(0, flats);
        const vec beyond = p.border == KEEP ? load(y, index) : load(fill, block);
        gather(value, x, sources);
        value = sources < 0 ? beyond : value;
    }
    store(y, index, value);
}
