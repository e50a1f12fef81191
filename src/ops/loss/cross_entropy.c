/* The loss in one call: a job whose objective is the weighted, smoothed cross-entropy. */
#include <math.h>

#include "ops/loss/job.h"

static double token_weight(const sg_job *job, int64_t position) {
    const sg_tensor *weight = &((const sg_loss *)job->objective)->token_weight;
    if (!sg_present(weight)) {
        return 1.0;
    }
    return sg_read_float(weight, sg_offset(weight, weight->ndim, sg_shifted(job, position)));
}

static void report(const sg_job *job, sg_token token, const sg_terms *stats, int64_t argmax) {
    (void)argmax;
    sg_loss *loss = job->objective;
    double value = (1.0 - loss->label_smoothing) * sg_class_weight(job, token.label) * stats->nll;
    if (loss->label_smoothing != 0) {
        value += loss->label_smoothing / (double)job->vocab * stats->smooth;
    }
    if (loss->z_loss != 0) {
        value += loss->z_loss * stats->logsumexp * stats->logsumexp;
    }
    value *= token_weight(job, token.position);
    if (loss->token_loss != NULL) {
        loss->token_loss[token.position] = value;
    }
    loss->value += value;
}

static sg_terms coefficients(const sg_job *job, sg_token token, double logsumexp) {
    const sg_loss *loss = job->objective;
    double factor = loss->upstream * token_weight(job, token.position) / loss->denominator;
    if (loss->token_upstream != NULL) {
        factor *= loss->token_upstream[token.position];
    }
    return (sg_terms){
        .nll = factor * (1.0 - loss->label_smoothing) * sg_class_weight(job, token.label),
        .smooth = factor * loss->label_smoothing / (double)job->vocab,
        .logsumexp = factor * 2.0 * loss->z_loss * logsumexp,
    };
}

static sg_status check_reduction(sg_call *call, const sg_loss *loss) {
    if (loss->reduction < SG_REDUCTION_MEAN || loss->reduction > SG_REDUCTION_NONE) {
        return SG_FAIL(call, SG_ERROR_VALUE, "reduction is %lld, which is no sg_reduction.",
                       (long long)loss->reduction);
    }
    if (loss->divisor != NULL && loss->reduction != SG_REDUCTION_MEAN) {
        return SG_FAIL(call, SG_ERROR_VALUE, "divisor is for SG_REDUCTION_MEAN only.");
    }
    if (loss->divisor != NULL && !isfinite(*loss->divisor)) {
        return SG_FAIL(call, SG_ERROR_VALUE, "divisor is %g, but must be finite.", *loss->divisor);
    }
    if (loss->token_upstream != NULL && loss->reduction != SG_REDUCTION_NONE) {
        return SG_FAIL(call, SG_ERROR_VALUE, "token_upstream is for SG_REDUCTION_NONE only.");
    }
    if (loss->token_loss == NULL && loss->reduction == SG_REDUCTION_NONE) {
        return SG_FAIL(call, SG_ERROR_VALUE,
                       "token_loss is NULL, but SG_REDUCTION_NONE puts its result there.");
    }
    return SG_OK;
}

static sg_status check_loss(const sg_job *job, const sg_loss *loss) {
    sg_call *call = job->call;
    if (!(loss->label_smoothing >= 0 && loss->label_smoothing <= 1)) {
        return SG_FAIL(call, SG_ERROR_VALUE, "label_smoothing is %g, but must be 0 to 1.",
                       loss->label_smoothing);
    }
    if (!isfinite(loss->z_loss) || loss->z_loss < 0) {
        return SG_FAIL(call, SG_ERROR_VALUE, "z_loss is %g, but must be finite and 0 or more.",
                       loss->z_loss);
    }
    if (sg_present(&loss->token_weight)) {
        const sg_tensor *target = &job->problem.target;
        SG_TRY(sg_check_floats(call, "token_weight", &loss->token_weight));
        SG_TRY(
            sg_check_shape(call, "token_weight", &loss->token_weight, target->shape, target->ndim));
    }
    sg_add_input(&call->buffers, "divisor", loss->divisor, 1, sizeof(double));
    sg_add_input(&call->buffers, "token_upstream", loss->token_upstream, job->tokens,
                 sizeof(double));
    sg_add_output(&call->buffers, "token_loss", loss->token_loss, job->tokens, sizeof(double));
    return check_reduction(call, loss);
}

static sg_status find_denominator(const sg_job *job, sg_loss *loss) {
    if (loss->reduction != SG_REDUCTION_MEAN || loss->divisor != NULL) {
        loss->denominator = loss->divisor != NULL ? *loss->divisor : 1.0;
        return SG_OK;
    }
    loss->denominator = 0.0;
    sg_token token = {-1, -1};
    for (int64_t index = 0; index < job->live; index++) {
        token = sg_next_token(job, token.position + 1);
        const double weight = token_weight(job, token.position);
        if (weight < 0) {
            const int64_t source = sg_shifted(job, token.position);
            return SG_FAIL(job->call, SG_ERROR_VALUE,
                           "token_weight%s is %g. Negative weights have no mean: pass a divisor, "
                           "or use SG_REDUCTION_SUM.",
                           sg_format_position(&loss->token_weight, source).text, weight);
        }
        loss->denominator += weight * sg_class_weight(job, token.label);
    }
    return SG_OK;
}

static sg_status cross_entropy(sg_call *call, const sg_problem *problem, sg_loss *given,
                               const sg_gradients *gradients, sg_context *context, bool linear) {
    sg_job job;
    sg_loss loss;
    SG_TRY(sg_start_job(&job, call, context, problem, gradients));
    if (sg_present(&job.problem.weight) != linear) {
        return SG_FAIL(call, SG_ERROR_VALUE,
                       "sg_linear_cross_entropy needs problem.weight, and sg_cross_entropy takes "
                       "logits without it.");
    }
    SG_TRY(sg_read_struct(call, "loss", given, &loss, sizeof loss));
    SG_TRY(check_loss(&job, &loss));
    job.forward = true;
    job.smooth = loss.label_smoothing != 0;
    job.objective = &loss;
    job.report = report;
    job.coefficients = coefficients;
    SG_TRY(find_denominator(&job, &loss));
    const int64_t live = job.live;
    job.live = loss.denominator != 0 ? live : 0;
    loss.value = 0.0;
    SG_TRY(sg_run_job(&job));
    if (call->context.dry_run) {
        return SG_OK;
    }
    for (int64_t position = 0; loss.token_loss != NULL && position < job.tokens; position++) {
        if (job.live == 0 || sg_label(&job, position) < 0) {
            loss.token_loss[position] = 0.0;
        }
    }
    given->value = job.live > 0 ? loss.value / loss.denominator : 0.0;
    given->denominator = loss.denominator;
    given->live_tokens = live;
    return SG_OK;
}

sg_status sg_linear_cross_entropy(const sg_problem *problem, sg_loss *loss,
                                  const sg_gradients *gradients, sg_context *context) {
    sg_call call;
    return sg_call_end(&call, cross_entropy(&call, problem, loss, gradients, context, true));
}

sg_status sg_cross_entropy(const sg_problem *problem, sg_loss *loss, const sg_gradients *gradients,
                           sg_context *context) {
    sg_call call;
    return sg_call_end(&call, cross_entropy(&call, problem, loss, gradients, context, false));
}
