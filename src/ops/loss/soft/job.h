/* One call with soft targets, after its arguments have been checked. */
#ifndef SG_OPS_LOSS_SOFT_JOB_H
#define SG_OPS_LOSS_SOFT_JOB_H

#include "ops/loss/job.h"

typedef struct sg_soft_job {
    sg_job student; /* its `objective` points to this struct */
    sg_job teacher;
    bool has_teacher;
    sg_soft_target target;
    sg_soft_stats stats;
    sg_soft_coefficients coefficients;
} sg_soft_job;

/* A token's statistics, under their names in sg_soft_stats. */
typedef struct sg_soft_values {
    double loss;
    double entropy;
    double mean_logit;
    double log_sum_squares;
    int64_t argmax;
} sg_soft_values;

/* Writes those that are wanted. Any thread may report a token of its own. */
void sg_report_soft_values(const sg_soft_job *job, int64_t position, const sg_soft_values *values);

/* array[index], where NULL stands for zeros. */
static inline double sg_coefficient(const double *array, int64_t index) {
    return array != NULL ? array[index] : 0.0;
}

/* The k largest of some values, with their entries. It lives in the caller's output arrays. */
typedef struct sg_top_k {
    double *values; /* [k] */
    int64_t *ids;   /* [k] */
    int64_t k;
    int64_t size; /* once it is k, values[0] is the smallest, which a new value has to exceed */
} sg_top_k;

sg_top_k sg_start_top_k(const sg_soft_job *job, int64_t position);
void sg_offer(sg_top_k *top, double value, int64_t id);
/* Sorts them, the largest first. */
void sg_finish_top_k(sg_top_k *top);

/* The engines, as in ops/loss/job.h. */
sg_status sg_run_soft_native(sg_job *student);
sg_status sg_run_soft_reference(sg_job *student);

#endif
