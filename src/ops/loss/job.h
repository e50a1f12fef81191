/* A checked request for statistics and gradients: what the public functions hand to an engine. */
#ifndef SG_OPS_LOSS_JOB_H
#define SG_OPS_LOSS_JOB_H

#include "runtime/tensor.h"

/* A token's statistics, or their coefficients in the function that is differentiated. */
typedef struct sg_terms {
    double nll;
    double smooth;
    double logsumexp;
    double entropy;
} sg_terms;

typedef struct sg_token {
    int64_t position; /* in row-major order */
    int64_t label;
} sg_token;

/* What backward needs to know of a token. "Others" are the entries but its target. */
typedef struct sg_record {
    double nll;
    double logsumexp;
    double entropy;
    double max;         /* the largest logit of the others */
    double max_logprob; /* max - logsumexp, which would cancel if it were computed later */
    double slope;       /* the softcap's derivative at the target */
} sg_record;

/* Saved state starts with this header. One record for each position follows, then kept logits. */
typedef struct sg_saved {
    uint64_t magic;
    int64_t backend;
    int64_t tokens;
    int64_t live;
    int64_t vocab;
    int64_t hidden;
    uint64_t labels_hash;
    int64_t has_entropy;
    int64_t kept_tiles;
    int64_t kept_exponentials; /* in bfloat16; or else the float32 products */
} sg_saved;

typedef struct sg_job sg_job;

struct sg_job {
    sg_call *call;
    sg_problem problem;
    sg_gradients gradients;
    int64_t tokens;
    int64_t live;
    int64_t hidden;
    int64_t vocab;
    double class_total; /* the sum of the class weights */

    bool forward;
    bool backward;
    /* Which statistics are reported or differentiated, beyond nll and logsumexp. */
    bool smooth;
    bool entropy;
    bool argmax;

    sg_saved *saved; /* written by forward alone, read by backward alone; or NULL */
    int64_t saved_size;

    /* Engines call these on the calling thread, once for each live token, in order. */
    void *objective;
    void (*report)(const sg_job *job, sg_token token, const sg_terms *stats, int64_t argmax);
    sg_terms (*coefficients)(const sg_job *job, sg_token token, double logsumexp);
};

static inline sg_record *sg_saved_records(const sg_job *job) {
    return (sg_record *)((char *)job->saved + SG_SAVED_LEAST(0));
}

static inline bool sg_wants_head(const sg_job *job) {
    return sg_present(&job->gradients.weight) || sg_present(&job->gradients.bias);
}

/* The position whose label and token weight score `position`, or -1 if the shift leaves none. */
int64_t sg_shifted(const sg_job *job, int64_t position);

/* The label of a position, or -1 if it is ignored. Only for a job whose labels are checked. */
int64_t sg_label(const sg_job *job, int64_t position);

/* The first live token at or after `position`. There must be one. */
sg_token sg_next_token(const sg_job *job, int64_t position);

double sg_class_weight(const sg_job *job, int64_t entry);

/* Where the row of `position` starts in the input or in its gradient. */
static inline int64_t sg_row_offset(const sg_tensor *tensor, int64_t position) {
    return sg_offset(tensor, tensor->ndim - 1, position);
}

/* Checks the problem and the gradients (which may be NULL), and fills in the job's sizes. */
sg_status sg_start_job(sg_job *job, sg_call *call, const sg_problem *problem,
                       const sg_gradients *gradients);

/* Runs the engine for the job's backend, then clears the gradients that no live token wrote. */
sg_status sg_run_job(sg_job *job);

#endif
