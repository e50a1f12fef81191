/* What a block of floats holds. Zeros and magnitudes are told from the bits, so flush-to-zero does
 * not hide a subnormal value. The loops are left to the compiler's vectoriser. */
#ifndef SG_KERNELS_SHARED_SCAN_H
#define SG_KERNELS_SHARED_SCAN_H

#include "runtime/half.h"

enum { SCAN_SUMS = 4, SCAN_STEP = SCAN_SUMS * SG_LANES };

SG_INLINE int32_t magnitude_bits(float value) {
    return (int32_t)(sg_float_bits(value) & 0x7FFFFFFFU);
}

static float sum_of_squares(const float *values, int count, const char *ahead, int ahead_step) {
    vec sums[SCAN_SUMS];
    SG_UNROLL
    for (int part = 0; part < SCAN_SUMS; part++) {
        sums[part] = vec_set(0.0F);
    }
    int i = 0;
    for (; i + SCAN_STEP <= count; i += SCAN_STEP) {
        SG_UNROLL
        for (int part = 0; part < SCAN_SUMS; part++) {
            const vec value = vec_load(values + i + (ptrdiff_t)part * SG_LANES);
            sums[part] = vec_fma(value, value, sums[part]);
            SG_PREFETCH(ahead);
            ahead += ahead_step;
        }
    }
    float lanes[SG_LANES];
    vec_store(lanes, vec_add(vec_add(sums[0], sums[1]), vec_add(sums[2], sums[3])));
    for (; i < count; i++) {
        lanes[i % SG_LANES] += values[i] * values[i];
    }
    SG_UNROLL
    for (int width = SG_LANES / 2; width > 0; width /= 2) {
        for (int lane = 0; lane < width; lane++) {
            lanes[lane] += lanes[lane + width];
        }
    }
    return lanes[0];
}

static void survey(const sg_values *block, sg_survey *sums) {
    const float *values = block->values;
    const int count = block->count;
    int32_t largest = 0;
    int32_t zeros = 0;
    for (int i = 0; i < count; i++) {
        const int32_t bits = magnitude_bits(values[i]);
        largest = bits > largest ? bits : largest;
        zeros += bits == 0;
    }
    sums->largest = sg_bits_float((uint32_t)largest);
    sums->zeros = zeros;
    sums->squares = sum_of_squares(values, count, block->ahead, block->ahead_step);
}

static int subtract(float *to, const float *a, const float *b, int count) {
    int32_t different = 0;
    for (int i = 0; i < count; i++) {
        const uint32_t first = sg_float_bits(a[i]);
        const uint32_t second = sg_float_bits(b[i]);
        different += (first != second) & (((first | second) << 1) != 0);
        to[i] = a[i] - b[i];
    }
    return different;
}

#endif
