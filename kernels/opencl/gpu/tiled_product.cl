// product.cl for two large matrices. a's rows are y's channels, and b's are its positions.
// A_TRANSPOSED and B_TRANSPOSED say that the terms run along an operand's outermost axis.
#include "gpu/tiles.cl"

// Rows past the end repeat the last one, and are never stored.
#define ELEMENT(t, transposed, row, rows, term)                                               \
    (term >= p.terms ? 0.0f                                                                   \
     : transposed    ? get(t, offset(t, term, min(row, rows - 1)))                            \
                     : get(t, offset(t, min(row, rows - 1), term)))

__kernel __attribute__((reqd_work_group_size(256, 1, 1)))
void tiled_product(INPUT(a), INPUT(b), INPUT(c), OUTPUT(y), const Params p) {
    __local Tile a_tile, b_tile;
    const int a_row = get_group_id(1) * TILE, b_row = get_group_id(0) * TILE;
    float totals[8][8] = {{0}};
    for (int k = 0; k < p.terms; k += DEPTH) {
        FILL(a_tile, ELEMENT(a, A_TRANSPOSED, a_row + row, y_shape.c, k + term));
        FILL(b_tile, ELEMENT(b, B_TRANSPOSED, b_row + row, y_shape.size, k + term));
        ACCUMULATE(totals, a_tile, b_tile);
    }
#define BIAS get(c, at(c, channel * p.c_strides[0] + position * p.c_strides[1]))
    FINISH(totals, activate(R(total * p.scale + R(BIAS * p.c_scale)), p.activation, p.alpha, p.beta));
}
