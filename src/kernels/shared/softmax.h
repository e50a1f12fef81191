/* The softmax's arithmetic on an sg_logits. Each lane is a token, so no sum crosses lanes. */
#ifndef SG_KERNELS_SHARED_SOFTMAX_H
#define SG_KERNELS_SHARED_SOFTMAX_H

#include <float.h>
#include <math.h>

#include "kernels/shared/maths.h"

SG_INLINE vec load_row(const float *values, int row) {
    return vec_load(values + (ptrdiff_t)row * SG_LANES);
}

SG_INLINE void store_row(float *values, int row, vec value) {
    vec_store(values + (ptrdiff_t)row * SG_LANES, value);
}

/* Four independent partial results keep the CPU from waiting for each instruction's latency. */
SG_INLINE vec reduce_rows(const float *values, int rows, vec start, vec (*combine)(vec, vec)) {
    vec parts[4] = {start, start, start, start};
    int row = 0;
    for (; row + 4 <= rows; row += 4) {
        SG_UNROLL
        for (int part = 0; part < 4; part++) {
            parts[part] = combine(load_row(values, row + part), parts[part]);
        }
    }
    for (; row < rows; row++) {
        parts[0] = combine(load_row(values, row), parts[0]);
    }
    return combine(combine(parts[0], parts[1]), combine(parts[2], parts[3]));
}

SG_INLINE vec sum_rows(const float *values, int rows) {
    return reduce_rows(values, rows, vec_set(0.0F), vec_add);
}

SG_INLINE void set_labels(const sg_logits *logits, float value) {
    for (int lane = 0; lane < SG_LANES; lane++) {
        if (logits->label[lane] >= 0) {
            logits->values[logits->label[lane] * SG_LANES + lane] = value;
        }
    }
}

SG_INLINE bool is_scaled(const sg_logits *logits) {
    int scaled = 0;
    for (int lane = 0; lane < SG_LANES; lane++) {
        scaled |= logits->scale[lane] != 1.0F;
    }
    return scaled;
}

/* Applies the bias, the scale and the softcap to the raw logits. */
static void activate(const sg_logits *logits) {
    float *values = logits->values;
    float *slopes = logits->slopes;
    const float *bias = logits->bias;
    const int rows = logits->rows;
    if (bias != NULL) {
        for (int row = 0; row < rows; row++) {
            store_row(values, row, vec_add(load_row(values, row), vec_set(bias[row])));
        }
    }
    if (slopes != NULL) {
        const vec softcap = vec_set(logits->softcap);
        const vec scale = vec_div(vec_load(logits->scale), softcap);
        for (int row = 0; row < rows; row++) {
            vec slope;
            const vec capped = vec_tanh(vec_mul(load_row(values, row), scale), &slope);
            store_row(values, row, vec_mul(capped, softcap));
            store_row(slopes, row, slope);
        }
    } else if (is_scaled(logits)) {
        const vec scale = vec_load(logits->scale);
        for (int row = 0; row < rows; row++) {
            store_row(values, row, vec_mul(load_row(values, row), scale));
        }
    }
}

/* Multiplies by the softcap's derivative, and sums the values before they are rounded. */
SG_INLINE void apply_slopes(const sg_logits *logits, sg_softmax_sums *sums) {
    float *values = logits->values;
    const float *slopes = logits->slopes;
    const int rows = logits->rows;
    if (slopes != NULL) {
        for (int row = 0; row < rows; row++) {
            store_row(values, row, vec_mul(load_row(values, row), load_row(slopes, row)));
        }
        vec_store(sums->exact, sum_rows(values, rows));
    }
}

static void find_top(const sg_logits *logits, sg_softmax_sums *sums) {
    vec top = vec_set(-FLT_MAX);
    vec top_row = vec_set(0.0F);
    vec this_row = vec_set(0.0F);
    for (int row = 0; row < logits->rows; row++) {
        const vec z = load_row(logits->values, row);
        top_row = vec_if_greater(z, top, this_row, top_row);
        top = vec_max(z, top);
        this_row = vec_add(this_row, vec_set(1.0F));
    }
    vec_store(sums->top, top);
    vec_store(sums->top_row, top_row);
}

/* For label smoothing. Subtracting the largest logit first means that an offset which all logits
 * share costs no precision. */
static void sum_weighted_logits(const sg_logits *logits, sg_softmax_sums *sums) {
    const vec top = vec_load(sums->top);
    vec total = vec_set(0.0F);
    vec weights = vec_set(0.0F);
    for (int row = 0; row < logits->rows; row++) {
        const vec weight = vec_set(logits->class_weight[row]);
        total = vec_fma(weight, vec_sub(load_row(logits->values, row), top), total);
        weights = vec_add(weights, weight);
    }
    vec_store(sums->smooth, total);
    vec_store(sums->weight, weights);
}

/* Replaces z by their exponentials, and returns the moment if that is wanted. */
SG_INLINE vec exponentiate(float *values, int rows, vec max, bool with_moment) {
    vec moment = vec_set(0.0F);
    for (int row = 0; row < rows; row++) {
        const vec x = vec_floor_exponent(vec_sub(load_row(values, row), max));
        const vec e = vec_exp(x);
        moment = with_moment ? vec_fma(e, x, moment) : moment;
        store_row(values, row, e);
    }
    return moment;
}

static void summarize(const sg_logits *logits, int wanted, sg_softmax_sums *sums) {
    activate(logits);
    if ((wanted & SG_WANT_ARGMAX) || logits->class_weight != NULL) {
        find_top(logits, sums);
    }
    if (logits->class_weight != NULL) {
        sum_weighted_logits(logits, sums);
    }
    set_labels(logits, -INFINITY);
    const vec max = reduce_rows(logits->values, logits->rows, vec_set(-FLT_MAX), vec_max);
    vec_store(sums->max, max);
    if (wanted & SG_WANT_ENTROPY) {
        vec_store(sums->moment, exponentiate(logits->values, logits->rows, max, true));
    } else {
        exponentiate(logits->values, logits->rows, max, false);
    }
    vec_store(sums->sum_exp, sum_rows(logits->values, logits->rows));
    apply_slopes(logits, sums);
}

SG_INLINE void subtract_smoothing(const sg_logits *logits, const sg_gradient_terms *terms) {
    float *values = logits->values;
    const float *class_weight = logits->class_weight;
    const int rows = logits->rows;
    if (class_weight != NULL) {
        const vec minus_smooth = vec_sub(vec_set(0.0F), vec_load(terms->smooth));
        for (int row = 0; row < rows; row++) {
            store_row(values, row,
                      vec_fma(minus_smooth, vec_set(class_weight[row]), load_row(values, row)));
        }
        set_labels(logits, 0.0F);
    }
}

SG_INLINE vec softmax_gradient(vec z, vec max, vec constant, vec linear) {
    const vec x = vec_floor_exponent(vec_sub(z, max));
    return vec_mul(vec_exp(x), vec_fma(linear, x, constant));
}

static void differentiate(const sg_logits *logits, const sg_gradient_terms *terms,
                          sg_softmax_sums *sums) {
    activate(logits);
    set_labels(logits, -INFINITY);
    float *values = logits->values;
    const int rows = logits->rows;
    const vec max = vec_load(terms->max);
    const vec constant = vec_load(terms->constant);
    const vec linear = vec_load(terms->linear);
    for (int row = 0; row < rows; row++) {
        store_row(values, row, softmax_gradient(load_row(values, row), max, constant, linear));
    }
    subtract_smoothing(logits, terms);
    apply_slopes(logits, sums);
}

#endif
