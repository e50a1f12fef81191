#include "ops/loss/job.h"

#include "ops/loss/linear/linear.h"
#include "ops/loss/logits.h"
#include "reference/loss.h"
#include "runtime/parallel.h"
#include "runtime/sizes.h"
#include "runtime/workspace.h"

int64_t sg_shifted(const sg_job *job, int64_t position) {
    const sg_problem *problem = &job->problem;
    if (problem->shift == 0) {
        return position;
    }
    const int64_t length = problem->target.shape[problem->target.ndim - 1];
    return position % length < length - problem->shift ? position + problem->shift : -1;
}

int64_t sg_label(const sg_job *job, int64_t position) {
    const sg_tensor *target = &job->problem.target;
    const int64_t source = sg_shifted(job, position);
    if (source < 0) {
        return -1;
    }
    const int64_t label = sg_read_integer(target, sg_offset(target, target->ndim, source));
    return label == job->problem.ignore_index ? -1 : label;
}

sg_token sg_next_token(const sg_job *job, int64_t position) {
    sg_token token = {position, sg_label(job, position)};
    while (token.label < 0) {
        token.label = sg_label(job, ++token.position);
    }
    return token;
}

double sg_class_weight(const sg_job *job, int64_t entry) {
    const sg_tensor *weight = &job->problem.class_weight;
    return sg_present(weight) ? sg_read_float(weight, entry * weight->strides[0]) : 1.0;
}

/* Clears rows of a gradient: those of ignored tokens, or all. */
typedef struct clearing {
    const sg_job *job;
    const sg_tensor *gradient;
    int64_t rows;
    int64_t rows_per_task;
} clearing;

static void clear_task(const void *data, int64_t task, int thread) {
    (void)thread;
    const clearing *clear = data;
    const sg_tensor *gradient = clear->gradient;
    const int64_t columns = gradient->shape[gradient->ndim - 1];
    const int64_t stride = gradient->strides[gradient->ndim - 1];
    const int64_t end = sg_min(clear->rows, (task + 1) * clear->rows_per_task);
    for (int64_t row = task * clear->rows_per_task; row < end; row++) {
        if (clear->job->live > 0 && sg_label(clear->job, row) >= 0) {
            continue;
        }
        const int64_t start = sg_row_offset(gradient, row);
        if (stride == 1) {
            memset(sg_address(gradient, start), 0,
                   (size_t)(columns * sg_dtype_size(gradient->dtype)));
            continue;
        }
        for (int64_t column = 0; column < columns; column++) {
            sg_write_float(gradient, start + column * stride, 0.0);
        }
    }
}

static sg_status clear_rows(const sg_job *job, const sg_tensor *gradient) {
    if (!sg_present(gradient)) {
        return SG_OK;
    }
    const int last = gradient->ndim - 1;
    const clearing clear = {job, gradient, sg_count(gradient, last),
                            sg_ceil_div(SG_MIB, gradient->shape[last])};
    return sg_parallel_for(job->call, sg_ceil_div(clear.rows, clear.rows_per_task), clear_task,
                           &clear);
}

static void advise_if_dense(const sg_tensor *tensor) {
    int64_t reach = 1;
    for (int dim = 0; dim < tensor->ndim; dim++) {
        reach += (tensor->shape[dim] - 1) * sg_max(tensor->strides[dim], 0);
    }
    if (sg_present(tensor) && reach == sg_count(tensor, tensor->ndim)) {
        sg_advise_huge_pages(tensor->data, reach * sg_dtype_size(tensor->dtype));
    }
}

static void prepare(sg_job *job) {
    job->class_total = (double)job->vocab;
    if (job->smooth && sg_present(&job->problem.class_weight)) {
        job->class_total = 0.0;
        for (int64_t entry = 0; entry < job->vocab; entry++) {
            job->class_total += sg_class_weight(job, entry);
        }
    }
    advise_if_dense(&job->gradients.input);
    advise_if_dense(&job->gradients.weight);
    if (job->forward && job->saved != NULL) {
        sg_advise_huge_pages(job->saved, job->saved_size);
    }
}

static sg_status run_engine(sg_job *job) {
    if (job->call->context.backend == SG_BACKEND_REFERENCE) {
        return sg_run_reference(job);
    }
    return sg_present(&job->problem.weight) ? sg_run_linear(job) : sg_run_logits(job);
}

sg_status sg_run_job(sg_job *job) {
    const sg_context *context = &job->call->context;
    if (!context->dry_run) {
        prepare(job);
    }
    SG_TRY(run_engine(job));
    if (context->dry_run || job->live == sg_max(job->tokens, 1)) {
        return SG_OK;
    }
    if (job->live == 0) {
        SG_TRY(clear_rows(job, &job->gradients.weight));
        SG_TRY(clear_rows(job, &job->gradients.bias));
    }
    return clear_rows(job, &job->gradients.input);
}
