/* A job is one call for statistics and gradients, after its arguments have been checked. Each
 * public loss function makes one, and an engine computes it. */
#ifndef SG_OPS_LOSS_JOB_H
#define SG_OPS_LOSS_JOB_H

#include "runtime/rows.h"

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

/* What backward needs to know of a token. "The others" are all entries but its label. */
typedef struct sg_record {
    double nll;
    double logsumexp;
    double entropy;
    double max;         /* the largest logit of the others */
    double max_logprob; /* max - logsumexp, which would cancel if it were computed later */
    double slope;       /* the softcap's derivative at the label */
} sg_record;

/* The problem that saved state belongs to. The last three fields are hashes. */
typedef struct sg_saved_problem {
    uint64_t magic;
    int64_t backend;
    int64_t tokens;
    int64_t vocab;
    int64_t hidden;
    uint64_t labels;
    uint64_t options;
    uint64_t values; /* 0 without context.check_values */
} sg_saved_problem;

/* Saved state starts with this header. One record for each position follows, then kept logits. */
typedef struct sg_saved {
    sg_saved_problem problem;
    int64_t has_entropy;
    int64_t kept;              /* ranges of the vocabulary, or with soft targets whole rows */
    int64_t kept_exponentials; /* in bfloat16; or else raw logits in float32 */
    int64_t kept_bytes;
} sg_saved;

typedef struct sg_job sg_job;

struct sg_job {
    sg_call *call;
    sg_problem problem;
    sg_gradients gradients;
    sg_tensor probabilities; /* a soft target's, or absent */
    int64_t tokens;
    int64_t live; /* tokens whose label is not ignore_index */
    int64_t hidden;
    int64_t vocab;
    double class_total; /* the sum of the class weights */

    bool forward;  /* statistics are wanted */
    bool backward; /* gradients are wanted */
    /* Which statistics are reported or differentiated, beyond nll and logsumexp. */
    bool smooth;
    bool entropy;
    bool argmax;

    sg_saved *saved; /* written by forward alone, read by backward alone; or NULL */
    int64_t saved_size;
    int64_t saved_least; /* the bytes before the kept logits */

    /* The function to compute: `report` receives a token's statistics, and `coefficients` says how
     * much each counts in the gradient. Engines call them on the calling thread, once for each live
     * token, in order. `objective` is their data. */
    void *objective;
    sg_status (*engine)(sg_job *job); /* NULL for that of labels and the backend */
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

/* What a position's raw logits are multiplied by. */
double sg_scale_at(const sg_job *job, int64_t position);

/* The bias as one row, which is absent if there is none. */
sg_rows sg_bias_of(const sg_job *job);

/* The raw logit of row `row` of `input` and of one entry, summed in float64. An absolute error in
 * the likeliest entry's logit becomes the same relative error in a confident token's small loss. */
double sg_precise_logit(const sg_job *job, const sg_rows *input, int64_t row, int64_t entry);

/* The microkernel for the product of the job's input and weight. */
const sg_microkernel *sg_microkernel_of(const sg_job *job);

/* Where the row of `position` starts in the input or in its gradient. */
static inline int64_t sg_row_offset(const sg_tensor *tensor, int64_t position) {
    return sg_offset(tensor, tensor->ndim - 1, position);
}

/* Begins the call, checks the problem and the gradients (which may be NULL), and fills in the job's
 * sizes. sg_call_end must follow, whatever this returns. */
sg_status sg_start_job(sg_job *job, sg_call *call, sg_context *context, const sg_problem *problem,
                       const sg_gradients *gradients);

/* The two halves of that, for a job whose call has begun. */
sg_status sg_read_problem(sg_job *job, const char *name, const sg_problem *problem);
sg_status sg_check_job(sg_job *job, const sg_gradients *gradients);

/* Reports the least budget, and fails if the call's is smaller. */
sg_status sg_check_budget(sg_call *call, int64_t least);

/* Runs the engine for the job's backend, then clears the gradients that no live token wrote. */
sg_status sg_run_job(sg_job *job);

/* The engines. Each lays out its workspace and, unless this is a dry run, computes the job. */
sg_status sg_run_linear(sg_job *job);    /* linear/: native, from hidden states and a head */
sg_status sg_run_logits(sg_job *job);    /* logits.c: native, on logits that exist already */
sg_status sg_run_reference(sg_job *job); /* reference.c: either, in plain float64 loops */

#endif
