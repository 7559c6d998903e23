// Reduces a box of p.box = (d, h, w) elements, and all the channels too if p.across.
// Across channels, the lanes are combined and y is unpacked. Otherwise y has x's pack.
enum { SUM, ASUM, SUMSQ, MEAN, LARGEST, SMALLEST, PROD, L1, L2, LOG_SUM, LOG_SUM_EXP };

vec combine(vec a, vec b, int kind) {
    if (kind == LARGEST) return maximum(a, b);
    if (kind == SMALLEST) return minimum(a, b);
    return R(kind == PROD ? a * b : a + b);
}

// Where element i of a box that is h by w lies in a channel.
int place(Shape s, int i, int h, int w) { return (i / (h * w) * s.h + i / w % h) * s.w + i % w; }

__kernel void reduction(INPUT(x), OUTPUT(y), const Params p) {
    const Shape in = x_shape;
    const int item = get_global_id(0), kind = p.kind;
    const int count = p.box[0] * p.box[1] * p.box[2], kept = in.size / count;
    const int corner = place(in, item % kept, in.h / p.box[1], in.w / p.box[2]);
    const int first = item / kept, last = p.across ? in.blocks : first + 1;

    vec top = -INFINITY;
    if (kind == LOG_SUM_EXP) {
        for (int block = first; block < last; block++)
        for (int i = 0; i < count; i++) {
            const vec value = load(x, block * in.cstep + corner + place(in, i, p.box[1], p.box[2]));
            top = LANE_IDS + block * PACK < in.c ? maximum(top, value) : top;
        }
        if (p.across) top = lane_max(top);
        top = isfinite(top) ? top : (vec)0.0f;
    }

    vec result = kind == LARGEST ? -INFINITY : kind == SMALLEST ? INFINITY : kind == PROD ? 1.0f : 0.0f;
    for (int block = first; block < last; block++)
    for (int i = 0; i < count; i++) {
        vec term = load(x, block * in.cstep + corner + place(in, i, p.box[1], p.box[2]));
        if (kind == LOG_SUM_EXP) term = R(exp(R(term - top)));
        if (kind == SUMSQ || kind == L2) term = R(term * term);
        if (kind == ASUM || kind == L1) term = fabs(term);
        result = LANE_IDS + block * PACK < in.c ? combine(result, term, kind) : result;
    }
    if (p.across) {
        const vec lanes = result;
        result = lane(lanes, 0);
        for (int i = 1; i < PACK; i++) result = combine(result, (vec)lane(lanes, i), kind);
    }

    if (kind == L2) result = R(sqrt(result));
    if (kind >= LOG_SUM) result = R(log(result));
    if (kind == LOG_SUM_EXP) result = R(result + top);
    if (p.count > 1) result = R(result / (float)p.count);
    result = R(result * p.coeff);
    if (p.across) put(y, at(y, item), result);
    else store(y, first * y_shape.cstep + item % kept, result);
}
