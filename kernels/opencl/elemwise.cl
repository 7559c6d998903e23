// One operation on up to four operands, which may be broadcast, strided or packed differently.
//
// An operand's flat index moves by p.channel_steps[operand] for each channel of y, and by
// p.steps[4 * axis + operand] along each of y's other axes, which come innermost first.

// A whole pack where x is packed like y; else one element for all lanes, or one for each.
// `gather` will not do: PoCL aborts on a loop of fixed length inside a branch.
#define FETCH(value, x, operand, flat)                                                        \
    vec value;                                                                                \
    if (p.access[operand] == 1) value = load(x, block * x##_shape.cstep + flat);              \
    else if (p.access[operand] == 2) value = (vec)get(x, at(x, flat));                        \
    else {                                                                                    \
        real lanes[PACK] = {0};                                                               \
        for (int channel = block * PACK; channel < end; channel++)                            \
            lanes[channel % PACK] = get(x, at(x, channel * p.channel_steps[operand] + flat)); \
        value = VLOAD(0, lanes);                                                              \
    }

__kernel void elemwise(INPUT(a), INPUT(b), INPUT(c), INPUT(d), OUTPUT(y), const Params p) {
    const int position = get_global_id(0), block = get_global_id(1);
    const int end = min((block + 1) * PACK, y_shape.c);
    int4 flat = 0;
    for (int axis = 0, rest = position; rest > 0; axis++) {
        const int index = rest % p.lengths[axis], i = 4 * axis;
        rest /= p.lengths[axis];
        flat += index * (int4)(p.steps[i], p.steps[i + 1], p.steps[i + 2], p.steps[i + 3]);
    }
    FETCH(first, a, 0, flat.s0);
    FETCH(second, b, 1, flat.s1);
    FETCH(third, c, 2, flat.s2);
    FETCH(fourth, d, 3, flat.s3);
    store(y, block * y_shape.cstep + position, OPERATION(first, second, third, fourth));
}
