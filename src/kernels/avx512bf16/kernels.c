/* The kernel set for AVX-512 with BF16: that of AVX-512, and products of bfloat16 pairs. */
#include "kernels/avx512/vector.h"

#include "kernels/shared/table.h"

/* Compilers differ on whether __m512bh is a type of its own, and C has no cast for it. */
typedef union pairs {
    __m512bh bfloat16;
    __m512i bits;
    vec words;
} pairs;

SG_INLINE vec vec_dot_pairs(vec a, vec b, vec sum) {
    return _mm512_dpbf16_ps(sum, ((pairs){.words = a}).bfloat16, ((pairs){.words = b}).bfloat16);
}

SG_INLINE vec even_of(__m512i words) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(words, 16));
}

SG_INLINE vec odd_of(__m512i words) {
    return _mm512_castsi512_ps(_mm512_and_si512(words, _mm512_set1_epi32(-65536)));
}

static void multiply_bfloat16(const sg_micro_product *product) {
    multiply_any_size(product, vec_dot_pairs);
}

static float peak_bfloat16(int rounds) {
    return peak_loop(rounds, vec_dot_pairs);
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

static void emit_bfloat16(const float *values, int rows, const sg_strip_operands *given,
                          float *sums) {
    static const uint16_t INTERLEAVE[2 * SG_LANES] = {0,  16, 1,  17, 2,  18, 3,  19, 4,  20, 5,
                                                      21, 6,  22, 7,  23, 8,  24, 9,  25, 10, 26,
                                                      11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    const __m512i order = _mm512_loadu_si512(INTERLEAVE);
    const sg_strip_operands to = *given;
    vec even_sum = vec_set(0.0F);
    vec odd_sum = vec_set(0.0F);
    for (int row = 0; row < rows; row += 2) {
        const vec odd = row + 1 < rows ? load_row(values, row + 1) : vec_set(0.0F);
        const pairs rounded = {.bfloat16 = _mm512_cvtne2ps_pbh(odd, load_row(values, row))};
        const __m512i words = _mm512_permutexvar_epi16(order, rounded.bits);
        if (to.by_token != NULL) {
            char *step = to.by_token + row / 2 * to.token_step;
            SG_PREFETCH(step + VECTOR_BYTES); /* the next strip's */
            _mm512_storeu_si512(step, words);
        }
        if (to.by_entry != NULL) {
            char *entry = to.by_entry + row * to.entry_row;
            SG_PREFETCH(entry + VECTOR_BYTES);
            SG_PREFETCH(entry + to.entry_row + VECTOR_BYTES);
            _mm256_storeu_si256((__m256i *)entry, _mm512_castsi512_si256(rounded.bits));
            _mm256_storeu_si256((__m256i *)(entry + to.entry_row),
                                _mm512_extracti64x4_epi64(rounded.bits, 1));
        }
        even_sum = vec_add(even_sum, even_of(words));
        odd_sum = vec_add(odd_sum, odd_of(words));
    }
    vec_store(sums, vec_add(even_sum, odd_sum));
}

static void differentiate_kept(const sg_strip *strip, const sg_strip_terms *terms, const float *max,
                               const char *kept) {
    const vec gap = vec_floor_exponent(vec_sub(vec_load(max), vec_load(terms->max)));
    const vec factor = vec_mul(vec_exp(gap), vec_load(terms->constant));
    float *values = strip->values;
    const int rows = strip->rows;
    for (int row = 0; row < rows; row += 2) {
        const __m512i words = _mm512_loadu_si512(kept + (ptrdiff_t)row / 2 * VECTOR_BYTES);
        store_row(values, row, vec_mul(even_of(words), factor));
        store_row(values, row + 1, vec_mul(odd_of(words), factor));
    }
    subtract_smoothing(strip, terms);
}

static const sg_matmul matmul_bfloat16 = {
    .multiply = multiply_bfloat16,
    .emit = emit_bfloat16,
    .pack_step = pack_step_bfloat16,
    .pack_lanes = pack_lanes,
    .peak = peak_bfloat16,
    .peak_operations = 2 * PEAK_OPERATIONS,
    .per_word = 2,
    .rows = TILE_ROWS,
    .panel = PANEL,
    .depth = 160,
    .span = 256,
};

const sg_kernels sg_kernels_avx512bf16 = {
    .name = "avx512bf16",
    .bfloat16 = &matmul_bfloat16,
    .differentiate_kept = differentiate_kept,
    SHARED_KERNELS,
};
