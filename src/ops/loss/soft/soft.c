/* sg_soft_forward, sg_soft_backward and sg_soft_forward_backward: their checks and their outputs.
 */
#include <float.h>

#include "base/sizes.h"
#include "ops/loss/saved.h"
#include "ops/loss/soft/job.h"
#include "runtime/fingerprint.h"

static const uint64_t SAVED_MAGIC = 0x3174666f736773U; /* "sgsoft1" */

typedef struct request {
    sg_call call;
    sg_soft_job job;
} request;

static void put(double *array, int64_t position, double value) {
    if (array != NULL) {
        array[position] = value;
    }
}

void sg_report_soft_values(const sg_soft_job *job, int64_t position, const sg_soft_values *values) {
    const sg_soft_stats *stats = &job->stats;
    put(stats->loss, position, values->loss);
    put(stats->entropy, position, values->entropy);
    put(stats->mean_logit, position, values->mean_logit);
    put(stats->log_sum_squares, position, values->log_sum_squares);
    if (stats->argmax != NULL) {
        stats->argmax[position] = values->argmax;
    }
}

static void report_ignored(const sg_soft_job *job, int64_t position) {
    const sg_soft_stats *stats = &job->stats;
    sg_report_soft_values(job, position, &(sg_soft_values){.argmax = -1});
    for (int64_t index = 0; index < job->target.id_count; index++) {
        put(stats->logprobs, position * job->target.id_count + index, 0.0);
    }
    for (int64_t index = position * stats->top_k; index < (position + 1) * stats->top_k; index++) {
        stats->top_logprobs[index] = 0.0;
        stats->top_ids[index] = -1;
    }
}

/* ---- Checks ---------------------------------------------------------------------------------- */

/* A target that makes every position of `input` live. */
static sg_tensor all_live(const sg_tensor *input) {
    static const int32_t ZERO = 0;
    sg_tensor target = {
        (void *)&ZERO, SG_INT32, (int32_t)sg_clamp(input->ndim, 1, SG_MAX_DIMS) - 1, {0}, {0}};
    memcpy(target.shape, input->shape, sizeof target.shape);
    return target;
}

static sg_status check_teacher(sg_soft_job *job) {
    const sg_job *student = &job->student;
    sg_call *call = student->call;
    sg_job *teacher = &job->teacher;
    const sg_soft_target *target = &job->target;
    teacher->call = call;
    SG_TRY(sg_read_problem(teacher, "problem", target->teacher));
    teacher->problem.target = student->problem.target;
    teacher->problem.ignore_index = student->problem.ignore_index;
    teacher->problem.shift = 0;
    call->buffers.owner = "the teacher's ";
    const sg_status status = sg_check_job(teacher, NULL);
    call->buffers.owner = NULL;
    if (status != SG_OK) {
        char reason[sizeof call->context.message];
        memcpy(reason, call->context.message, sizeof reason);
        return SG_FAIL(call, status, "In the teacher: %.230s", reason);
    }
    if (!sg_present(&teacher->problem.weight) || !sg_present(&student->problem.weight)) {
        return SG_FAIL(call, SG_ERROR_VALUE, "A student and its teacher must both have a weight.");
    }
    if (teacher->vocab != student->vocab) {
        return SG_FAIL(call, SG_ERROR_VALUE,
                       "The teacher's vocabulary has %lld entries, but the student's has %lld. "
                       "If one head is only padded, leave out its extra rows.",
                       (long long)teacher->vocab, (long long)student->vocab);
    }
    if (target->divergence < SG_DIVERGENCE_KL || target->divergence > SG_DIVERGENCE_JSD) {
        return SG_FAIL(call, SG_ERROR_VALUE, "divergence is %lld, but must be an sg_divergence.",
                       (long long)target->divergence);
    }
    if (target->divergence == SG_DIVERGENCE_JSD &&
        !(target->beta >= 1e-12 && target->beta <= 1 - 1e-12)) {
        return SG_FAIL(call, SG_ERROR_VALUE,
                       "beta is %g, but must lie between 0 and 1. For the two ends, use "
                       "SG_DIVERGENCE_KL and SG_DIVERGENCE_REVERSE_KL.",
                       target->beta);
    }
    return SG_OK;
}

static sg_status check_ids(const sg_soft_job *job) {
    const sg_job *student = &job->student;
    const int64_t count = job->target.id_count;
    if (count < 0 || count > SG_MAX_SIZE ||
        (count > 0 && student->tokens > 0 && job->target.ids == NULL)) {
        return SG_FAIL(student->call, SG_ERROR_VALUE,
                       "id_count is %lld, but must be 0 to SG_MAX_SIZE, and 0 without ids.",
                       (long long)count);
    }
    sg_add_input(&student->call->buffers, "ids", job->target.ids, student->tokens * count,
                 sizeof(int64_t));
    const int64_t tokens = student->call->context.dry_run || count == 0 ? 0 : student->tokens;
    for (int64_t position = 0; position < tokens; position++) {
        const int64_t live_count = sg_label(student, position) >= 0 ? count : 0;
        for (int64_t index = 0; index < live_count; index++) {
            const int64_t id = job->target.ids[position * count + index];
            if (id < -1 || id >= student->vocab) {
                return SG_FAIL(student->call, SG_ERROR_LABEL,
                               "ids[%lld, %lld] is %lld, but the vocabulary has %lld entries (0 to "
                               "%lld). Resize the head, or mark the id with -1.",
                               (long long)position, (long long)index, (long long)id,
                               (long long)student->vocab, (long long)student->vocab - 1);
            }
        }
    }
    return SG_OK;
}

