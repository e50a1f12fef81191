/* A token's softmax in float64, from the float32 sums of its tiles.
 *
 * The target's term is kept out of the tiles. A confident token's loss is then log1p of the
 * others' mass and its 1 - p is that mass, so neither is a difference of nearly equal numbers. */
#ifndef SG_OPS_LOSS_SOFTMAX_H
#define SG_OPS_LOSS_SOFTMAX_H

#include "ops/loss/job.h"

/* The fields of sg_strip_sums, for one token over the tiles seen so far. */
typedef struct sg_totals {
    double mass;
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

/* A piece of the class weights, perhaps in `buffer`; NULL unless labels are smoothed. */
const float *sg_smoothing_weights(const sg_job *job, int64_t first, int count, float *buffer);

/* Adds one lane of a tile that starts at entry `first`. Tiles must come in order. Returns
 * exp(tile's max - totals->max). */
double sg_add_tile(const sg_job *job, sg_totals *totals, const sg_strip_sums *sums, int lane,
                   int64_t first);

/* `product` is the target's logit before logit_scale and softcap. */
sg_record sg_finish_record(const sg_job *job, const sg_totals *totals, double product);

void sg_report_token(const sg_job *job, sg_token token, const sg_totals *totals,
                     const sg_record *record);

/* Gradients with respect to a token's products, which are its logits before scale and softcap. */
typedef struct sg_token_gradient {
    double constant; /* these three as in sg_strip_terms */
    double linear;
    double smooth;
    double target;
    double total; /* of all its products, without a softcap */
} sg_token_gradient;

/* Asks the job for the token's coefficients. */
sg_token_gradient sg_differentiate_token(const sg_job *job, sg_token token,
                                         const sg_record *record);

static inline void sg_set_terms(sg_strip_terms *terms, int lane, const sg_record *record,
                                const sg_token_gradient *gradient) {
    terms->max[lane] = (float)record->max;
    terms->constant[lane] = (float)gradient->constant;
    terms->linear[lane] = (float)gradient->linear;
    terms->smooth[lane] = (float)gradient->smooth;
}

#endif
