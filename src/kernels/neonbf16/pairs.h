/* Packs and unpacks words of two bfloat16 values with NEON. */
#ifndef SG_KERNELS_NEONBF16_PAIRS_H
#define SG_KERNELS_NEONBF16_PAIRS_H

#include "kernels/shared/microkernel.h"
#include "kernels/shared/softmax.h"

typedef uint32x4x4_t vec_words;
#define vec_load_words(from) vld1q_u32_x4((const uint32_t *)(from))

/* The first and the second bfloat16 of each word, as floats. */
SG_INLINE vec even_of(vec_words words) {
    vec result;
    EACH_PART {
        result.part[i] = vreinterpretq_f32_u32(vshlq_n_u32(words.val[i], 16));
    }
    return result;
}

SG_INLINE vec odd_of(vec_words words) {
    vec result;
    EACH_PART {
        result.part[i] = vreinterpretq_f32_u32(vandq_u32(words.val[i], vdupq_n_u32(0xFFFF0000U)));
    }
    return result;
}

/* SG_LANES bfloat16 values. */
typedef uint16x8x2_t vec_halves;

SG_INLINE vec_words interleave(vec_halves even, vec_halves odd) {
    return (vec_words){{vreinterpretq_u32_u16(vzip1q_u16(even.val[0], odd.val[0])),
                        vreinterpretq_u32_u16(vzip2q_u16(even.val[0], odd.val[0])),
                        vreinterpretq_u32_u16(vzip1q_u16(even.val[1], odd.val[1])),
                        vreinterpretq_u32_u16(vzip2q_u16(even.val[1], odd.val[1]))}};
}

/* row[column:], with zeros past `columns` or if there is no row. */
SG_INLINE vec_halves load_halves(const uint16_t *row, int column, int columns) {
    if (row != NULL && column + SG_LANES <= columns) {
        return vld1q_u16_x2(row + column);
    }
    uint16_t padded[SG_LANES] = {0};
    if (row != NULL) {
        memcpy(padded, row + column, sizeof *row * (size_t)(columns - column));
    }
    return vld1q_u16_x2(padded);
}

SG_INLINE vec_halves round_to_halves(vec values) {
    const reg *part = values.part;
    return (vec_halves){
        {vreinterpretq_u16_bf16(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(part[0]), part[1])),
         vreinterpretq_u16_bf16(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(part[2]), part[3]))}};
}

static void pack_step_bfloat16(char *to, ptrdiff_t stride, const void *even, const void *odd,
                               int columns) {
    for (int column = 0; column < columns; column += SG_LANES) {
        vst1q_u32_x4(
            (uint32_t *)panel_vector(to, stride, column),
            interleave(load_halves(even, column, columns), load_halves(odd, column, columns)));
    }
}

static void pack_logits_bfloat16(const float *values, int rows, const sg_logit_panels *given,
                                 float *sums) {
    const sg_logit_panels to = *given;
    vec even_sum = vec_set(0.0F);
    vec odd_sum = vec_set(0.0F);
    for (int row = 0; row < rows; row += 2) {
        const vec_halves even = round_to_halves(load_row(values, row));
        const vec_halves odd =
            round_to_halves(row + 1 < rows ? load_row(values, row + 1) : vec_set(0.0F));
        const vec_words words = interleave(even, odd);
        if (to.by_token != NULL) {
            vst1q_u32_x4((uint32_t *)(to.by_token + row / 2 * to.token_step), words);
        }
        if (to.by_entry != NULL) {
            vst1q_u16_x2((uint16_t *)(to.by_entry + row * to.entry_row), even);
            vst1q_u16_x2((uint16_t *)(to.by_entry + (row + 1) * to.entry_row), odd);
        }
        even_sum = vec_add(even_sum, even_of(words));
        odd_sum = vec_add(odd_sum, odd_of(words));
    }
    vec_store(sums, vec_add(even_sum, odd_sum));
}

#endif
