/* The registers of AVX-512. generic/registers.h says what each name means. */
#ifndef SG_KERNELS_AVX512_REGISTERS_H
#define SG_KERNELS_AVX512_REGISTERS_H

#include <immintrin.h>

enum { MICROTILE_ROWS = 6, MICROTILE_VECTORS = 4 };
enum { MAX_STEPS = 192, TASK_TOKENS = 192, PEAK_SUMS = 16 };

typedef __m512 reg;
#define REG_LANES 16

#define reg_load _mm512_loadu_ps
#define reg_store _mm512_storeu_ps
#define reg_load_float16(from) _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(from)))
#define reg_store_float16(to, a)                                                                   \
    _mm256_storeu_si256((__m256i *)(to), _mm512_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT))
#define reg_set _mm512_set1_ps
#define reg_add _mm512_add_ps
#define reg_sub _mm512_sub_ps
#define reg_mul _mm512_mul_ps
#define reg_div _mm512_div_ps
#define reg_max _mm512_max_ps
#define reg_fma _mm512_fmadd_ps
#define reg_if_greater(a, b, yes, no)                                                              \
    _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_GT_OQ), no, yes)
#define reg_copy_sign(a, sign)                                                                     \
    _mm512_or_ps(_mm512_andnot_ps(reg_set(-0.0F), a), _mm512_and_ps(reg_set(-0.0F), sign))
#define reg_shift_to_exponent(a) _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(a), 23))

typedef __m512d reg64;
#define REG64_LANES 8
#define reg64_load _mm512_loadu_pd
#define reg64_store _mm512_storeu_pd
#define reg64_set _mm512_set1_pd
#define reg64_fma _mm512_fmadd_pd

#endif
