// The pointwise operations, one line each. OPERATION(a, b, c, d) stands for the chosen one.

#define op_relu(a, b, c, d) maximum(a, 0)
#define op_leaky_relu(a, b, c, d) (a < 0 ? R(a * b) : a)
#define op_tanh(a, b, c, d) R(tanh(a))
#define op_mul(a, b, c, d) R(a * b)
#define op_mul_add(a, b, c, d) R(a * b + c)
#define op_identity(a, b, c, d) a
#define op_clamp(a, b, c, d) minimum(maximum(a, b), c)
#define op_hard_sigmoid(a, b, c, d) minimum(maximum(R(a * b + c), 0), 1)
#define op_hard_swish(a, b, c, d) R(a * op_hard_sigmoid(a, b, c, d))
#define op_elu(a, b, c, d) (a < 0 ? R(R(expm1(a)) * b) : a)
#define op_mish(a, b, c, d) R(a * R(tanh(softplus(a))))
#define op_fast_gelu(a, b, c, d) R(a * sigmoid(R(a * R(R(a * a) * 0.0713548163f + 1.59576912f))))
#define op_rsqrt(a, b, c, d) R(rsqrt(a))
#define op_reciprocal(a, b, c, d) R(1.0f / a)
#define op_atan(a, b, c, d) R(atan(a))
#define op_log10(a, b, c, d) R(log10(a))
#define op_rint(a, b, c, d) rint(a)
#define op_trunc(a, b, c, d) trunc(a)
#define op_remainder(a, b, c, d) R(remainder(a, b))