static sg_status check_target(sg_soft_job *job) {
    const sg_job *student = &job->student;
    sg_call *call = student->call;
    const sg_soft_target *target = &job->target;
    job->has_teacher = target->teacher != NULL;
    if ((target->id_count != 0) + sg_present(&target->probabilities) + job->has_teacher > 1) {
        return SG_FAIL(call, SG_ERROR_VALUE, "Set only one of ids, probabilities and teacher.");
    }
    if (student->problem.shift != 0) {
        return SG_FAIL(call, SG_ERROR_VALUE,
                       "shift is %lld, but soft targets take none. Pass shifted views instead.",
                       (long long)student->problem.shift);
    }
    if (!(target->label_smoothing >= 0 && target->label_smoothing <= 1) ||
        !(target->z_loss >= 0 && target->z_loss <= FLT_MAX)) {
        return SG_FAIL(call, SG_ERROR_VALUE,
                       "label_smoothing is %g and z_loss is %g, but they must be 0 to 1, and "
                       "finite and 0 or more.",
                       target->label_smoothing, target->z_loss);
    }
    if (!sg_present(&target->probabilities) &&
        (target->label_smoothing != 0 || sg_present(&student->problem.class_weight))) {
        return SG_FAIL(call, SG_ERROR_VALUE,
                       "label_smoothing or class_weight is set, but they need probabilities.");
    }
    SG_TRY(check_ids(job));
    return job->has_teacher ? check_teacher(job) : SG_OK;
}

static sg_status start(request *self, sg_context *context, const sg_problem *problem,
                       const sg_soft_target *target, const sg_gradients *gradients) {
    sg_call *call = &self->call;
    sg_soft_job *job = &self->job;
    sg_job *student = &job->student;
    SG_TRY(sg_call_begin(call, context));
    student->call = call;
    SG_TRY(sg_read_problem(student, "problem", problem));
    SG_TRY(sg_read_struct(call, "soft_target", target, &job->target, sizeof job->target));
    if (!sg_present(&student->problem.target)) {
        student->problem.target = all_live(&student->problem.input);
        student->problem.ignore_index = -1;
    }
    student->objective = job;
    student->probabilities = job->target.probabilities;
    const bool is_reference = call->context.backend == SG_BACKEND_REFERENCE;
    student->engine = is_reference ? sg_run_soft_reference : sg_run_soft_native;
    SG_TRY(sg_check_job(student, gradients));
    if (student->gradients.probabilities.dtype == SG_FLOAT64 && !is_reference) {
        return SG_FAIL(call, SG_ERROR_DTYPE,
                       "gradients.probabilities is float64, which the native backend does not "
                       "write. Make it SG_FLOAT32.");
    }
    return check_target(job);
}

static void add_stats(const sg_soft_job *job) {
    const sg_soft_stats *stats = &job->stats;
    sg_buffers *buffers = &job->student.call->buffers;
    const int64_t tokens = job->student.tokens;
    const int64_t ids = tokens * job->target.id_count;
    const int64_t top = tokens * stats->top_k;
    sg_add_output(buffers, "soft_stats.loss", stats->loss, tokens, sizeof(double));
    sg_add_output(buffers, "soft_stats.entropy", stats->entropy, tokens, sizeof(double));
    sg_add_output(buffers, "soft_stats.mean_logit", stats->mean_logit, tokens, sizeof(double));
    sg_add_output(buffers, "soft_stats.log_sum_squares", stats->log_sum_squares, tokens,
                  sizeof(double));
    sg_add_output(buffers, "soft_stats.argmax", stats->argmax, tokens, sizeof(int64_t));
    sg_add_output(buffers, "soft_stats.logprobs", stats->logprobs, ids, sizeof(double));
    sg_add_output(buffers, "soft_stats.top_ids", stats->top_ids, top, sizeof(int64_t));
    sg_add_output(buffers, "soft_stats.top_logprobs", stats->top_logprobs, top, sizeof(double));
}

static sg_status want_stats(sg_soft_job *job, const sg_soft_stats *given) {
    sg_job *student = &job->student;
    const sg_soft_stats *stats = &job->stats;
    SG_TRY(sg_read_struct(student->call, "soft_stats", given, &job->stats, sizeof job->stats));
    const bool has_room =
        student->tokens == 0 || (stats->top_ids != NULL && stats->top_logprobs != NULL);
    if (stats->top_k < 0 || stats->top_k > student->vocab || (stats->top_k > 0 && !has_room)) {
        return SG_FAIL(
            student->call, SG_ERROR_VALUE,
            "top_k is %lld, but must be 0 to the vocabulary's %lld entries, and 0 unless "
            "top_ids and top_logprobs are set.",
            (long long)stats->top_k, (long long)student->vocab);
    }
    add_stats(job);
    student->forward = true;
    return SG_OK;
}

