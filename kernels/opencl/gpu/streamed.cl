// One operation on up to four operands, each laid out like y or else one number.
// Bit i of NUMBERS is set if operand i is a number. Buffers are walked as flat arrays, gaps and all.
#include "gpu/aligned.cl"

#define FETCH(t, operand) (NUMBERS >> operand & 1 ? (vec)get(t, 0) : load_aligned(t, index))

__kernel void streamed(INPUT(a), INPUT(b), INPUT(c), INPUT(d), OUTPUT(y), const Params p) {
    const int index = get_global_id(0);
    if (index >= p.vectors) return;
    const vec first = FETCH(a, 0), second = FETCH(b, 1), third = FETCH(c, 2), fourth = FETCH(d, 3);
    store_aligned(y, index, OPERATION(first, second, third, fourth));
}
