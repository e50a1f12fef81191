/* Conversions and sums over contiguous arrays. The plain loops are left to the compiler, which
 * vectorises them for the instruction set at hand. */
#ifndef SG_KERNELS_SHARED_ARRAYS_H
#define SG_KERNELS_SHARED_ARRAYS_H

#include "base/half.h"
#include "kernels/shared/vector.h"

static void from_bfloat16(float *to, const uint16_t *from, int count) {
    for (int i = 0; i < count; i++) {
        to[i] = sg_from_bfloat16(from[i]);
    }
}

static void to_bfloat16(uint16_t *to, const float *from, int count) {
    for (int i = 0; i < count; i++) {
        to[i] = sg_to_bfloat16(from[i]);
    }
}

static void from_float16(float *to, const uint16_t *from, int count) {
    int i = 0;
    for (; i + SG_LANES <= count; i += SG_LANES) {
        vec_store(to + i, vec_load_float16(from + i));
    }
    for (; i < count; i++) {
        to[i] = sg_from_float16(from[i]);
    }
}

static void to_float16(uint16_t *to, const float *from, int count) {
    int i = 0;
    for (; i + SG_LANES <= count; i += SG_LANES) {
        vec_store_float16(to + i, vec_load(from + i));
    }
    for (; i < count; i++) {
        to[i] = sg_to_float16(from[i]);
    }
}

static void accumulate(float *to, const float *from, float beta, int count) {
    if (beta == 0.0F) {
        memcpy(to, from, sizeof *to * (size_t)count);
        return;
    }
    for (int i = 0; i < count; i++) {
        to[i] = beta * to[i] + from[i];
    }
}

static void accumulate_float64(double *to, const float *from, double beta, int count) {
    if (beta == 0.0) {
        memset(to, 0, sizeof *to * (size_t)count);
    }
    for (int i = 0; i < count; i++) {
        to[i] = beta * to[i] + (double)from[i];
    }
}

static void add_scaled(double *to, const float *from, double factor, int count) {
    for (int i = 0; i < count; i++) {
        to[i] += factor * (double)from[i];
    }
}

static double dot(const float *a, const float *b, int count) {
    double parts[SG_LANES] = {0};
    int i = 0;
    for (; i + SG_LANES <= count; i += SG_LANES) {
        for (int lane = 0; lane < SG_LANES; lane++) {
            parts[lane] += (double)a[i + lane] * (double)b[i + lane];
        }
    }
    double total = 0.0;
    for (; i < count; i++) {
        total += (double)a[i] * (double)b[i];
    }
    for (int lane = 0; lane < SG_LANES; lane++) {
        total += parts[lane];
    }
    return total;
}

#endif
