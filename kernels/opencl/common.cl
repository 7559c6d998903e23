// Comes before every kernel. docs/kernels.md describes each name.
//
// The host defines PACK, INTEGER, HALF, ROUNDING and Params, and for each tensor t, t_format and
// t_shape. t_shape is the argument t_given, or a literal when shapes are compiled in.
// Functions are static, so that a build spends nothing on those that its kernel does not call.

#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)

#if PACK == 1
#define PACKED(name) name
#define VLOAD(i, p) (p)[i]
#define VSTORE(v, i, p) ((p)[i] = (v))
#define FIRST(v) (v)
#else
#define PACKED(name) JOIN(name, PACK)
#define VLOAD PACKED(vload)
#define VSTORE PACKED(vstore)
#define FIRST(v) (v).s0
#endif

#if INTEGER
#define real int
#else
#define real float
#endif
typedef PACKED(real) vec;
typedef PACKED(float) fvec;
typedef PACKED(int) ivec;
#define to_vec JOIN(convert_, PACKED(real))
#define to_fvec PACKED(convert_float)
#define to_ivec PACKED(convert_int)
#define as_fvec PACKED(as_float)
#define as_ivec PACKED(as_int)

typedef struct { int c, d, h, w, size, cstep, pack, blocks; } Shape;

#define INPUT(t) __global const JOIN(t##_format, _t) *t, const Shape t##_given
#define OUTPUT(t) __global JOIN(t##_format, _t) *t, const Shape t##_given

__constant int lane_numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
#define LANE_IDS VLOAD(0, lane_numbers)

// R rounds the result of one operation. With cl_khr_fp16 the compiler turns R(a + b) into a half add.
#if INTEGER || !HALF
#define R(v) (v)
#elif defined(cl_khr_fp16)
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define R(v) to_fvec(PACKED(convert_half)((fvec)(v)))
#else
static fvec through_half(fvec v) {
    ushort bits[PACK];
    JOIN(PACKED(vstore_half), _rte)(v, 0, (half *)bits);
    return PACKED(vload_half)(0, (const half *)bits);
}
#define R(v) through_half((fvec)(v))
#endif

#define NEAREST 0
#define AWAY 1
#define TRUNCATE 2

// Rounds in float, so that the conversion that follows, which is to nearest, is exact.
static fvec ready_for_half(fvec v) {
#if ROUNDING == NEAREST
    return v;
#else
    const fvec normal = as_fvec((as_ivec(v) + (ROUNDING == AWAY ? 0x1000 : 0)) & ~0x1FFF);
    const fvec small = ROUNDING == AWAY ? round(v * 0x1p24f) * 0x1p-24f : v * 0.0f;
    return isnan(v) ? v : fabs(v) < 0x1p-14f ? small : normal;
#endif
}

static PACKED(ushort) bfloat16_bits(fvec v) {
    ivec bits = as_ivec(v);
    if (ROUNDING == NEAREST) bits += 0x7FFF + ((bits >> 16) & 1);
    if (ROUNDING == AWAY) bits += 0x8000;
    return PACKED(convert_ushort)(isnan(v) ? (ivec)0x7FC0 : (bits >> 16) & 0xFFFF);
}

// For each format: its element type, and how to load a pack, get an element, store and put.
typedef half float16_t;
#define float16_load(p, i) to_vec(PACKED(vload_half)(i, p))
#define float16_get(p, i) ((real)vload_half(i, p))
#define float16_store(p, i, v) JOIN(PACKED(vstore_half), _rte)(ready_for_half(to_fvec(v)), i, p)
#define float16_put(p, i, v) vstore_half_rte(FIRST(ready_for_half(to_fvec(v))), i, p)

typedef ushort bfloat16_t;
#define bfloat16_load(p, i) to_vec(as_fvec(PACKED(convert_uint)(VLOAD(i, p)) << 16))
#define bfloat16_get(p, i) ((real)as_float((uint)(p)[i] << 16))
#define bfloat16_store(p, i, v) VSTORE(bfloat16_bits(to_fvec(v)), i, p)
#define bfloat16_put(p, i, v) ((p)[i] = FIRST(bfloat16_bits(to_fvec(v))))

// Macros, not functions, so that a debugger places each access on the kernel's own line.
#define plain_load(p, i) to_vec(VLOAD(i, p))
#define plain_get(p, i) ((real)(p)[i])

typedef float float32_t;
#define float32_load plain_load
#define float32_get plain_get
#define float32_store(p, i, v) VSTORE(to_fvec(v), i, p)
#define float32_put(p, i, v) ((p)[i] = FIRST(to_fvec(v)))

typedef int int32_t;
#define int32_load plain_load
#define int32_get plain_get
#define int32_store(p, i, v) VSTORE(to_ivec(v), i, p)
#define int32_put(p, i, v) ((p)[i] = FIRST(to_ivec(v)))

