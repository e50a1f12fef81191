/* The vector type on AVX-512: one register. generic/vector.h gives the meanings. */
#ifndef SG_KERNELS_AVX512_VECTOR_H
#define SG_KERNELS_AVX512_VECTOR_H

#include <immintrin.h>

#include "kernels/kernels.h"
#include "runtime/compiler.h"

enum { TILE_ROWS = 6, TILE_VECTORS = 4, DEPTH = 192, SPAN = 192, PEAK_SUMS = 16 };

typedef __m512 vec;

SG_INLINE vec vec_load(const void *from) {
    return _mm512_loadu_ps(from);
}

SG_INLINE void vec_store(void *to, vec value) {
    _mm512_storeu_ps(to, value);
}

SG_INLINE vec vec_set(float value) {
    return _mm512_set1_ps(value);
}

SG_INLINE vec vec_add(vec a, vec b) {
    return _mm512_add_ps(a, b);
}

SG_INLINE vec vec_sub(vec a, vec b) {
    return _mm512_sub_ps(a, b);
}

SG_INLINE vec vec_mul(vec a, vec b) {
    return _mm512_mul_ps(a, b);
}

SG_INLINE vec vec_div(vec a, vec b) {
    return _mm512_div_ps(a, b);
}

SG_INLINE vec vec_fma(vec a, vec b, vec c) {
    return _mm512_fmadd_ps(a, b, c);
}

SG_INLINE vec vec_if_greater(vec a, vec b, vec yes, vec no) {
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_GT_OQ), no, yes);
}

SG_INLINE vec vec_max(vec a, vec b) {
    return _mm512_max_ps(a, b);
}

SG_INLINE vec vec_copy_sign(vec magnitude, vec sign) {
    const vec sign_bit = _mm512_set1_ps(-0.0F);
    return _mm512_or_ps(_mm512_andnot_ps(sign_bit, magnitude), _mm512_and_ps(sign_bit, sign));
}

SG_INLINE vec vec_shift_to_exponent(vec value) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(value), 23));
}

SG_INLINE vec vec_load_float16(const uint16_t *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from));
}

SG_INLINE void vec_store_float16(uint16_t *to, vec value) {
    _mm256_storeu_si256((__m256i *)to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

#endif
