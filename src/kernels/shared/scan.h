/* The kernels of sg_scan. Zeros and magnitudes are told from the bits, so flush-to-zero does
 * not hide a subnormal value. The loops are left to the compiler's vectoriser. */
#ifndef SG_KERNELS_SHARED_SCAN_H
#define SG_KERNELS_SHARED_SCAN_H

#include "base/half.h"
#include "kernels/shared/vector.h"

enum { SCAN_STEP = 2 * SG_LANES };

typedef struct scan_lanes {
    int32_t largest[SCAN_STEP];
    int32_t zeros[SCAN_STEP];
    float squares[SCAN_STEP];
} scan_lanes;

SG_INLINE void survey_step(scan_lanes *lanes, const float *values, int count) {
    for (int lane = 0; lane < count; lane++) {
        const int32_t bits = (int32_t)(sg_float_bits(values[lane]) & 0x7FFFFFFFU);
        lanes->largest[lane] = bits > lanes->largest[lane] ? bits : lanes->largest[lane];
        lanes->zeros[lane] += bits == 0;
        lanes->squares[lane] += values[lane] * values[lane];
    }
}

static void survey(const sg_values *input, sg_survey *sums) {
    scan_lanes lanes = {0};
    const char *ahead = input->ahead;
    int i = 0;
    for (; i + SCAN_STEP <= input->count; i += SCAN_STEP) {
        survey_step(&lanes, input->values + i, SCAN_STEP);
        SG_PREFETCH(ahead);
        SG_PREFETCH(ahead + input->ahead_step);
        ahead += 2 * (ptrdiff_t)input->ahead_step;
    }
    scan_lanes last = lanes; /* a copy, so that the loop above can keep `lanes` in registers */
    survey_step(&last, input->values + i, input->count - i);
    int32_t largest = 0;
    sums->zeros = 0;
    for (int lane = 0; lane < SCAN_STEP; lane++) {
        largest = last.largest[lane] > largest ? last.largest[lane] : largest;
        sums->zeros += last.zeros[lane];
    }
    SG_UNROLL
    for (int width = SCAN_STEP / 2; width > 0; width /= 2) {
        for (int lane = 0; lane < width; lane++) {
            last.squares[lane] += last.squares[lane + width];
        }
    }
    sums->largest = sg_bits_float((uint32_t)largest);
    sums->squares = last.squares[0];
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
