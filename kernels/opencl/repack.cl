// Copy a tensor into another pack and format.
__kernel void repack(INPUT(x), OUTPUT(y), const Params p) {
    const int position = get_global_id(0), block = get_global_id(1);
    const ivec channels = LANE_IDS + block * PACK;
    vec value;
    gather(value, x, channels < y_shape.c ? channels * y_shape.size + position : (ivec)-1);
    store(y, block * y_shape.cstep + position, value);
}
