// One operation on every element, with two parameters. x and y have the same layout.
__kernel void unary(INPUT(x), OUTPUT(y), const Params p) {
    const int position = get_global_id(0), block = get_global_id(1);
    const vec value = load(x, block * x_shape.cstep + position);
    const vec alpha = (real)p.alpha, beta = (real)p.beta;
    store(y, block * y_shape.cstep + position, OPERATION(value, alpha, beta, beta));
}
