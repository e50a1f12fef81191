/* Argument checks for every loss function. Nothing is written until they have all passed. */
#include <float.h>
#include <math.h>

#include "ops/loss/job.h"

static sg_status check_operand(sg_call *call, const char *name, const sg_tensor *tensor) {
    SG_TRY(sg_check_floats(call, name, tensor));
    if (tensor->dtype == SG_FLOAT64 && call->context.backend == SG_BACKEND_NATIVE) {
        return SG_FAIL(call, SG_ERROR_DTYPE,
                       "%s is float64, which the native backend would round. Use "
                       "SG_BACKEND_REFERENCE.",
                       name);
    }
    return SG_OK;
}

static sg_status check_head(sg_job *job) {
    sg_call *call = job->call;
    const sg_problem *problem = &job->problem;
    if (!sg_present(&problem->weight)) {
        job->vocab = job->hidden;
        return sg_present(&problem->bias)
                   ? SG_FAIL(call, SG_ERROR_VALUE,
                             "bias is set, but weight is not. Set both or neither.")
                   : SG_OK;
    }
    SG_TRY(check_operand(call, "weight", &problem->weight));
    if (problem->weight.ndim != 2 || problem->weight.shape[1] != job->hidden) {
        return SG_FAIL(call, SG_ERROR_VALUE,
                       "weight has shape %s, but must be [vocabulary, %lld] to match input.",
                       sg_format_list(problem->weight.shape, problem->weight.ndim).text,
                       (long long)job->hidden);
    }
    job->vocab = problem->weight.shape[0];
    if (sg_present(&problem->bias)) {
        SG_TRY(check_operand(call, "bias", &problem->bias));
        SG_TRY(sg_check_shape(call, "bias", &problem->bias, &job->vocab, 1));
    }
    return SG_OK;
}

static sg_status check_extras(sg_job *job) {
    sg_call *call = job->call;
    const sg_tensor *input = &job->problem.input;
    const sg_tensor *scale = &job->problem.token_scale;
    if (sg_present(scale)) {
        SG_TRY(sg_check_floats(call, "token_scale", scale));
        SG_TRY(scale->ndim == 1
                   ? sg_check_shape(call, "token_scale", scale, &job->tokens, 1)
                   : sg_check_shape(call, "token_scale", scale, input->shape, input->ndim - 1));
    }
    if (sg_present(&job->probabilities)) {
        int64_t shape[SG_MAX_DIMS];
        memcpy(shape, input->shape, sizeof shape);
        shape[input->ndim - 1] = job->vocab;
        SG_TRY(sg_check_floats(call, "probabilities", &job->probabilities));
        SG_TRY(sg_check_shape(call, "probabilities", &job->probabilities, shape, input->ndim));
    }
    return SG_OK;
}

static sg_status check_tensors(sg_job *job) {
    sg_call *call = job->call;
    const sg_problem *problem = &job->problem;
    SG_TRY(check_operand(call, "input", &problem->input));
    const int leading = problem->input.ndim - 1;
    if (leading < 0) {
        return SG_FAIL(call, SG_ERROR_VALUE, "input has no dimensions, but must be [..., D].");
    }
    job->tokens = sg_count(&problem->input, leading);
    job->hidden = problem->input.shape[leading];
    SG_TRY(check_head(job));
    if (job->hidden == 0 || job->vocab == 0) {
        return SG_FAIL(call, SG_ERROR_VALUE,
                       "The hidden size is %lld and the vocabulary has %lld entries. Both must be "
                       "at least 1.",
                       (long long)job->hidden, (long long)job->vocab);
    }
    SG_TRY(sg_check_limit(call, "The number of tokens", job->tokens, SG_MAX_SIZE));
    SG_TRY(sg_check_limit(call, "The vocabulary's size", job->vocab, SG_MAX_SIZE));
    SG_TRY(sg_check_limit(call, "The hidden size", job->hidden, SG_MAX_SIZE));
    SG_TRY(sg_check_integers(call, "target", &problem->target));
    SG_TRY(sg_check_shape(call, "target", &problem->target, problem->input.shape, leading));
    if (sg_present(&problem->class_weight)) {
        SG_TRY(sg_check_floats(call, "class_weight", &problem->class_weight));
        SG_TRY(sg_check_shape(call, "class_weight", &problem->class_weight, &job->vocab, 1));
    }
    return check_extras(job);
}

