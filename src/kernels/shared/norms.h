/* RMSNorm, LayerNorm and the rotary embedding of one row. The plain loops are left to the compiler.
 * A norm works in float64, which costs little beside reading the row. */
#ifndef SG_KERNELS_SHARED_NORMS_H
#define SG_KERNELS_SHARED_NORMS_H

#include <math.h>

#include "kernels/shared/vector.h"

/* The sum of (a - a_offset) * (b - b_offset), or without `b` of the first factor alone. */
SG_INLINE double sum_about(const float *a, double a_offset, const float *b, double b_offset,
                           int count) {
    double parts[SG_LANES] = {0};
    int i = 0;
    for (; i + SG_LANES <= count; i += SG_LANES) {
        for (int lane = 0; lane < SG_LANES; lane++) {
            parts[lane] += (a[i + lane] - a_offset) * (b != NULL ? b[i + lane] - b_offset : 1.0);
        }
    }
    double total = 0.0;
    for (; i < count; i++) {
        total += (a[i] - a_offset) * (b != NULL ? b[i] - b_offset : 1.0);
    }
    for (int lane = 0; lane < SG_LANES; lane++) {
        total += parts[lane];
    }
    return total;
}

/* The normalised row is (x - mean) * factor. */
typedef struct row_moments {
    double mean;
    double factor;
} row_moments;

SG_INLINE row_moments moments_of(const sg_norm_row *row) {
    const double mean = row->centred ? sum_about(row->x, 0, NULL, 0, row->count) / row->count : 0.0;
    const double variance = sum_about(row->x, mean, row->x, mean, row->count) / row->count;
    return (row_moments){mean, 1.0 / sqrt(variance + row->epsilon)};
}

static void normalize(const sg_norm_row *given, const float *bias, float *out) {
    const sg_norm_row row = *given;
    const row_moments moments = moments_of(&row);
    for (int i = 0; i < row.count; i++) {
        out[i] = (float)((row.x[i] - moments.mean) * moments.factor * row.weight[i] + bias[i]);
    }
}

static void normalize_backward(const sg_norm_row *given, const float *upstream, double *grad_weight,
                               float *grad_x) {
    const sg_norm_row row = *given;
    const row_moments moments = moments_of(&row);
    for (int i = 0; grad_weight != NULL && i < row.count; i++) {
        grad_weight[i] += (row.x[i] - moments.mean) * moments.factor * upstream[i];
    }
    for (int i = 0; i < row.count; i++) {
        grad_x[i] = upstream[i] * row.weight[i];
    }
    const double mean = row.centred ? sum_about(grad_x, 0, NULL, 0, row.count) / row.count : 0.0;
    const double along = sum_about(grad_x, 0, row.x, moments.mean, row.count) / row.count *
                         moments.factor * moments.factor;
    for (int i = 0; i < row.count; i++) {
        grad_x[i] =
            (float)((grad_x[i] - mean - (row.x[i] - moments.mean) * along) * moments.factor);
    }
}

/* Pair i is the elements i * step and i * step + gap. */
SG_INLINE void rotate_pairs(const sg_rotary_row *given, ptrdiff_t step, ptrdiff_t gap,
                            float *restrict out) {
    const sg_rotary_row row = *given;
    /* The transpose swaps the two sines of a pair, and their signs. */
    const float *first_sin = row.sin + (row.transposed ? gap : 0);
    const float *second_sin = row.sin + (row.transposed ? 0 : gap);
    const float sign = row.transposed ? -1.0F : 1.0F;
    for (ptrdiff_t at = 0; at < row.pairs * step; at += step) {
        out[at] = row.x[at] * row.cos[at] - sign * row.x[at + gap] * first_sin[at];
    }
    for (ptrdiff_t at = 0; at < row.pairs * step; at += step) {
        out[at + gap] = row.x[at + gap] * row.cos[at + gap] + sign * row.x[at] * second_sin[at];
    }
}

static void rotate(const sg_rotary_row *row, float *out) {
    if (row->interleaved) {
        rotate_pairs(row, 2, 1, out);
    } else {
        rotate_pairs(row, 1, row->pairs, out);
    }
}

#endif
