// One operation on large tensors that are laid out alike, on a CPU: wide vectors whatever their pack.
//
// Its operands are a and b if p.binary, and else a, p.alpha and p.beta. Each tensor is rows of p.length
// elements: its blocks, or one row if no gaps part them. A work-item takes p.piece elements of a row.
__kernel void streamed(INPUT(a), INPUT(b), OUTPUT(y), const Params p) {
    const int parts = (p.length + p.piece - 1) / p.piece;
    const int row = get_global_id(0) / parts, start = get_global_id(0) % parts * p.piece;
    const int count = min(p.piece, p.length - start);
    const vec alpha = (real)p.alpha, beta = (real)p.beta;
    a += row * a_shape.cstep * a_shape.pack + start;
    b += row * b_shape.cstep * b_shape.pack + start;
    y += row * y_shape.cstep * y_shape.pack + start;
    for (int i = 0; i < count / PACK; i++) {
        const vec first = load(a, i), second = p.binary ? load(b, i) : alpha;
        JOIN(y_format, _store)(y, i, OPERATION(first, second, beta, beta));  // no padding lanes to zero
    }
    for (int i = count - count % PACK; i < count; i++) {
        const vec first = (vec)get(a, i), second = p.binary ? (vec)get(b, i) : alpha;
        put(y, i, OPERATION(first, second, beta, beta));
    }
}
