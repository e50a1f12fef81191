/* The loss as plain float64 loops, a token at a time. It shares no arithmetic with the kernels. */
#include "ops/loss/reference.h"

#include <math.h>

#include "base/sizes.h"
#include "ops/loss/saved.h"

enum { ENTRIES_PER_POLL = 1024 };

static double read_operand(const sg_job *job, const sg_tensor *tensor, int64_t offset) {
    return sg_round_to(job->problem.round_to, sg_read_float(tensor, offset));
}

static double read_weight(const sg_job *job, int64_t v, int64_t d) {
    const sg_tensor *weight = &job->problem.weight;
    return read_operand(job, weight, v * weight->strides[0] + d * weight->strides[1]);
}

/* The logit before its scale and softcap. */
static double raw_logit(const sg_reference *self, int64_t v) {
    const sg_job *job = self->job;
    const sg_tensor *bias = &job->problem.bias;
    if (!sg_present(&job->problem.weight)) {
        return self->input[v];
    }
    double sum = 0.0;
    for (int64_t d = 0; d < job->hidden; d++) {
        sum += self->input[d] * read_weight(job, v, d);
    }
    return sg_present(bias) ? sum + read_operand(job, bias, v * bias->strides[0]) : sum;
}

sg_status sg_reference_logits(const sg_reference *self, sg_token token) {
    const sg_job *job = self->job;
    const sg_problem *problem = &job->problem;
    const sg_tensor *input = &problem->input;
    const double scale = sg_scale_at(job, token.position);
    const int64_t row = sg_row_offset(input, token.position);
    for (int64_t d = 0; d < job->hidden; d++) {
        self->input[d] = read_operand(job, input, row + d * input->strides[input->ndim - 1]);
    }
    for (int64_t v = 0; v < job->vocab; v++) {
        if (v % ENTRIES_PER_POLL == 0 && sg_poll_cancel(job->call)) {
            return SG_ERROR_CANCELLED;
        }
        self->logprob[v] = scale * raw_logit(self, v);
        self->gradient[v] = scale;
        if (problem->softcap != 0) {
            const double x = self->logprob[v] / problem->softcap;
            self->logprob[v] = problem->softcap * tanh(x);
            self->gradient[v] /= cosh(x) * cosh(x);
        }
    }
    return SG_OK;
}

sg_terms sg_reference_log_softmax(const sg_reference *self, sg_token token, int64_t *argmax) {
    const sg_job *job = self->job;
    double *z = self->logprob;
    int64_t top = 0;
    for (int64_t v = 1; v < job->vocab; v++) {
        top = z[v] > z[top] ? v : top;
    }
    const double max = z[top];
    double rest = 0.0;
    for (int64_t v = 0; v < job->vocab; v++) {
        rest += v == top ? expm1(z[v] - max) : exp(z[v] - max);
    }
    sg_terms stats = {.logsumexp = max + log1p(rest)};
    for (int64_t v = 0; v < job->vocab; v++) {
        z[v] = (z[v] - max) - log1p(rest);
        stats.smooth -= sg_class_weight(job, v) * z[v];
        stats.entropy -= z[v] == -INFINITY ? 0.0 : exp(z[v]) * z[v];
    }
    stats.nll = 0.0 - z[token.label];
    *argmax = top;
    return stats;
}

static void differentiate(const sg_reference *self, sg_token token, const sg_terms *stats) {
    const sg_job *job = self->job;
    const sg_terms given = job->coefficients(job, token, stats->logsumexp);
    for (int64_t v = 0; v < job->vocab; v++) {
        const double logprob = self->logprob[v];
        const double p = exp(logprob);
        double gradient = given.nll * (v == token.label ? expm1(logprob) : p) + given.logsumexp * p;
        if (job->smooth) {
            gradient += given.smooth * (job->class_total * p - sg_class_weight(job, v));
        }
        if (job->entropy && p != 0) {
            gradient -= given.entropy * p * (logprob + stats->entropy);
        }
        self->gradient[v] *= gradient;
    }
}

