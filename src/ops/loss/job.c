#include "ops/loss/job.h"

#include "base/sizes.h"
#include "runtime/parallel.h"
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

double sg_scale_at(const sg_job *job, int64_t position) {
    const sg_tensor *own = &job->problem.token_scale;
    const double factor =
        sg_present(own) ? sg_read_float(own, sg_offset(own, own->ndim, position)) : 1.0;
    return job->problem.logit_scale * factor;
}

sg_rows sg_bias_of(const sg_job *job) {
    const sg_tensor *bias = &job->problem.bias;
    return sg_present(bias) ? sg_rows_of(job->call->kernels, bias, (int)job->problem.round_to)
                            : (sg_rows){0};
}

double sg_precise_logit(const sg_job *job, const sg_rows *input, int64_t row, int64_t entry) {
    const sg_problem *problem = &job->problem;
    const sg_rows weight = sg_rows_of(job->call->kernels, &problem->weight, (int)problem->round_to);
    double product = 0.0;
    for (int64_t column = 0; column < job->hidden; column += SG_ROW_BUFFER) {
        float buffers[2][SG_ROW_BUFFER];
        const int count = (int)sg_min(SG_ROW_BUFFER, job->hidden - column);
        product +=
            job->call->kernels->dot(sg_read_row(input, row, column, count, buffers[0]),
                                    sg_read_row(&weight, entry, column, count, buffers[1]), count);
    }
    if (sg_present(&problem->bias)) {
        product += sg_round_to(problem->round_to,
                               sg_read_float(&problem->bias, entry * problem->bias.strides[0]));
    }
    return product;
}

/* The dtype that holds both the input and the weight exactly, after autocast's rounding. */
static int64_t operand_dtype(const sg_problem *problem) {
    if (problem->round_to != SG_NONE) {
        return problem->round_to;
    }
    return problem->input.dtype == problem->weight.dtype ? problem->input.dtype : SG_FLOAT32;
}

const sg_microkernel *sg_microkernel_of(const sg_job *job) {
    return sg_microkernel_for(job->call->kernels, operand_dtype(&job->problem));
}

/* Clears rows of a gradient: those of ignored tokens, or all. */
typedef struct clearing {
    const sg_job *job;
    const sg_tensor *gradient;
} clearing;

static void clear_task(const void *data, sg_task task) {
    const clearing *clear = data;
    const sg_tensor *gradient = clear->gradient;
    const int64_t columns = gradient->shape[gradient->ndim - 1];
    const int64_t stride = gradient->strides[gradient->ndim - 1];
    for (int64_t row = task.begin; row < task.end; row++) {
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
    const int64_t grain = sg_ceil_div(SG_MIB, gradient->shape[last]);
    return sg_parallel_for(job->call, sg_count(gradient, last), grain, clear_task,
                           &(clearing){job, gradient});
}

/* Asks for huge pages behind a gradient, unless there are gaps between its elements. */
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
    if (job->engine != NULL) {
        return job->engine(job);
    }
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
    SG_TRY(clear_rows(job, &job->gradients.probabilities));
    return clear_rows(job, &job->gradients.input);
}