// MegEngine's modes, in its order. Its relu, tanh and mul are above.
#define op_abs(a, b, c, d) magnitude(a)
#define op_acos(a, b, c, d) R(acos(a))
#define op_asin(a, b, c, d) R(asin(a))
#define op_ceil(a, b, c, d) ceil(a)
#define op_cos(a, b, c, d) R(each_cos(a))
#define op_exp(a, b, c, d) R(exp(a))
#define op_expm1(a, b, c, d) R(expm1(a))
#define op_floor(a, b, c, d) floor(a)
#define op_log(a, b, c, d) R(log(a))
#define op_log1p(a, b, c, d) R(log1p(a))
#define op_negate(a, b, c, d) (-a)
#define op_sigmoid(a, b, c, d) sigmoid(a)
#define op_sin(a, b, c, d) R(each_sin(a))
#define op_abs_grad(a, b, c, d) (a > 0 ? b : -b)
#define op_add(a, b, c, d) R(a + b)
#define op_floor_div(a, b, c, d) floor_div(a, b)
#define op_max(a, b, c, d) maximum(a, b)
#define op_min(a, b, c, d) minimum(a, b)
#define op_mod(a, b, c, d) modulo(a, b)
#define op_pow(a, b, c, d) R(pow(a, b))
#define op_sigmoid_grad(a, b, c, d) R(R(a * R(1 - a)) * b)
#define op_sub(a, b, c, d) R(a - b)
#define op_switch_gt0(a, b, c, d) (a > 0 ? b : (vec)0)
#define op_tanh_grad(a, b, c, d) R(R(1 - a * a) * b)
#define op_true_div(a, b, c, d) R(a / b)
#define op_log_sum_exp(a, b, c, d) R(maximum(a, b) + softplus(a == b ? (vec)0 : -fabs(R(a - b))))
#define op_lt(a, b, c, d) truth(a < b)
#define op_leq(a, b, c, d) truth(a <= b)
#define op_eq(a, b, c, d) truth(a == b)
#define op_shl(a, b, c, d) (a << b)
#define op_shr(a, b, c, d) (a >> b)
#define op_cond_leq_mov(a, b, c, d) (a <= b ? c : (vec)0)
#define op_fuse_mul_add3(a, b, c, d) R(a * b + c)
#define op_fuse_mul_add4(a, b, c, d) R(a * b + R(c * d))
#define op_fuse_add_relu(a, b, c, d) maximum(wrapped_sum(a, b), 0)
#define op_fuse_add_sigmoid(a, b, c, d) sigmoid(R(a + b))
#define op_fuse_add_tanh(a, b, c, d) R(tanh(R(a + b)))
#define op_fast_tanh(a, b, c, d) R(R(a * R(a * a + 27)) / R(R(a * a) * 9 + 27))
#define op_fast_tanh_grad(a, b, c, d) R(fast_tanh_slope(a) * b)
#define op_round(a, b, c, d) round(a)
#define op_rmulh(a, b, c, d) rmulh(a, b, c)
#define op_atan2(a, b, c, d) R(atan2(a, b))
#define op_erf(a, b, c, d) R(erf(a))
#define op_erfinv(a, b, c, d) R(inverse_erf(a, 1 - fabs(a)))
#define op_erfc(a, b, c, d) R(erfc(a))
#define op_erfcinv(a, b, c, d) R(inverse_erf(1 - a, minimum(a, 2 - a)))
#define op_h_swish(a, b, c, d) h_swish(a)
#define op_h_swish_grad(a, b, c, d) (a < -3 ? (vec)0 : a > 3 ? b : R(R(R(a * 2 + 3) / 6) * b))
#define op_fuse_add_h_swish(a, b, c, d) h_swish(R(a + b))
#define op_not(a, b, c, d) truth(a == 0)
#define op_and(a, b, c, d) (a & b)
#define op_or(a, b, c, d) (a | b)
#define op_xor(a, b, c, d) (a ^ b)
#define op_silu(a, b, c, d) R(a * sigmoid(a))
#define op_silu_grad(a, b, c, d) R(R(sigmoid(a) * R(a * sigmoid(-a) + 1)) * b)
#define op_gelu(a, b, c, d) R(a * normal_cdf(a))
#define op_gelu_grad(a, b, c, d) R(R(a * R(R(exp(R(a * a) * -0.5f)) * 0.39894228f) + normal_cdf(a)) * b)
#define op_cond_lt_mov(a, b, c, d) (a < b ? c : (vec)0)
#define op_neq(a, b, c, d) truth(a != b)
#define op_isnan(a, b, c, d) truth(isnan(a))
#define op_isinf(a, b, c, d) truth(isinf(a))
#define op_sinh(a, b, c, d) R(sinh(a))
#define op_cosh(a, b, c, d) R(cosh(a))
#define op_asinh(a, b, c, d) R(asinh(a))
#define op_acosh(a, b, c, d) R(acosh(a))
#define op_atanh(a, b, c, d) R(atanh(a))
#define op_tan(a, b, c, d) R(each_tan(a))
#define op_asinh_grad(a, b, c, d) R(b / R(sqrt(R(a * a + 1))))
#define op_acosh_grad(a, b, c, d) R(b / R(sqrt(R(a * a - 1))))
#define op_atanh_grad(a, b, c, d) R(b / R(1 - a * a))
#define op_prelu(a, b, c, d) (a > 0 ? a : R(a * b))
#define op_clip(a, b, c, d) (a <= b ? b : a <= c ? a : c)
#define op_prelu_grad(a, b, c, d) (a >= 0 ? b : R(b * c))
#define op_softplus(a, b, c, d) softplus(a)
#define op_softplus_grad(a, b, c, d) R(sigmoid(a) * b)
#define op_relu6(a, b, c, d) minimum(maximum(a, 0), 6)
#define op_relu6_grad(a, b, c, d) (a > 0 && a < 6 ? b : (vec)0)
#define op_hsigmoid(a, b, c, d) h_sigmoid(a)
#define op_hsigmoid_grad(a, b, c, d) (fabs(a) < 3 ? R(b / 6) : (vec)0)
#define op_logsigmoid(a, b, c, d) (-softplus(-a))
#define op_sqrt(a, b, c, d) R(sqrt(a))
#define op_square(a, b, c, d) R(a * a)
#define op_sign(a, b, c, d) (a > 0 ? (vec)1 : a < 0 ? (vec)-1 : a)

