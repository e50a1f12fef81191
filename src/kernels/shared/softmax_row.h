/* The softmax's arithmetic on a row of one token's logits. Here each lane is an entry, so the
 * row goes through the code for an sg_logits, and then its lanes are combined. */
#ifndef SG_KERNELS_SHARED_SOFTMAX_ROW_H
#define SG_KERNELS_SHARED_SOFTMAX_ROW_H

#include "kernels/shared/softmax.h"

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

static float max_of(const sg_logits *logits, float least) {
    float lanes[SG_LANES];
    vec_store(lanes, reduce_rows(logits->values, logits->rows, vec_set(least), vec_max));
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

static sg_logits activate_row(const sg_logit_row *row) {
    sg_logits logits = {.values = row->values,
                        .slopes = row->slopes,
                        .rows = (row->count + SG_LANES - 1) / SG_LANES,
                        .softcap = row->softcap};
    vec_store(logits.scale, vec_set(row->scale));
    fill_tail(row->values, row->count, 0.0F);
    if (row->class_weight != NULL) {
        fill_tail(row->class_weight, row->count, 0.0F);
    }
    activate(&logits);
    return logits;
}

static void sum_weighted_row(const sg_logit_row *row, int vectors, sg_softmax_sums *sums) {
    fill_tail(row->values, row->count, sums->top[0]);
    const vec top = vec_set(sums->top[0]);
    vec total = vec_set(0.0F);
    for (int vector = 0; vector < vectors; vector++) {
        const vec gap = vec_sub(load_row(row->values, vector), top);
        total = vec_fma(load_row(row->class_weight, vector), gap, total);
    }
    sums->smooth[0] = sum_lanes(total);
    sums->weight[0] = sum_lanes(sum_rows(row->class_weight, vectors));
    fill_tail(row->values, row->count, -INFINITY);
}

static void summarize_row(const sg_logit_row *row, int wanted, sg_softmax_sums *sums) {
    const sg_logits logits = activate_row(row);
    float *values = row->values;
    fill_tail(values, row->count, -INFINITY);
    if ((wanted & SG_WANT_ARGMAX) || row->class_weight != NULL) {
        sums->top[0] = max_of(&logits, -FLT_MAX);
        int top = 0;
        while ((wanted & SG_WANT_ARGMAX) && top + 1 < row->count && values[top] != sums->top[0]) {
            top++;
        }
        sums->top_row[0] = (float)top;
    }
    if (row->class_weight != NULL) {
        sum_weighted_row(row, logits.rows, sums);
    }
    if (row->label >= 0) {
        values[row->label] = -INFINITY;
    }
    sums->max[0] = max_of(&logits, -FLT_MAX);
    const vec max = vec_set(sums->max[0]);
    vec sum_exp = vec_set(0.0F);
    vec moment = vec_set(0.0F);
    for (int vector = 0; vector < logits.rows; vector++) {
        SG_PREFETCH(row->ahead + (ptrdiff_t)vector * row->ahead_step);
        const vec x = vec_floor_exponent(vec_sub(load_row(values, vector), max));
        const vec e = vec_exp(x);
        sum_exp = vec_add(sum_exp, e);
        moment = vec_fma(e, x, moment);
    }
    sums->sum_exp[0] = sum_lanes(sum_exp);
    sums->moment[0] = sum_lanes(moment);
}

static void differentiate_row(const sg_logit_row *row, const sg_gradient_terms *terms) {
    const sg_logits logits = activate_row(row);
    const sg_logit_row own = *row;
    fill_tail(own.values, own.count, -INFINITY);
    if (own.label >= 0) {
        own.values[own.label] = -INFINITY;
    }
    const vec max = vec_set(terms->max[0]);
    const vec constant = vec_set(terms->constant[0]);
    const vec linear = vec_set(terms->linear[0]);
    const vec minus_smooth = vec_set(-terms->smooth[0]);
    for (int vector = 0; vector < logits.rows; vector++) {
        SG_PREFETCH(own.ahead + (ptrdiff_t)vector * own.ahead_step);
        vec gradient = softmax_gradient(load_row(own.values, vector), max, constant, linear);
        if (own.class_weight != NULL) {
            gradient = vec_fma(minus_smooth, load_row(own.class_weight, vector), gradient);
        }
        if (own.slopes != NULL) {
            gradient = vec_mul(gradient, load_row(own.slopes, vector));
        }
        store_row(own.values, vector, gradient);
    }
}

#endif
