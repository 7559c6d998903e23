// One operation on every element, with two operands that have one value for each channel.
__kernel void channelwise(INPUT(x), INPUT(b), INPUT(c), OUTPUT(y), const Params p) {
    const int position = get_global_id(0), block = get_global_id(1);
    const vec value = load(x, block * x_shape.cstep + position);
    const vec second = load(b, block), third = load(c, block);
    store(y, block * y_shape.cstep + position, OPERATION(value, second, third, third));
}
