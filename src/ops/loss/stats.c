/* sg_forward, sg_backward and sg_forward_backward: jobs whose objective is the caller's arrays. */
#include "ops/loss/saved.h"

static const uint64_t SAVED_MAGIC = 0x3164657661736773U; /* "sgsaved1" */

_Static_assert(sizeof(sg_record) == SG_SAVED_LEAST(1) - SG_SAVED_LEAST(0), "one record a token");

typedef struct request {
    sg_call call;
    sg_job job;
    sg_token_stats stats;
    sg_coefficients coefficients;
} request;

static void put(double *array, int64_t position, double value) {
    if (array != NULL) {
        array[position] = value;
    }
}

static double get(const double *array, int64_t position) {
    return array != NULL ? array[position] : 0.0;
}

static void report(const sg_job *job, sg_token token, const sg_terms *values, int64_t argmax) {
    const sg_token_stats *stats = &((const request *)job->objective)->stats;
    put(stats->nll, token.position, values->nll);
    put(stats->smooth, token.position, values->smooth);
    put(stats->logsumexp, token.position, values->logsumexp);
    put(stats->entropy, token.position, values->entropy);
    if (stats->argmax != NULL) {
        stats->argmax[token.position] = argmax;
    }
}

static sg_terms coefficients(const sg_job *job, sg_token token, double logsumexp) {
    const sg_coefficients *given = &((const request *)job->objective)->coefficients;
    const double squared = get(given->logsumexp_squared, token.position);
    return (sg_terms){
        .nll = get(given->nll, token.position),
        .smooth = get(given->smooth, token.position),
        .logsumexp = get(given->logsumexp, token.position) + 2.0 * squared * logsumexp,
        .entropy = get(given->entropy, token.position),
    };
}

static sg_status want_stats(sg_job *job, const sg_token_stats *stats) {
    sg_token_stats *own = &((request *)job->objective)->stats;
    SG_TRY(sg_read_struct(job->call, "token_stats", stats, own, sizeof *own));
    sg_buffers *buffers = &job->call->buffers;
    sg_add_output(buffers, "token_stats.nll", own->nll, job->tokens, sizeof(double));
    sg_add_output(buffers, "token_stats.smooth", own->smooth, job->tokens, sizeof(double));
    sg_add_output(buffers, "token_stats.logsumexp", own->logsumexp, job->tokens, sizeof(double));
    sg_add_output(buffers, "token_stats.entropy", own->entropy, job->tokens, sizeof(double));
    sg_add_output(buffers, "token_stats.argmax", own->argmax, job->tokens, sizeof(int64_t));
    job->forward = true;
    job->smooth |= own->smooth != NULL;
    job->entropy |= own->entropy != NULL;
    job->argmax = own->argmax != NULL;
    return SG_OK;
}

static sg_status want_gradients(sg_job *job, const sg_coefficients *given) {
    sg_coefficients *own = &((request *)job->objective)->coefficients;
    SG_TRY(sg_read_struct(job->call, "coefficients", given, own, sizeof *own));
    sg_buffers *buffers = &job->call->buffers;
    sg_add_input(buffers, "coefficients.nll", own->nll, job->tokens, sizeof(double));
    sg_add_input(buffers, "coefficients.smooth", own->smooth, job->tokens, sizeof(double));
    sg_add_input(buffers, "coefficients.logsumexp", own->logsumexp, job->tokens, sizeof(double));
    sg_add_input(buffers, "coefficients.logsumexp_squared", own->logsumexp_squared, job->tokens,
                 sizeof(double));
    sg_add_input(buffers, "coefficients.entropy", own->entropy, job->tokens, sizeof(double));
    job->smooth |= own->smooth != NULL;
    job->entropy |= own->entropy != NULL;
    return SG_OK;
}

static sg_status check_saved(const sg_job *job) {
    const sg_saved_problem expected = sg_describe_job(job, NULL, SAVED_MAGIC);
    SG_TRY(sg_check_saved(job, &expected, "sg_forward"));
    if (job->entropy && !job->saved->has_entropy) {
        return SG_FAIL(job->call, SG_ERROR_VALUE,
                       "coefficients.entropy is set, but sg_forward was not asked for the entropy. "
                       "Set token_stats.entropy there.");
    }
    return SG_OK;
}

static sg_status start(request *self, sg_context *context, const sg_problem *problem,
                       const sg_gradients *gradients) {
    SG_TRY(sg_start_job(&self->job, &self->call, context, problem, gradients));
    self->job.objective = self;
    self->job.report = report;
    self->job.coefficients = coefficients;
    return SG_OK;
}

static sg_status run_forward(sg_job *job) {
    const sg_status status = sg_run_job(job);
    if (status != SG_OK || job->call->context.dry_run) {
        return status;
    }
    const sg_terms zeros = {0};
    for (int64_t position = 0; position < job->tokens; position++) {
        if (sg_label(job, position) < 0) {
            report(job, (sg_token){position, -1}, &zeros, -1);
        }
    }
    if (job->saved != NULL) {
        const sg_saved_problem problem = sg_describe_job(job, NULL, SAVED_MAGIC);
        sg_finish_saved(job, &problem);
    }
    return SG_OK;
}

static sg_status forward(sg_job *job, const sg_token_stats *stats, void *saved,
                         int64_t saved_size) {
    SG_TRY(want_stats(job, stats));
    if (saved != NULL) {
        SG_TRY(sg_attach_saved(job, saved, saved_size, SG_SAVED_LEAST(job->tokens)));
    }
    return run_forward(job);
}

static sg_status backward(sg_job *job, const void *saved, int64_t saved_size,
                          const sg_coefficients *given) {
    SG_TRY(want_gradients(job, given));
    if (saved != NULL || !job->call->context.dry_run) {
        SG_TRY(sg_attach_saved(job, saved, saved_size, SG_SAVED_LEAST(job->tokens)));
    }
    if (!job->call->context.dry_run) {
        SG_TRY(check_saved(job));
    }
    return job->backward ? sg_run_job(job) : SG_OK;
}

static sg_status forward_backward(sg_job *job, const sg_token_stats *stats,
                                  const sg_coefficients *given) {
    SG_TRY(want_stats(job, stats));
    SG_TRY(want_gradients(job, given));
    return run_forward(job);
}

sg_status sg_forward(const sg_problem *problem, const sg_token_stats *stats, void *saved,
                     int64_t saved_size, sg_context *context) {
    request self = {0};
    const sg_status status = start(&self, context, problem, NULL);
    return sg_call_end(&self.call,
                       status == SG_OK ? forward(&self.job, stats, saved, saved_size) : status);
}

sg_status sg_backward(const sg_problem *problem, const void *saved, int64_t saved_size,
                      const sg_coefficients *given, const sg_gradients *gradients,
                      sg_context *context) {
    request self = {0};
    const sg_status status = start(&self, context, problem, gradients);
    return sg_call_end(&self.call,
                       status == SG_OK ? backward(&self.job, saved, saved_size, given) : status);
}

sg_status sg_forward_backward(const sg_problem *problem, const sg_token_stats *stats,
                              const sg_coefficients *given, const sg_gradients *gradients,
                              sg_context *context) {
    request self = {0};
    const sg_status status = start(&self, context, problem, gradients);
    return sg_call_end(&self.call,
                       status == SG_OK ? forward_backward(&self.job, stats, given) : status);
}