static sg_status want_gradients(sg_soft_job *job, const sg_soft_coefficients *given) {
    sg_call *call = job->student.call;
    sg_soft_coefficients *own = &job->coefficients;
    const int64_t tokens = job->student.tokens;
    SG_TRY(sg_read_struct(call, "soft_coefficients", given, own, sizeof *own));
    sg_add_input(&call->buffers, "soft_coefficients.loss", own->loss, tokens, sizeof(double));
    sg_add_input(&call->buffers, "soft_coefficients.entropy", own->entropy, tokens, sizeof(double));
    sg_add_input(&call->buffers, "soft_coefficients.logprobs", own->logprobs,
                 tokens * job->target.id_count, sizeof(double));
    return SG_OK;
}

/* ---- The three functions --------------------------------------------------------------------- */

/* The ids are no part of it, because backward takes those that top_k has found. */
static sg_saved_problem describe(const sg_soft_job *job) {
    const sg_soft_target *target = &job->target;
    const sg_job *teacher = job->has_teacher ? &job->teacher : NULL;
    const bool has_beta = job->has_teacher && target->divergence == SG_DIVERGENCE_JSD;
    const uint64_t kind =
        job->has_teacher ? 2 + (uint64_t)target->divergence : sg_present(&target->probabilities);
    sg_saved_problem problem = sg_describe_job(&job->student, teacher, SAVED_MAGIC);
    problem.options = sg_hash_word(problem.options, kind);
    problem.options = sg_hash_number(problem.options, has_beta ? target->beta : 0.0);
    problem.options = sg_hash_number(problem.options, target->label_smoothing);
    problem.options = sg_hash_number(problem.options, target->z_loss);
    return problem;
}

static sg_status run_forward(sg_soft_job *job) {
    sg_job *student = &job->student;
    const sg_status status = sg_run_job(student);
    if (status != SG_OK || student->call->context.dry_run) {
        return status;
    }
    for (int64_t position = 0; position < student->tokens; position++) {
        if (sg_label(student, position) < 0) {
            report_ignored(job, position);
        }
    }
    if (student->saved != NULL) {
        const sg_saved_problem problem = describe(job);
        sg_finish_saved(student, &problem);
    }
    return SG_OK;
}

static sg_status forward(sg_soft_job *job, const sg_soft_stats *stats, void *saved, int64_t size) {
    SG_TRY(want_stats(job, stats));
    if (saved != NULL) {
        SG_TRY(
            sg_attach_saved(&job->student, saved, size, SG_SOFT_SAVED_LEAST(job->student.tokens)));
    }
    return run_forward(job);
}

static sg_status backward(sg_soft_job *job, const void *saved, int64_t size,
                          const sg_soft_coefficients *given) {
    sg_job *student = &job->student;
    const bool dry_run = student->call->context.dry_run;
    SG_TRY(want_gradients(job, given));
    if (saved != NULL || !dry_run) {
        SG_TRY(sg_attach_saved(student, saved, size, SG_SOFT_SAVED_LEAST(student->tokens)));
    }
    if (!dry_run) {
        const sg_saved_problem expected = describe(job);
        SG_TRY(sg_check_saved(student, &expected, "sg_soft_forward"));
    }
    return student->backward ? sg_run_job(student) : SG_OK;
}

static sg_status forward_backward(sg_soft_job *job, const sg_soft_stats *stats,
                                  const sg_soft_coefficients *given) {
    SG_TRY(want_stats(job, stats));
    SG_TRY(want_gradients(job, given));
    return run_forward(job);
}

sg_status sg_soft_forward(const sg_problem *problem, const sg_soft_target *target,
                          const sg_soft_stats *stats, void *saved, int64_t saved_size,
                          sg_context *context) {
    request self = {0};
    const sg_status status = start(&self, context, problem, target, NULL);
    return sg_call_end(&self.call,
                       status == SG_OK ? forward(&self.job, stats, saved, saved_size) : status);
}

sg_status sg_soft_backward(const sg_problem *problem, const sg_soft_target *target,
                           const void *saved, int64_t saved_size, const sg_soft_coefficients *given,
                           const sg_gradients *gradients, sg_context *context) {
    request self = {0};
    const sg_status status = start(&self, context, problem, target, gradients);
    return sg_call_end(&self.call,
                       status == SG_OK ? backward(&self.job, saved, saved_size, given) : status);
}

sg_status sg_soft_forward_backward(const sg_problem *problem, const sg_soft_target *target,
                                   const sg_soft_stats *stats, const sg_soft_coefficients *given,
                                   const sg_gradients *gradients, sg_context *context) {
    request self = {0};
    const sg_status status = start(&self, context, problem, target, gradients);
    return sg_call_end(&self.call,
                       status == SG_OK ? forward_backward(&self.job, stats, given) : status);
}
