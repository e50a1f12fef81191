/* The registers of AVX2. generic/registers.h says what each name means. */
#ifndef SG_KERNELS_AVX2_REGISTERS_H
#define SG_KERNELS_AVX2_REGISTERS_H

#include <immintrin.h>

enum { MICROTILE_ROWS = 6, MICROTILE_VECTORS = 1 };
enum { MAX_STEPS = 288, TASK_TOKENS = 192, PEAK_SUMS = 6 };

typedef __m256 reg;
#define REG_LANES 8

#define reg_load _mm256_loadu_ps
#define reg_store _mm256_storeu_ps
#define reg_load_float16(from) _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(from)))
#define reg_store_float16(to, a)                                                                   \
    _mm_storeu_si128((__m128i *)(to), _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT))
#define reg_set _mm256_set1_ps
#define reg_add _mm256_add_ps
#define reg_sub _mm256_sub_ps
#define reg_mul _mm256_mul_ps
#define reg_div _mm256_div_ps
#define reg_max _mm256_max_ps
#define reg_fma _mm256_fmadd_ps
#define reg_if_greater(a, b, yes, no) _mm256_blendv_ps(no, yes, _mm256_cmp_ps(a, b, _CMP_GT_OQ))
#define reg_copy_sign(a, sign)                                                                     \
    _mm256_or_ps(_mm256_andnot_ps(reg_set(-0.0F), a), _mm256_and_ps(reg_set(-0.0F), sign))
#define reg_shift_to_exponent(a) _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(a), 23))

typedef __m256d reg64;
#define REG64_LANES 4
#define reg64_load _mm256_loadu_pd
#define reg64_store _mm256_storeu_pd
#define reg64_set _mm256_set1_pd
#define reg64_fma _mm256_fmadd_pd

#endif
