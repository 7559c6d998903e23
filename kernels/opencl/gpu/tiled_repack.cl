// Copy a tensor from pack X_PACK to Y_PACK. A work-group moves LANES channels by SPAN positions through
// local memory, so that it both reads and writes whole vectors that lie side by side.
#include "gpu/aligned.cl"

#define LANES (X_PACK > Y_PACK ? X_PACK : Y_PACK)

// A tensor's part of the tile is a run of SPAN packs in each of its blocks. `element` counts through them.
#define BLOCK(element, pack) ((element) / (SPAN * pack))
#define POSITION(element, pack) ((element) / pack % SPAN)

// The extra place in every 32 spreads strided accesses over the banks.
uint place(uint element, uint pack) {
    const uint i = POSITION(element, pack) * LANES + BLOCK(element, pack) * pack + element % pack;
    return i + i / 32;
}

// The index of the vector that starts with this element, or -1 past the last position.
int vector_index(Shape s, uint element, uint pack) {
    const uint block = get_group_id(1) * (LANES / pack) + BLOCK(element, pack);
    const uint position = get_group_id(0) * SPAN + POSITION(element, pack);
    return position < s.size ? ((block * s.cstep + position) * pack + element % pack) / PACK : -1;
}

__kernel void tiled_repack(INPUT(x), OUTPUT(y), const Params p) {
    __local float tile[LANES * SPAN / 32 * 33];
    const uint first = get_local_id(0) * PACK;
    const int source = vector_index(x_shape, first, X_PACK), target = vector_index(y_shape, first, Y_PACK);
    float values[PACK];
    VSTORE(source < 0 ? (vec)0 : load_aligned(x, source), 0, values);
#pragma unroll
    for (int i = 0; i < PACK; i++) tile[place(first + i, X_PACK)] = values[i];
    barrier(CLK_LOCAL_MEM_FENCE);
#pragma unroll
    for (int i = 0; i < PACK; i++) values[i] = tile[place(first + i, Y_PACK)];
    if (target >= 0) store_aligned(y, target, VLOAD(0, values));
}
