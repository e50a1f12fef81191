/* The vector type on AVX2: two registers. generic/vector.h gives the meanings. */
#ifndef SG_KERNELS_AVX2_VECTOR_H
#define SG_KERNELS_AVX2_VECTOR_H

#include <immintrin.h>

#include "kernels/kernels.h"
#include "runtime/compiler.h"

enum { TILE_ROWS = 6, TILE_VECTORS = 1, DEPTH = 288, SPAN = 192, PEAK_SUMS = 6 };

typedef struct vec {
    __m256 low;
    __m256 high;
} vec;

SG_INLINE vec vec_load(const void *from) {
    return (vec){_mm256_loadu_ps(from), _mm256_loadu_ps((const float *)from + 8)};
}

SG_INLINE void vec_store(void *to, vec value) {
    _mm256_storeu_ps(to, value.low);
    _mm256_storeu_ps((float *)to + 8, value.high);
}

SG_INLINE vec vec_set(float value) {
    return (vec){_mm256_set1_ps(value), _mm256_set1_ps(value)};
}

SG_INLINE vec vec_add(vec a, vec b) {
    return (vec){_mm256_add_ps(a.low, b.low), _mm256_add_ps(a.high, b.high)};
}

SG_INLINE vec vec_sub(vec a, vec b) {
    return (vec){_mm256_sub_ps(a.low, b.low), _mm256_sub_ps(a.high, b.high)};
}

SG_INLINE vec vec_mul(vec a, vec b) {
    return (vec){_mm256_mul_ps(a.low, b.low), _mm256_mul_ps(a.high, b.high)};
}

SG_INLINE vec vec_div(vec a, vec b) {
    return (vec){_mm256_div_ps(a.low, b.low), _mm256_div_ps(a.high, b.high)};
}

SG_INLINE vec vec_max(vec a, vec b) {
    return (vec){_mm256_max_ps(a.low, b.low), _mm256_max_ps(a.high, b.high)};
}

SG_INLINE vec vec_fma(vec a, vec b, vec c) {
    return (vec){_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}

SG_INLINE vec vec_if_greater(vec a, vec b, vec yes, vec no) {
    return (vec){_mm256_blendv_ps(no.low, yes.low, _mm256_cmp_ps(a.low, b.low, _CMP_GT_OQ)),
                 _mm256_blendv_ps(no.high, yes.high, _mm256_cmp_ps(a.high, b.high, _CMP_GT_OQ))};
}

SG_INLINE __m256 half_copy_sign(__m256 magnitude, __m256 sign) {
    const __m256 sign_bit = _mm256_set1_ps(-0.0F);
    return _mm256_or_ps(_mm256_andnot_ps(sign_bit, magnitude), _mm256_and_ps(sign_bit, sign));
}

SG_INLINE vec vec_copy_sign(vec magnitude, vec sign) {
    return (vec){half_copy_sign(magnitude.low, sign.low),
                 half_copy_sign(magnitude.high, sign.high)};
}

SG_INLINE vec vec_shift_to_exponent(vec value) {
    return (vec){_mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(value.low), 23)),
                 _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(value.high), 23))};
}

SG_INLINE vec vec_load_float16(const uint16_t *from) {
    return (vec){_mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from)),
                 _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from + 1))};
}

SG_INLINE void vec_store_float16(uint16_t *to, vec value) {
    _mm_storeu_si128((__m128i *)to, _mm256_cvtps_ph(value.low, _MM_FROUND_TO_NEAREST_INT));
    _mm_storeu_si128((__m128i *)to + 1, _mm256_cvtps_ph(value.high, _MM_FROUND_TO_NEAREST_INT));
}

#endif
