/* The AVX-512 intrinsics that the amx kernel set uses, in C with GCC's vector types. With
 * SUREGRAD_EMULATE_AMX this folder comes first on that set's include path. */
#ifndef SG_TESTS_EMULATED_IMMINTRIN_H
#define SG_TESTS_EMULATED_IMMINTRIN_H

#include <stddef.h>

#include "base/half.h"

typedef float __m512 __attribute__((vector_size(64)));
typedef double __m512d __attribute__((vector_size(64)));
typedef uint32_t __m512i __attribute__((vector_size(64)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));
typedef uint16_t __m256i __attribute__((vector_size(32)));
typedef uint16_t __mmask16;

/* Defines an intrinsic by the value of lane i. */
#define BY_LANE(type, name, parameters, value)                                                     \
    static inline type name parameters {                                                           \
        type result = {0};                                                                         \
        for (int i = 0; i < (int)(sizeof result / sizeof result[0]); i++) {                        \
            result[i] = (value);                                                                   \
        }                                                                                          \
        return result;                                                                             \
    }

#define LOAD_AND_STORE(type, suffix, load, store)                                                  \
    static inline type load##suffix(const void *from) {                                            \
        type value;                                                                                \
        memcpy(&value, from, sizeof value);                                                        \
        return value;                                                                              \
    }                                                                                              \
    static inline void store##suffix(void *to, type value) {                                       \
        memcpy(to, &value, sizeof value);                                                          \
    }

LOAD_AND_STORE(__m512, ps, _mm512_loadu_, _mm512_storeu_)
LOAD_AND_STORE(__m512d, pd, _mm512_loadu_, _mm512_storeu_)
LOAD_AND_STORE(__m512i, si512, _mm512_loadu_, _mm512_storeu_)
LOAD_AND_STORE(__m256i, si256, _mm256_loadu_, _mm256_storeu_)

/* A masked load does not touch the memory of the lanes that are off. */
static inline uint32_t lane_of(__mmask16 mask, const void *from, int lane, size_t bytes) {
    uint32_t value = 0;
    if ((mask >> lane & 1) != 0) {
        memcpy(&value, (const char *)from + lane * bytes, bytes);
    }
    return value;
}

BY_LANE(__m256i, _mm256_maskz_loadu_epi16, (__mmask16 mask, const void *from),
        lane_of(mask, from, i, 2))
BY_LANE(__m512i, _mm512_maskz_loadu_epi32, (__mmask16 mask, const void *from),
        lane_of(mask, from, i, 4))
BY_LANE(__m512, _mm512_set1_ps, (float a), a)
BY_LANE(__m512d, _mm512_set1_pd, (double a), a)
BY_LANE(__m512i, _mm512_set1_epi32, (int a), a)
BY_LANE(__m512, _mm512_max_ps, (__m512 a, __m512 b), a[i] > b[i] ? a[i] : b[i])
BY_LANE(__m512, _mm512_fmadd_ps, (__m512 a, __m512 b, __m512 c), __builtin_fmaf(a[i], b[i], c[i]))
BY_LANE(__m512d, _mm512_fmadd_pd, (__m512d a, __m512d b, __m512d c),
        __builtin_fma(a[i], b[i], c[i]))
BY_LANE(__m512, _mm512_cvtph_ps, (__m256i a), sg_from_float16(a[i]))
BY_LANE(__m256i, rounded_to_float16, (__m512 a), sg_to_float16(a[i]))
BY_LANE(__m512i, _mm512_cvtepu16_epi32, (__m256i a), a[i])
BY_LANE(__m512bh, _mm512_cvtne2ps_pbh, (__m512 high, __m512 low),
        sg_to_bfloat16(i < 16 ? low[i] : high[i - 16]))
BY_LANE(__m512bh, permuted, (__m512bh order, __m512bh a), a[order[i] % 32])
BY_LANE(__m256i, _mm512_extracti64x4_epi64, (__m512i a, int half), ((__m512bh)a)[16 * half + i])
BY_LANE(__m512i, where_greater, (__m512 a, __m512 b), a[i] > b[i])
BY_LANE(__m512, _mm512_mask_blend_ps, (__m512i mask, __m512 a, __m512 b), mask[i] ? b[i] : a[i])

#define _mm512_cvtps_ph(a, nearest) rounded_to_float16(a)
#define _mm512_cmp_ps_mask(a, b, greater) where_greater(a, b)
#define _mm512_permutexvar_epi16(order, a) ((__m512i)permuted((__m512bh)(order), (__m512bh)(a)))
#define _mm512_castsi512_si256(a) _mm512_extracti64x4_epi64(a, 0)
#define _mm512_castsi512_ps(a) ((__m512)(a))
#define _mm512_castps_si512(a) ((__m512i)(a))
#define _mm512_add_ps(a, b) ((a) + (b))
#define _mm512_sub_ps(a, b) ((a) - (b))
#define _mm512_mul_ps(a, b) ((a) * (b))
#define _mm512_div_ps(a, b) ((a) / (b))
#define _mm512_slli_epi32(a, bits) ((a) << (bits))
#define _mm512_and_si512(a, b) ((a) & (b))
#define _mm512_or_si512(a, b) ((a) | (b))
#define _mm512_and_ps(a, b) ((__m512)((__m512i)(a) & (__m512i)(b)))
#define _mm512_andnot_ps(a, b) ((__m512)(~(__m512i)(a) & (__m512i)(b)))
#define _mm512_or_ps(a, b) ((__m512)((__m512i)(a) | (__m512i)(b)))

#endif
