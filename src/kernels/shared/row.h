/* The softmax's arithmetic on a piece of one token's logits. Here the vocabulary lies in the lanes,
 * so the piece is treated as a strip and its lanes are then combined. */
#ifndef SG_KERNELS_SHARED_ROW_H
#define SG_KERNELS_SHARED_ROW_H

#include "kernels/shared/strip.h"

static float sum_lanes(vec value) {
    float lanes[SG_LANES];
    vec_store(lanes, value);
    for (int half = SG_LANES / 2; half > 0; half /= 2) {
        for (int lane = 0; lane < half; lane++) {
            lanes[lane] += lanes[lane + half];
        }
    }
    return lanes[0];
}

static float max_of(const sg_strip *strip, float least) {
    float lanes[SG_LANES];
    vec_store(lanes, reduce_rows(strip->values, strip->rows, vec_set(least), vec_max));
    for (int lane = 0; lane < SG_LANES; lane++) {
        least = lanes[lane] > least ? lanes[lane] : least;
    }
    return least;
}

static void fill_tail(float *values, int count, float value) {
    for (; count % SG_LANES != 0; count++) {
        values[count] = value;
    }
}

static sg_strip activate_piece(const sg_piece *piece) {
    const sg_strip strip = {.values = piece->values,
                            .slopes = piece->slopes,
                            .rows = (piece->count + SG_LANES - 1) / SG_LANES,
                            .scale = piece->scale,
                            .softcap = piece->softcap};
    fill_tail(piece->values, piece->count, 0.0F);
    if (piece->class_weight != NULL) {
        fill_tail(piece->class_weight, piece->count, 0.0F);
    }
    activate(&strip);
    return strip;
}

static void sum_weighted_piece(const sg_piece *piece, int rows, sg_strip_sums *sums) {
    fill_tail(piece->values, piece->count, sums->top[0]);
    const vec top = vec_set(sums->top[0]);
    vec total = vec_set(0.0F);
    for (int row = 0; row < rows; row++) {
        const vec gap = vec_sub(load_row(piece->values, row), top);
        total = vec_fma(load_row(piece->class_weight, row), gap, total);
    }
    sums->smooth[0] = sum_lanes(total);
    sums->weight[0] = sum_lanes(sum_rows(piece->class_weight, rows));
    fill_tail(piece->values, piece->count, -INFINITY);
}

static void summarize_piece(const sg_piece *piece, int wanted, sg_strip_sums *sums) {
    const sg_strip strip = activate_piece(piece);
    float *values = piece->values;
    fill_tail(values, piece->count, -INFINITY);
    if ((wanted & SG_WANT_ARGMAX) || piece->class_weight != NULL) {
        sums->top[0] = max_of(&strip, -FLT_MAX);
        int top = 0;
        while ((wanted & SG_WANT_ARGMAX) && top + 1 < piece->count && values[top] != sums->top[0]) {
            top++;
        }
        sums->top_row[0] = (float)top;
    }
    if (piece->class_weight != NULL) {
        sum_weighted_piece(piece, strip.rows, sums);
    }
    if (piece->target >= 0) {
        values[piece->target] = -INFINITY;
    }
    sums->max[0] = max_of(&strip, -FLT_MAX);
    const vec max = vec_set(sums->max[0]);
    vec mass = vec_set(0.0F);
    vec moment = vec_set(0.0F);
    for (int row = 0; row < strip.rows; row++) {
        SG_PREFETCH(piece->ahead + (ptrdiff_t)row * piece->ahead_step);
        const vec x = vec_floor_exponent(vec_sub(load_row(values, row), max));
        const vec e = vec_exp(x);
        mass = vec_add(mass, e);
        moment = vec_fma(e, x, moment);
    }
    sums->mass[0] = sum_lanes(mass);
    sums->moment[0] = sum_lanes(moment);
}

static void differentiate_piece(const sg_piece *piece, const sg_strip_terms *terms) {
    const sg_strip strip = activate_piece(piece);
    const sg_piece own = *piece;
    fill_tail(own.values, own.count, -INFINITY);
    if (own.target >= 0) {
        own.values[own.target] = -INFINITY;
    }
    const vec max = vec_set(terms->max[0]);
    const vec constant = vec_set(terms->constant[0]);
    const vec linear = vec_set(terms->linear[0]);
    const vec minus_smooth = vec_set(-terms->smooth[0]);
    for (int row = 0; row < strip.rows; row++) {
        SG_PREFETCH(own.ahead + (ptrdiff_t)row * own.ahead_step);
        vec gradient = softmax_gradient(load_row(own.values, row), max, constant, linear);
        if (own.class_weight != NULL) {
            gradient = vec_fma(minus_smooth, load_row(own.class_weight, row), gradient);
        }
        if (own.slopes != NULL) {
            gradient = vec_mul(gradient, load_row(own.slopes, row));
        }
        store_row(own.values, row, gradient);
    }
}

#endif