static sg_status check_options(sg_call *call, const sg_problem *problem) {
    if (problem->shift < 0 || (problem->shift > 0 && problem->target.ndim == 0)) {
        return SG_FAIL(call, SG_ERROR_VALUE,
                       "shift is %lld, but must be 0 or more, and 0 for a single token.",
                       (long long)problem->shift);
    }
    if (!(fabs(problem->logit_scale) <= FLT_MAX)) {
        return SG_FAIL(call, SG_ERROR_VALUE, "logit_scale is %g, but must be finite in float32.",
                       problem->logit_scale);
    }
    /* Beyond these, logit / softcap would leave the range of float32. */
    if (problem->softcap != 0 && !(problem->softcap >= 1e-20 && problem->softcap <= 1e20)) {
        return SG_FAIL(call, SG_ERROR_VALUE,
                       "softcap is %g, but must be 1e-20 to 1e20, or 0 for none.",
                       problem->softcap);
    }
    if (problem->round_to != SG_NONE && !sg_is_16_bit(problem->round_to)) {
        return SG_FAIL(call, SG_ERROR_DTYPE,
                       "round_to is %lld, but must be SG_NONE, SG_BFLOAT16 or SG_FLOAT16.",
                       (long long)problem->round_to);
    }
    return SG_OK;
}

static sg_status check_gradient(sg_job *job, const char *name, sg_tensor *gradient,
                                const sg_tensor *of) {
    sg_call *call = job->call;
    if (!sg_present(gradient)) {
        *gradient = (sg_tensor){0}; /* the caller's other fields may hold anything */
        return SG_OK;
    }
    if (!sg_present(of)) {
        return SG_FAIL(call, SG_ERROR_VALUE, "%s is wanted, but the problem has no such tensor.",
                       name);
    }
    if (gradient->dtype != of->dtype && gradient->dtype != SG_FLOAT32) {
        return SG_FAIL(call, SG_ERROR_DTYPE,
                       "%s.dtype is %d, but must be its tensor's (%d) or SG_FLOAT32.", name,
                       (int)gradient->dtype, (int)of->dtype);
    }
    SG_TRY(sg_check_floats(call, name, gradient));
    SG_TRY(sg_check_shape(call, name, gradient, of->shape, of->ndim));
    job->backward = true;
    return sg_check_writable(call, name, gradient);
}

static sg_status check_labels(sg_job *job) {
    const sg_tensor *target = &job->problem.target;
    for (int64_t position = 0; position < job->tokens; position++) {
        const int64_t source = sg_shifted(job, position);
        const int64_t label =
            source < 0 ? job->problem.ignore_index
                       : sg_read_integer(target, sg_offset(target, target->ndim, source));
        if (label == job->problem.ignore_index) {
            continue;
        }
        if (label < 0 || label >= job->vocab) {
            return SG_FAIL(job->call, SG_ERROR_LABEL,
                           "target%s is %lld, but the vocabulary has %lld entries (0 to %lld). "
                           "Resize the head, or mark the token with ignore_index=%lld.",
                           sg_format_position(target, source).text, (long long)label,
                           (long long)job->vocab, (long long)job->vocab - 1,
                           (long long)job->problem.ignore_index);
        }
        if (!(fabs(sg_scale_at(job, position)) <= FLT_MAX)) {
            return SG_FAIL(job->call, SG_ERROR_VALUE,
                           "token_scale%s makes the logit scale %g, but that must be finite in "
                           "float32. If it is 1 / temperature, use a temperature above 0.",
                           sg_format_position(target, position).text, sg_scale_at(job, position));
        }
        job->live++;
    }
    return SG_OK;
}

sg_status sg_read_problem(sg_job *job, const char *name, const sg_problem *problem) {
    return sg_read_grown_struct(job->call, name, problem, &job->problem,
                                offsetof(sg_problem, token_scale), sizeof job->problem);
}

sg_status sg_check_job(sg_job *job, const sg_gradients *gradients) {
    sg_call *call = job->call;
    SG_TRY(check_tensors(job));
    SG_TRY(check_options(call, &job->problem));
    if (gradients != NULL) {
        sg_gradients *own = &job->gradients;
        SG_TRY(sg_read_grown_struct(call, "gradients", gradients, own,
                                    offsetof(sg_gradients, probabilities), sizeof *own));
        SG_TRY(check_gradient(job, "gradients.input", &own->input, &job->problem.input));
        SG_TRY(check_gradient(job, "gradients.weight", &own->weight, &job->problem.weight));
        SG_TRY(check_gradient(job, "gradients.bias", &own->bias, &job->problem.bias));
        SG_TRY(check_gradient(job, "gradients.probabilities", &own->probabilities,
                              &job->probabilities));
    }
    /* A dry run reads no data, so it can size a workspace before there is a batch. */
    return call->context.dry_run ? SG_OK : check_labels(job);
}

sg_status sg_start_job(sg_job *job, sg_call *call, sg_context *context, const sg_problem *problem,
                       const sg_gradients *gradients) {
    *job = (sg_job){.call = call};
    SG_TRY(sg_call_begin(call, context));
    SG_TRY(sg_read_problem(job, "problem", problem));
    return sg_check_job(job, gradients);
}

sg_status sg_check_budget(sg_call *call, int64_t least) {
    call->context.least_budget = least;
    if (call->context.memory_budget < least) {
        return SG_FAIL(call, SG_ERROR_BUDGET,
                       "memory_budget is %lld bytes, which is too small. The least that would do "
                       "is %lld bytes.",
                       (long long)call->context.memory_budget, (long long)least);
    }
    return SG_OK;
}
