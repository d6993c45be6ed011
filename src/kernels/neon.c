/* The primitives of vector/lanes.h in NEON. */
#include "kernels/levels.h"

#if defined(__aarch64__)
#define LANES 4
#include "kernels/vector/coding.h"
#include "kernels/vector/convert.h"
#include "kernels/vector/fields.h"
#include "kernels/vector/ranges.h"
#include "kernels/vector/transpose.h"
#include "kernels/vector/trials.h"

#include <arm_neon.h>

INLINE uint8x8_t load_four(const uint8_t *from) {
    uint32_t bytes;
    memcpy(&bytes, from, sizeof bytes);
    return vcreate_u8(bytes);
}

INLINE uint8x16_t low_halves(words a, words b) {
    return vreinterpretq_u8_u16(vuzp1q_u16(vreinterpretq_u16_u32(a), vreinterpretq_u16_u32(b)));
}

INLINE floats lesser(floats a, floats b) {
    return vminq_f32(a, b);
}

INLINE floats greater(floats a, floats b) {
    return vmaxq_f32(a, b);
}

INLINE ints greater_ints(ints a, ints b) {
    return vmaxq_s32(a, b);
}

INLINE run_bytes greater_bytes(run_bytes a, run_bytes b) {
    return vmaxq_u8(a, b);
}

INLINE chars lesser_chars(chars a, chars b) {
    return vminq_u8(a, b);
}

INLINE chars greater_chars(chars a, chars b) {
    return vmaxq_u8(a, b);
}

INLINE words greater_halves(words a, words b) {
    return (words)vmaxq_u16((uint16x8_t)a, (uint16x8_t)b);
}

INLINE words greater_signed_halves(words a, words b) {
    return (words)vmaxq_s16((int16x8_t)a, (int16x8_t)b);
}

INLINE words add_signed_halves(words a, words b) {
    return (words)vqaddq_s16((int16x8_t)a, (int16x8_t)b);
}

INLINE bool any_negative(ints values) {
    return vminvq_s32(values) < 0;
}

INLINE floats multiply_add(floats a, floats b, floats c) {
    return vfmaq_f32(c, a, b);
}

INLINE floats splat(float value) {
    return vdupq_n_f32(value);
}

INLINE floats nearest_whole(floats values) {
    return vrndnq_f32(values);
}

INLINE ints nearest_ints(floats values) {
    return vcvtnq_s32_f32(values);
}

INLINE floats from_f16(halves bits) {
    return vcvt_f32_f16(vreinterpret_f16_u16(bits));
}

INLINE halves to_f16(floats values) {
    return vreinterpret_u16_f16(vcvt_f16_f32(values));
}

INLINE floats look_up(const float *table, ints indexes) {
    const words byte_indexes = (words)indexes * 0x04040404 + 0x03020100;
    return (floats)vqtbl4q_u8(vld1q_u8_x4((const uint8_t *)table), (uint8x16_t)byte_indexes);
}

INLINE words load_bytes(const uint8_t *from) {
    return vmovl_u16(vget_low_u16(vmovl_u8(load_four(from))));
}

INLINE halves load_signed_bytes(const uint8_t *from) {
    return vreinterpret_u16_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u8(load_four(from)))));
}

INLINE floats load_bf16(const void *from) {
    return (floats)vshll_n_u16(vreinterpret_u16_u8(vld1_u8(from)), 16);
}

INLINE words saturate_to_halves(ints a, ints b) {
    return (words)vqmovn_high_s32(vqmovn_s32(a), b);
}

INLINE chars saturate_to_chars(words a, words b, bool is_signed) {
    if (is_signed)
        return (chars)vqmovn_high_s16(vqmovn_s16((int16x8_t)a), (int16x8_t)b);
    return vqmovun_high_s16(vqmovun_s16((int16x8_t)a), (int16x8_t)b);
}

INLINE chars in_order(chars saturated) {
    return saturated;
}

INLINE chars pair_nibbles(chars a, chars b) {
    return vsliq_n_u8(vuzp1q_u8(a, b), vuzp2q_u8(a, b), 4);
}

INLINE void store_bytes(uint8_t *to, const words run[RUN_VECTORS]) {
    vst1q_u8(to, vuzp1q_u8(low_halves(run[0], run[1]), low_halves(run[2], run[3])));
}

INLINE void store_halves(void *to, const words run[RUN_VECTORS]) {
    vst1q_u8(to, low_halves(run[0], run[1]));
    vst1q_u8((uint8_t *)to + 16, low_halves(run[2], run[3]));
}

/* NEON has no intrinsic for such a store. */
INLINE void stream(void *to, floats values) {
    store(to, values);
}

INLINE void end_streaming(void) {
}

INLINE void unzip(floats a, floats b, int stage, floats *first, floats *second) {
    (void)stage;
    *first = vuzp1q_f32(a, b);
    *second = vuzp2q_f32(a, b);
}

INLINE longs load_blocks(const uint8_t *from, size_t step) {
    (void)step;
    return (longs)vld1q_u8(from);
}

INLINE void store_blocks(uint8_t *to, size_t step, longs blocks) {
    (void)step;
    vst1q_u8(to, (uint8x16_t)blocks);
}

INLINE longs shuffle_blocks(longs blocks, longs pattern) {
    return (longs)vqtbl1q_u8((uint8x16_t)blocks, (uint8x16_t)pattern);
}

void bm_kernels_add_neon(bm_kernels *kernels) {
    add_conversions(kernels);
    add_ranges(kernels);
    add_coding(kernels);
    add_trials(kernels);
    add_fields(kernels);
    add_transpose(kernels);
}
#endif
