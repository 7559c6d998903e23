// What the tiled kernels share. A work-group of 256 makes 128 channels by 128 positions of y, and
// each work-item keeps 8 by 8 of those sums in registers. Terms pass through local memory, DEPTH at
// a time, and are added in the plain kernels' order. PACK is 1, and tensors may have any pack.
#define TILE 128
#define DEPTH 16  // 32 would need more local memory than OpenCL promises
#define PITCH (TILE + 4)  // so that neighbouring terms fall in different banks
#define UNROLLED _Pragma("unroll")

typedef union { float at[DEPTH][PITCH]; float4 quads[DEPTH][PITCH / 4]; } Tile;

// A work-item's 8 channels, and its 8 positions, are two runs of four, half a tile apart.
#define OWN_CHANNEL(i) (get_local_id(0) / 16 * 4 + (i) % 4 + (i) / 4 * 64)
#define OWN_POSITION(j) (get_local_id(0) % 16 * 4 + (j) % 4 + (j) / 4 * 64)

// Copies `value`, an expression in `row` and `term`. 32 neighbours read 4 rows by 8 terms, which
// takes few cache lines whichever way the matrix lies.
#define FILL(tile, value)                                                                     \
    UNROLLED for (int i = 0; i < DEPTH / 2; i++) {                                            \
        const int row = (int)get_local_id(0) / 8 + i % 4 * 32;                                \
        const int term = (int)get_local_id(0) % 8 + i / 4 * 8;                                \
        tile.at[term][row] = (value);                                                         \
    }

#define EIGHT(tile, term, first)                                                              \
    (float8)(tile.quads[term][(first) / 4], tile.quads[term][(first) / 4 + 16])

// totals[i][j] += channels[term][i] * positions[term][j], for every term of the two tiles.
#define ACCUMULATE(totals, channels, positions)                                               \
    barrier(CLK_LOCAL_MEM_FENCE);                                                             \
    _Pragma("unroll 4") for (int term = 0; term < DEPTH; term++) {                            \
        float left[8], right[8];                                                              \
        vstore8(EIGHT(channels, term, OWN_CHANNEL(0)), 0, left);                              \
        vstore8(EIGHT(positions, term, OWN_POSITION(0)), 0, right);                           \
        UNROLLED for (int i = 0; i < 8; i++)                                                  \
        UNROLLED for (int j = 0; j < 8; j++) totals[i][j] = R(totals[i][j] + left[i] * right[j]); \
    }                                                                                         \
    barrier(CLK_LOCAL_MEM_FENCE)

// Stores `value`, an expression in `total`, `channel` and `position`, and zeroes the padding lanes.
// The totals are copied because only an array with constant indices stays in registers.
#define FINISH(totals, value)                                                                 \
    float finished[64];                                                                       \
    UNROLLED for (int i = 0; i < 64; i++) finished[i] = totals[i / 8][i % 8];                 \
    _Pragma("unroll 1") for (int i = 0; i < 64; i++) {                                        \
        const int channel = get_group_id(1) * TILE + OWN_CHANNEL(i / 8);                      \
        const int position = get_group_id(0) * TILE + OWN_POSITION(i % 8);                    \
        const float total = finished[i];                                                      \
        if (position < y_shape.size && channel < y_shape.blocks * y_shape.pack)               \
            put(y, offset(y, channel, position), channel < y_shape.c ? (value) : 0.0f);       \
    }
