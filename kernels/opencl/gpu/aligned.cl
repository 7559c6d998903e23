// Loads and stores of PACK elements that lie side by side, whatever the tensor's own pack.
// vload and vstore promise no alignment, so a GPU splits them into one access for each element.
#define ALIGNED(type, p) ((__global PACKED(type) *)(p))

#define float32_load_aligned(p, i) ALIGNED(float, p)[i]
#define float32_store_aligned(p, i, v) (ALIGNED(float, p)[i] = (v))

#define bfloat16_load_aligned(p, i) as_fvec(PACKED(convert_uint)(ALIGNED(ushort, p)[i]) << 16)
#define bfloat16_store_aligned(p, i, v) (ALIGNED(ushort, p)[i] = bfloat16_bits(v))

// Not vloada_half: NVIDIA's driver splits that too, at 8 elements.
fvec from_half_bits(PACKED(ushort) bits) { return PACKED(vload_half)(0, (const half *)&bits); }
PACKED(ushort) half_bits(fvec v) {
    PACKED(ushort) bits;
    JOIN(PACKED(vstore_half), _rte)(ready_for_half(v), 0, (half *)&bits);
    return bits;
}
#define float16_load_aligned(p, i) from_half_bits(ALIGNED(ushort, p)[i])
#define float16_store_aligned(p, i, v) (ALIGNED(ushort, p)[i] = half_bits(v))

#define load_aligned(t, index) JOIN(t##_format, _load_aligned)(t, index)
#define store_aligned(t, index, v) JOIN(t##_format, _store_aligned)(t, index, v)
