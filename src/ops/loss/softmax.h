/* A token's softmax in float64, from the float32 sums that the kernels give for each range.
 *
 * Those sums leave out the label's term. For a confident token, both the loss and 1 - p[label] then
 * come straight from the small sum of the other terms, and not from subtracting nearly equal
 * numbers. */
#ifndef SG_OPS_LOSS_SOFTMAX_H
#define SG_OPS_LOSS_SOFTMAX_H

#include "ops/loss/job.h"

/* The fields of sg_softmax_sums, for one token over the ranges seen so far. */
typedef struct sg_totals {
    double sum_exp;
    double moment;
    double smooth;
    double weight;
    int64_t argmax;
    float max;
    float top;
} sg_totals;

sg_totals sg_empty_totals(void);

/* The `wanted` argument of sg_kernels.summarize. */
static inline int sg_wanted_sums(const sg_job *job) {
    return (job->entropy ? SG_WANT_ENTROPY : 0) | (job->argmax ? SG_WANT_ARGMAX : 0);
}

/* class_weight[first : first + count], perhaps in `buffer`; NULL unless labels are smoothed. */
const float *sg_smoothing_weights(const sg_job *job, int64_t first, int count, float *buffer);

/* Adds one lane of a range that starts at entry `first`. Ranges must come in order. Returns
 * exp(range's max - totals->max). */
double sg_add_range(const sg_job *job, sg_totals *totals, const sg_softmax_sums *sums, int lane,
                    int64_t first);

/* `raw` is the label's logit before logit_scale and softcap. */
sg_record sg_finish_record(const sg_job *job, sg_token token, const sg_totals *totals, double raw);

void sg_report_token(const sg_job *job, sg_token token, const sg_totals *totals,
                     const sg_record *record);

/* The gradients of a token's raw logits, which are those before logit_scale and softcap. */
typedef struct sg_token_gradient {
    double constant; /* these three as in sg_gradient_terms */
    double linear;
    double smooth;
    double label; /* the gradient at the label */
    double total; /* the sum of all the gradients, without a softcap */
} sg_token_gradient;

/* Calls job->coefficients. */
sg_token_gradient sg_differentiate_token(const sg_job *job, sg_token token,
                                         const sg_record *record);

static inline void sg_set_terms(sg_gradient_terms *terms, int lane, const sg_record *record,
                                const sg_token_gradient *gradient) {
    terms->max[lane] = (float)record->max;
    terms->constant[lane] = (float)gradient->constant;
    terms->linear[lane] = (float)gradient->linear;
    terms->smooth[lane] = (float)gradient->smooth;
}

#endif
