/* Packs and unpacks words of two bfloat16 values with AVX-512. The amx set uses this too. */
#ifndef SG_KERNELS_AVX512BF16_PAIRS_H
#define SG_KERNELS_AVX512BF16_PAIRS_H

#include "kernels/shared/microkernel.h"
#include "kernels/shared/softmax.h"

/* Compilers differ on whether __m512bh is a type of its own, and C has no cast for it. */
typedef union pairs {
    __m512bh bfloat16;
    __m512i bits;
    reg words;
} pairs;

typedef __m512i vec_words;
#define vec_load_words _mm512_loadu_si512

/* The first and the second bfloat16 of each word, as floats. */
SG_INLINE vec even_of(vec_words words) {
    return (vec){{_mm512_castsi512_ps(_mm512_slli_epi32(words, 16))}};
}

SG_INLINE vec odd_of(vec_words words) {
    return (vec){{_mm512_castsi512_ps(_mm512_and_si512(words, _mm512_set1_epi32(-65536)))}};
}

static void pack_step_bfloat16(char *to, ptrdiff_t stride, const void *even, const void *odd,
                               int columns) {
    for (int column = 0; column < columns; column += SG_LANES) {
        const __mmask16 present =
            columns - column < SG_LANES ? (1U << (columns - column)) - 1 : 0xFFFF;
        __m512i words = _mm512_cvtepu16_epi32(
            _mm256_maskz_loadu_epi16(present, (const uint16_t *)even + column));
        if (odd != NULL) {
            const __m256i second =
                _mm256_maskz_loadu_epi16(present, (const uint16_t *)odd + column);
            words = _mm512_or_si512(words, _mm512_slli_epi32(_mm512_cvtepu16_epi32(second), 16));
        }
        _mm512_storeu_si512(panel_vector(to, stride, column), words);
    }
}

static void pack_logits_bfloat16(const float *values, int rows, const sg_logit_panels *given,
                                 float *sums) {
    static const uint16_t INTERLEAVE[2 * SG_LANES] = {0,  16, 1,  17, 2,  18, 3,  19, 4,  20, 5,
                                                      21, 6,  22, 7,  23, 8,  24, 9,  25, 10, 26,
                                                      11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    const __m512i order = _mm512_loadu_si512(INTERLEAVE);
    const sg_logit_panels to = *given;
    vec even_sum = vec_set(0.0F);
    vec odd_sum = vec_set(0.0F);
    for (int row = 0; row < rows; row += 2) {
        const vec odd = row + 1 < rows ? load_row(values, row + 1) : vec_set(0.0F);
        const pairs rounded = {.bfloat16 =
                                   _mm512_cvtne2ps_pbh(odd.part[0], load_row(values, row).part[0])};
        const __m512i words = _mm512_permutexvar_epi16(order, rounded.bits);
        if (to.by_token != NULL) {
            char *step = to.by_token + row / 2 * to.token_step;
            SG_PREFETCH(step + SG_VECTOR_BYTES); /* for the next tokens */
            _mm512_storeu_si512(step, words);
        }
        if (to.by_entry != NULL) {
            char *entry = to.by_entry + row * to.entry_row;
            SG_PREFETCH(entry + SG_VECTOR_BYTES);
            SG_PREFETCH(entry + to.entry_row + SG_VECTOR_BYTES);
            _mm256_storeu_si256((__m256i *)entry, _mm512_castsi512_si256(rounded.bits));
            _mm256_storeu_si256((__m256i *)(entry + to.entry_row),
                                _mm512_extracti64x4_epi64(rounded.bits, 1));
        }
        even_sum = vec_add(even_sum, even_of(words));
        odd_sum = vec_add(odd_sum, odd_of(words));
    }
    vec_store(sums, vec_add(even_sum, odd_sum));
}

#endif