/* Writes the last dimension of a tensor, starting at `offset`. */
static void write_row(const sg_tensor *tensor, int64_t offset, const double *values) {
    const int last = tensor->ndim - 1;
    for (int64_t index = 0; sg_present(tensor) && index < tensor->shape[last]; index++) {
        sg_write_float(tensor, offset + index * tensor->strides[last], values[index]);
    }
}

sg_status sg_reference_propagate(const sg_reference *self, sg_token token) {
    const sg_job *job = self->job;
    const bool weight = sg_present(&job->gradients.weight);
    const sg_tensor *input = &job->gradients.input;
    if (!sg_present(&job->problem.weight)) {
        write_row(input, sg_row_offset(input, token.position), self->gradient);
        return SG_OK;
    }
    memset(self->input_sums, 0, sizeof(double) * (size_t)job->hidden);
    for (int64_t v = 0; v < job->vocab; v++) {
        if (v % ENTRIES_PER_POLL == 0 && sg_poll_cancel(job->call)) {
            return SG_ERROR_CANCELLED;
        }
        self->bias_sums[v] += self->gradient[v];
        for (int64_t d = 0; d < job->hidden; d++) {
            self->input_sums[d] += self->gradient[v] * read_weight(job, v, d);
            if (weight) {
                self->weight_sums[v * job->hidden + d] += self->gradient[v] * self->input[d];
            }
        }
    }
    write_row(input, sg_row_offset(input, token.position), self->input_sums);
    return SG_OK;
}

static int64_t weight_sum_count(const sg_job *job) {
    return sg_present(&job->gradients.weight) ? sg_mul(job->vocab, job->hidden) : 0;
}

void sg_clear_reference(const sg_reference *self) {
    memset(self->weight_sums, 0, sizeof(double) * (size_t)weight_sum_count(self->job));
    memset(self->bias_sums, 0, sizeof(double) * (size_t)self->job->vocab);
}

void sg_write_reference_head(const sg_reference *self) {
    const sg_job *job = self->job;
    const sg_tensor *weight = &job->gradients.weight;
    for (int64_t v = 0; sg_present(weight) && v < job->vocab; v++) {
        write_row(weight, v * weight->strides[0], self->weight_sums + v * job->hidden);
    }
    write_row(&job->gradients.bias, 0, self->bias_sums);
}

static sg_status run(void *data) {
    const sg_reference *self = data;
    const sg_job *job = self->job;
    sg_start_saved(job);
    sg_clear_reference(self);
    sg_token token = {-1, -1};
    for (int64_t index = 0; index < job->live; index++) {
        token = sg_next_token(job, token.position + 1);
        SG_TRY(sg_reference_logits(self, token));
        int64_t argmax;
        const sg_terms stats = sg_reference_log_softmax(self, token, &argmax);
        if (job->forward) {
            job->report(job, token, &stats, argmax);
        }
        if (job->backward) {
            differentiate(self, token, &stats);
            SG_TRY(sg_reference_propagate(self, token));
        }
    }
    sg_write_reference_head(self);
    return SG_OK;
}

void sg_lay_out_reference(void *data, sg_workspace *workspace) {
    sg_reference *self = data;
    const sg_job *job = self->job;
    self->input = sg_workspace_take(workspace, job->hidden, sizeof(double));
    self->logprob = sg_workspace_take(workspace, job->vocab, sizeof(double));
    self->gradient = sg_workspace_take(workspace, job->vocab, sizeof(double));
    self->input_sums = sg_workspace_take(workspace, job->hidden, sizeof(double));
    self->weight_sums = sg_workspace_take(workspace, weight_sum_count(job), sizeof(double));
    self->bias_sums = sg_workspace_take(workspace, job->vocab, sizeof(double));
}

sg_status sg_run_reference(sg_job *job) {
    sg_reference self = {.job = job};
    return sg_with_workspace(job->call, sg_lay_out_reference, run, &self);
}
