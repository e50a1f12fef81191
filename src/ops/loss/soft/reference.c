/* Soft targets as plain float64 loops, a token at a time. It shares no arithmetic with the kernels.
 */
#include "ops/loss/reference.h"

#include <math.h>

#include "ops/loss/saved.h"
#include "ops/loss/soft/job.h"

typedef struct engine {
    const sg_soft_job *job;
    sg_reference student;
    sg_reference teacher;
    double *of_logprob; /* [V]: the gradient with respect to each of a token's log-probabilities */
} engine;

/* 0 * log(0) is 0. A probability that has only underflowed still makes an infinite term. */
static double times(double log_probability, double log) {
    if (log_probability == -INFINITY) {
        return 0.0;
    }
    return isinf(log) ? log : exp(log_probability) * log;
}

static int64_t probability_offset(const sg_tensor *tensor, sg_token token, int64_t v) {
    return sg_row_offset(tensor, token.position) + v * tensor->strides[tensor->ndim - 1];
}

/* Entry v's term of the loss. `slope` receives its derivative with respect to log p[v], less any
 * multiple of p[v], which cancels in the softmax. */
static double loss_term(const engine *self, sg_token token, int64_t v, double *slope) {
    const sg_soft_job *job = self->job;
    const sg_soft_target *target = &job->target;
    const double s = self->student.logprob[v];
    *slope = 0.0;
    if (sg_present(&target->probabilities)) {
        const double given = sg_read_float(&target->probabilities,
                                           probability_offset(&target->probabilities, token, v));
        const double smoothing = target->label_smoothing;
        *slope = -sg_class_weight(&job->student, v) *
                 ((1 - smoothing) * given + smoothing / (double)job->student.vocab);
        return *slope == 0 ? 0.0 : *slope * s;
    }
    if (!job->has_teacher) {
        return 0.0;
    }
    const double t = self->teacher.logprob[v];
    if (target->divergence == SG_DIVERGENCE_KL) {
        *slope = exp(s) - exp(t);
        return times(t, t - s);
    }
    if (target->divergence == SG_DIVERGENCE_REVERSE_KL) {
        return *slope = times(s, s - t);
    }
    const double larger = s > t ? s : t;
    const double mixed = target->beta * exp(t - larger) + (1 - target->beta) * exp(s - larger);
    *slope = (1 - target->beta) * times(s, (s - larger) - log(mixed));
    return *slope + target->beta * times(t, (t - larger) - log(mixed));
}

static void report_ids(const engine *self, sg_token token) {
    const sg_soft_job *job = self->job;
    const double *logprob = self->student.logprob;
    const int64_t count = job->stats.logprobs != NULL ? job->target.id_count : 0;
    for (int64_t index = token.position * count; index < (token.position + 1) * count; index++) {
        const int64_t id = job->target.ids[index];
        job->stats.logprobs[index] = id >= 0 ? logprob[id] : 0.0;
    }
    if (job->stats.top_k > 0) {
        sg_top_k top = sg_start_top_k(job, token.position);
        for (int64_t v = 0; v < job->student.vocab; v++) {
            sg_offer(&top, logprob[v], v);
        }
        sg_finish_top_k(&top);
    }
}

static void differentiate(const engine *self, sg_token token, const sg_terms *softmax) {
    const sg_soft_job *job = self->job;
    const sg_tensor *of_target = &job->student.gradients.probabilities;
    const double *logprob = self->student.logprob;
    const double of_loss = sg_coefficient(job->coefficients.loss, token.position);
    const double of_entropy = sg_coefficient(job->coefficients.entropy, token.position);
    for (int64_t v = 0; v < job->student.vocab; v++) {
        self->of_logprob[v] =
            of_loss * self->of_logprob[v] - of_entropy * times(logprob[v], logprob[v]);
        if (sg_present(of_target)) {
            const double share =
                (1 - job->target.label_smoothing) * sg_class_weight(&job->student, v);
            sg_write_float(of_target, probability_offset(of_target, token, v),
                           -of_loss * share * logprob[v]);
        }
    }
    const int64_t count = job->target.id_count;
    for (int64_t index = token.position * count; index < (token.position + 1) * count; index++) {
        if (job->target.ids[index] >= 0) {
            self->of_logprob[job->target.ids[index]] +=
                sg_coefficient(job->coefficients.logprobs, index);
        }
    }
    double of_softmax = 2 * job->target.z_loss * of_loss * softmax->logsumexp;
    for (int64_t v = 0; v < job->student.vocab; v++) {
        of_softmax -= self->of_logprob[v];
    }
    for (int64_t v = 0; v < job->student.vocab; v++) {
        self->student.gradient[v] *= self->of_logprob[v] + of_softmax * exp(logprob[v]);
    }
}

static sg_status run_token(const engine *self, sg_token token) {
    const sg_soft_job *job = self->job;
    const int64_t vocab = job->student.vocab;
    sg_soft_values values = {0};
    if (job->has_teacher) {
        SG_TRY(sg_reference_logits(&self->teacher, token));
        sg_reference_log_softmax(&self->teacher, token, &values.argmax);
    }
    SG_TRY(sg_reference_logits(&self->student, token));
    const sg_terms softmax = sg_reference_log_softmax(&self->student, token, &values.argmax);
    double squares = 0.0;
    for (int64_t v = 0; v < vocab; v++) {
        values.loss += loss_term(self, token, v, &self->of_logprob[v]);
        values.mean_logit += (self->student.logprob[v] + softmax.logsumexp) / (double)vocab;
        squares += exp(2 * self->student.logprob[v]);
    }
    values.loss += job->target.z_loss * softmax.logsumexp * softmax.logsumexp;
    values.entropy = softmax.entropy;
    values.log_sum_squares = log(squares);
    if (job->student.forward) {
        sg_report_soft_values(job, token.position, &values);
        report_ids(self, token);
    }
    if (!job->student.backward) {
        return SG_OK;
    }
    differentiate(self, token, &softmax);
    return sg_reference_propagate(&self->student, token);
}

static sg_status run(void *data) {
    const engine *self = data;
    const sg_job *student = &self->job->student;
    sg_start_saved(student);
    sg_clear_reference(&self->student);
    sg_token token = {-1, -1};
    for (int64_t index = 0; index < student->live; index++) {
        token = sg_next_token(student, token.position + 1);
        SG_TRY(run_token(self, token));
    }
    sg_write_reference_head(&self->student);
    return SG_OK;
}

static void lay_out(void *data, sg_workspace *workspace) {
    engine *self = data;
    sg_lay_out_reference(&self->student, workspace);
    sg_lay_out_reference(&self->teacher, workspace);
    self->of_logprob = sg_workspace_take(workspace, self->job->student.vocab, sizeof(double));
}

sg_status sg_run_soft_reference(sg_job *student) {
    const sg_soft_job *job = student->objective;
    engine self = {.job = job, .student.job = student, .teacher.job = &job->teacher};
    return sg_with_workspace(student->call, lay_out, run, &self);
}
