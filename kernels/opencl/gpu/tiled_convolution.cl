// convolution.cl for one large group: a matrix product whose second operand is read from the windows.
#include "gpu/tiles.cl"

__kernel __attribute__((reqd_work_group_size(256, 1, 1)))
void tiled_convolution(INPUT(x), INPUT(weight_data), INPUT(bias_data), OUTPUT(y), const Params p) {
    __local Tile weights, values;
    const Shape in = x_shape, out = y_shape;
    // Channels past the end repeat the last one, and are never stored.
    const int first_channel = get_group_id(1) * TILE, last_channel = out.c - 1;
    // Two work-items share the reading of each position's window.
    const int column = get_local_id(0) % TILE, first_term = get_local_id(0) / TILE * (DEPTH / 2);
    const int window = get_group_id(0) * TILE + column;
    const int od = window / (out.h * out.w), oh = window / out.w % out.h, ow = window % out.w;

    float totals[8][8];
    UNROLLED for (int i = 0; i < 8; i++) {
        const float bias = get(bias_data, min(first_channel + (int)OWN_CHANNEL(i), last_channel));
        UNROLLED for (int j = 0; j < 8; j++) totals[i][j] = bias;
    }
    for (int tap = 0; tap < p.kernel_d * p.kernel_h * p.kernel_w; tap++) {
        const int d = od * p.stride_d + tap / (p.kernel_h * p.kernel_w) * p.dilation_d - p.pad_d;
        const int h = oh * p.stride_h + tap / p.kernel_w % p.kernel_h * p.dilation_h - p.pad_h;
        const int w = ow * p.stride_w + tap % p.kernel_w * p.dilation_w - p.pad_w;
        const bool inside = d >= 0 && d < in.d && h >= 0 && h < in.h && w >= 0 && w < in.w;
        const int source = (d * in.h + h) * in.w + w;
        for (int k = 0; k < in.c; k += DEPTH) {
            FILL(weights, k + term >= in.c ? 0.0f : get(weight_data,
                 offset(weight_data, min(first_channel + row, last_channel), tap * in.c + k + term)));
            UNROLLED for (int i = 0; i < DEPTH / 2; i++) {
                const int input = k + first_term + i;
                const float beyond = input < in.c ? p.pad_value : 0.0f;
                values.at[first_term + i][column] =
                    inside && input < in.c ? get(x, offset(x, input, source)) : beyond;
            }
            ACCUMULATE(totals, weights, values);
        }
    }
    FINISH(totals, activate(total, p.activation, p.alpha, p.beta));
}