typedef short int16_t;
#define int16_load plain_load
#define int16_get plain_get
#define int16_store(p, i, v) VSTORE(PACKED(convert_short)(to_ivec(v)), i, p)
#define int16_put(p, i, v) ((p)[i] = FIRST(PACKED(convert_short)(to_ivec(v))))

typedef char int8_t;
#define int8_load plain_load
#define int8_get plain_get
#define int8_store(p, i, v) VSTORE(PACKED(convert_char)(to_ivec(v)), i, p)
#define int8_put(p, i, v) ((p)[i] = FIRST(PACKED(convert_char)(to_ivec(v))))

typedef uchar uint8_t;
#define uint8_load plain_load
#define uint8_get plain_get
#define uint8_store(p, i, v) VSTORE(PACKED(convert_uchar)(to_ivec(v)), i, p)
#define uint8_put(p, i, v) ((p)[i] = FIRST(PACKED(convert_uchar)(to_ivec(v))))

typedef uchar bool8_t;
#define bool8_load plain_load
#define bool8_get plain_get
#define bool8_store(p, i, v) VSTORE(PACKED(convert_uchar)(((v) != 0) & 1), i, p)
#define bool8_put(p, i, v) ((p)[i] = FIRST(PACKED(convert_uchar)(((v) != 0) & 1)))

static vec zero_padding(Shape s, int index, vec v) {
    const int lanes = index >= (s.blocks - 1) * s.cstep ? s.c - (s.blocks - 1) * PACK : PACK;
    return PACK == 1 ? v : LANE_IDS < lanes ? v : (vec)0;
}

static int element_offset(Shape s, int channel, int position) {
    const int block = channel >> popcount(s.pack - 1), lane = channel & (s.pack - 1);
    return (block * s.cstep + position) * s.pack + lane;
}

// `index` counts packs (block * cstep + position), and `element` counts single elements.
#define load(t, index) JOIN(t##_format, _load)(t, index)
#define store(t, index, v) JOIN(t##_format, _store)(t, index, zero_padding(t##_shape, index, v))
#define get(t, element) JOIN(t##_format, _get)(t, element)
#define put(t, element, v) JOIN(t##_format, _put)(t, element, (vec)(v))
#define offset(t, channel, position) element_offset(t##_shape, channel, position)
#define at(t, flat) element_offset(t##_shape, (flat) / t##_shape.size, (flat) % t##_shape.size)
// Sets each lane of v to the element with that index in the unpacked tensor; zero for a negative one.
#define gather(v, t, flat)                                                                    \
    do {                                                                                      \
        int flats_[PACK];                                                                     \
        real values_[PACK];                                                                   \
        VSTORE((ivec)(flat), 0, flats_);                                                      \
        for (int lane_ = 0; lane_ < PACK; lane_++) {                                          \
            const int f_ = flats_[lane_], size_ = t##_shape.size;                             \
            values_[lane_] = f_ < 0 ? 0 : JOIN(t##_format, _get)(t, element_offset(t##_shape, f_ / size_, f_ % size_)); \
        }                                                                                     \
        v = VLOAD(0, values_);                                                                \
    } while (0)

static real lane(vec v, int index) {
    real lanes[PACK];
    VSTORE(v, 0, lanes);
    return lanes[index];
}

static vec maximum(vec a, vec b) { return a > b ? a : b; }
static vec minimum(vec a, vec b) { return a < b ? a : b; }

// Every lane gets the result.
static vec lane_sum(vec v) {
    vec total = lane(v, 0);
    for (int i = 1; i < PACK; i++) total = R(total + lane(v, i));
    return total;
}

static vec lane_max(vec v) {
    vec top = lane(v, 0);
    for (int i = 1; i < PACK; i++) top = maximum(top, (vec)lane(v, i));
    return top;
}

#if INTEGER
#define activate(v, kind, alpha, beta) (v)
#else
static vec sigmoid(vec v) { return R(1.0f / R(1.0f + R(exp(-v)))); }
static vec softplus(vec v) { return R(maximum(v, 0.0f) + R(log1p(R(exp(-fabs(v)))))); }

// ncnn's fused activations, by activation_type.
static vec activate(vec v, int kind, float alpha, float beta) {
    switch (kind) {
    case 1: return maximum(v, 0.0f);
    case 2: return v < 0.0f ? R(v * alpha) : v;
    case 3: return minimum(maximum(v, alpha), beta);
    case 4: return sigmoid(v);
    case 5: return R(v * R(tanh(softplus(v))));
    case 6: return R(v * minimum(maximum(R(v * alpha + beta), 0.0f), 1.0f));
    default: return v;
    }
}
#endif
