/* The softmax's arithmetic on a strip. Tokens lie in the lanes, so no sum crosses them. */
#ifndef SG_KERNELS_SHARED_STRIP_H
#define SG_KERNELS_SHARED_STRIP_H

#include <float.h>
#include <math.h>

#include "kernels/shared/maths.h"

SG_INLINE vec load_row(const float *values, int row) {
    return vec_load(values + (ptrdiff_t)row * SG_LANES);
}

SG_INLINE void store_row(float *values, int row, vec value) {
    vec_store(values + (ptrdiff_t)row * SG_LANES, value);
}

/* Four partial results each hide the latency of the next. */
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

SG_INLINE void set_targets(const sg_strip *strip, float value) {
    for (int lane = 0; lane < SG_LANES; lane++) {
        if (strip->target[lane] >= 0) {
            strip->values[strip->target[lane] * SG_LANES + lane] = value;
        }
    }
}

/* Turns products into logits. */
static void activate(const sg_strip *strip) {
    float *values = strip->values;
    float *slopes = strip->slopes;
    const float *bias = strip->bias;
    const int rows = strip->rows;
    if (bias != NULL) {
        for (int row = 0; row < rows; row++) {
            store_row(values, row, vec_add(load_row(values, row), vec_set(bias[row])));
        }
    }
    if (slopes != NULL) {
        const vec softcap = vec_set(strip->softcap);
        const vec scale = vec_set(strip->scale / strip->softcap);
        for (int row = 0; row < rows; row++) {
            vec slope;
            const vec capped = vec_tanh(vec_mul(load_row(values, row), scale), &slope);
            store_row(values, row, vec_mul(capped, softcap));
            store_row(slopes, row, slope);
        }
    } else if (strip->scale != 1.0F) {
        const vec scale = vec_set(strip->scale);
        for (int row = 0; row < rows; row++) {
            store_row(values, row, vec_mul(load_row(values, row), scale));
        }
    }
}

/* Applies the softcap's derivative, and takes the sum that rounding is later measured against. */
SG_INLINE void apply_slopes(const sg_strip *strip, sg_strip_sums *sums) {
    float *values = strip->values;
    const float *slopes = strip->slopes;
    const int rows = strip->rows;
    if (slopes != NULL) {
        for (int row = 0; row < rows; row++) {
            store_row(values, row, vec_mul(load_row(values, row), load_row(slopes, row)));
        }
        vec_store(sums->exact, sum_rows(values, rows));
    }
}

static void find_top(const sg_strip *strip, sg_strip_sums *sums) {
    vec top = vec_set(-FLT_MAX);
    vec top_row = vec_set(0.0F);
    vec this_row = vec_set(0.0F);
    for (int row = 0; row < strip->rows; row++) {
        const vec logits = load_row(strip->values, row);
        top_row = vec_if_greater(logits, top, this_row, top_row);
        top = vec_max(logits, top);
        this_row = vec_add(this_row, vec_set(1.0F));
    }
    vec_store(sums->top, top);
    vec_store(sums->top_row, top_row);
}

/* Logits are taken from their top, so that an offset that they share costs no precision. */
static void sum_weighted_logits(const sg_strip *strip, sg_strip_sums *sums) {
    const vec top = vec_load(sums->top);
    vec total = vec_set(0.0F);
    vec weights = vec_set(0.0F);
    for (int row = 0; row < strip->rows; row++) {
        const vec weight = vec_set(strip->class_weight[row]);
        total = vec_fma(weight, vec_sub(load_row(strip->values, row), top), total);
        weights = vec_add(weights, weight);
    }
    vec_store(sums->smooth, total);
    vec_store(sums->weight, weights);
}

/* Replaces logits by their exponentials, and returns the moment if that is wanted. */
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

static void summarize(const sg_strip *strip, int wanted, sg_strip_sums *sums) {
    activate(strip);
    if ((wanted & SG_WANT_ARGMAX) || strip->class_weight != NULL) {
        find_top(strip, sums);
    }
    if (strip->class_weight != NULL) {
        sum_weighted_logits(strip, sums);
    }
    set_targets(strip, -INFINITY);
    const vec max = reduce_rows(strip->values, strip->rows, vec_set(-FLT_MAX), vec_max);
    vec_store(sums->max, max);
    if (wanted & SG_WANT_ENTROPY) {
        vec_store(sums->moment, exponentiate(strip->values, strip->rows, max, true));
    } else {
        exponentiate(strip->values, strip->rows, max, false);
    }
    vec_store(sums->mass, sum_rows(strip->values, strip->rows));
    apply_slopes(strip, sums);
}

SG_INLINE void subtract_smoothing(const sg_strip *strip, const sg_strip_terms *terms) {
    float *values = strip->values;
    const float *class_weight = strip->class_weight;
    const int rows = strip->rows;
    if (class_weight != NULL) {
        const vec minus_smooth = vec_sub(vec_set(0.0F), vec_load(terms->smooth));
        for (int row = 0; row < rows; row++) {
            store_row(values, row,
                      vec_fma(minus_smooth, vec_set(class_weight[row]), load_row(values, row)));
        }
        set_targets(strip, 0.0F);
    }
}

SG_INLINE vec softmax_gradient(vec logits, vec max, vec constant, vec linear) {
    const vec x = vec_floor_exponent(vec_sub(logits, max));
    return vec_mul(vec_exp(x), vec_fma(linear, x, constant));
}

static void differentiate(const sg_strip *strip, const sg_strip_terms *terms, sg_strip_sums *sums) {
    activate(strip);
    set_targets(strip, -INFINITY);
    float *values = strip->values;
    const int rows = strip->rows;
    const vec max = vec_load(terms->max);
    const vec constant = vec_load(terms->constant);
    const vec linear = vec_load(terms->linear);
    for (int row = 0; row < rows; row++) {
        store_row(values, row, softmax_gradient(load_row(values, row), max, constant, linear));
    }
    subtract_smoothing(strip, terms);
    apply_slopes(strip, sums);
}

#endif