// What takes more than a line. A comparison gives 1 in a scalar, but -1 in a vector.
#define truth(condition) ((condition) ? (vec)1 : (vec)0)

#if INTEGER
#define as_uvec PACKED(as_uint)
#define to_lvec PACKED(convert_long)

// Signed overflow is undefined, and unsigned overflow wraps.
static vec wrapped_sum(vec a, vec b) { return as_ivec(as_uvec(a) + as_uvec(b)); }
static vec magnitude(vec a) { return a < 0 ? wrapped_sum(~a, 1) : a; }

// A processor traps on 0, which padding lanes hold, and on INT_MIN / -1.
static vec safe_divisor(vec b) { return b == 0 || b == -1 ? (vec)1 : b; }

static vec modulo(vec a, vec b) {
    const vec rest = a % safe_divisor(b);
    return rest != 0 && (rest ^ b) < 0 ? rest + b : rest;
}

static vec floor_div(vec a, vec b) {
    const vec below = truth(a % safe_divisor(b) != 0 && (a ^ b) < 0);
    return b == -1 ? wrapped_sum(~a, 1) : a / safe_divisor(b) - below;
}

// The rounded high half of 2ab, for a type with `digits` bits after its sign.
static vec rmulh(vec a, vec b, vec digits) {
    const PACKED(long) unit = (PACKED(long))1 << to_lvec(digits);
    return to_vec(min((to_lvec(a) * to_lvec(b) + (unit >> 1)) >> to_lvec(digits), unit - 1L));
}
#else
static vec wrapped_sum(vec a, vec b) { return R(a + b); }
static vec magnitude(vec a) { return fabs(a); }
static vec modulo(vec a, vec b) { return R(fmod(a, b)); }
static vec floor_div(vec a, vec b) { return floor(R(a / b)); }
static vec normal_cdf(vec a) { return R(0.5f * R(erfc(R(a * -M_SQRT1_2_F)))); }
static vec h_sigmoid(vec a) { return R(minimum(maximum(R(a + 3), 0), 6) / 6); }
static vec h_swish(vec a) { return R(a * h_sigmoid(a)); }

// PoCL's vector sin, cos and tan get small lanes wrong when another lane is above 2^23.
#define LANE_BY_LANE(function)                                                                \
    static vec each_##function(vec a) {                                                       \
        float lanes[PACK];                                                                    \
        VSTORE(a, 0, lanes);                                                                  \
        _Pragma("unroll") for (int i = 0; i < PACK; i++) lanes[i] = function(lanes[i]);       \
        return VLOAD(0, lanes);                                                               \
    }
LANE_BY_LANE(sin)
LANE_BY_LANE(cos)
LANE_BY_LANE(tan)

static vec fast_tanh_slope(vec a) {
    const vec square = R(a * a), below = R(square + 3);
    return R(R(R(R(R(square * -48) / below) + 27) + square) / R(below * 9));
}

// The y with erf(y) = x. `rest` is 1 - |x|, and holds the digits that x lacks near 1.
// Three steps of Halley's method refine Winitzki's approximation.
static vec inverse_erf(vec x, vec rest) {
    const vec size = fabs(x), w = log(rest * (1 + size)), middle = 4.33074675f + 0.5f * w;
    vec y = size < 0.1f ? size * 0.886226925f : sqrt(sqrt(middle * middle - w / 0.147f) - middle);
    for (int i = 0; i < 3; i++) {
        const vec excess = size < 0.5f ? erf(y) - size : rest - erfc(y);
        const vec newton = excess * 0.886226925f / exp(-y * y);
        y -= newton / (1 + y * newton);
    }
    return copysign(rest == 0 ? (vec)INFINITY : y, x);
}
#endif
