#include "ops/loss/saved.h"

#include "base/sizes.h"
#include "runtime/fingerprint.h"

_Static_assert(sizeof(sg_saved) <= SG_SAVED_LEAST(0), "the header must fit its place");

sg_status sg_attach_saved(sg_job *job, const void *saved, int64_t size, int64_t least) {
    if (saved == NULL || (uintptr_t)saved % sizeof(double) != 0 || size < least) {
        return SG_FAIL(job->call, SG_ERROR_VALUE,
                       "saved must be 8-byte aligned and hold %lld bytes or more, as the macro for "
                       "the least saved state says. saved_size is %lld.",
                       (long long)least, (long long)size);
    }
    job->saved = (sg_saved *)saved;
    job->saved_size = size;
    job->saved_least = least;
    (job->forward ? sg_add_output : sg_add_input)(&job->call->buffers, "saved", saved, size, 1);
    return SG_OK;
}

void sg_start_saved(const sg_job *job) {
    if (job->forward && job->saved != NULL) {
        memset(job->saved, 0, (size_t)job->saved_least);
    }
}

static uint64_t hash_options(uint64_t hash, const sg_job *job) {
    const sg_problem *problem = &job->problem;
    const sg_tensor *const optional[] = {&problem->weight, &problem->bias, &problem->class_weight,
                                         &problem->token_scale};
    for (size_t index = 0; index < sizeof optional / sizeof *optional; index++) {
        hash = sg_hash_word(hash, sg_present(optional[index]));
    }
    hash = sg_hash_word(hash, (uint64_t)job->hidden);
    hash = sg_hash_word(hash, (uint64_t)problem->round_to);
    return sg_hash_number(sg_hash_number(hash, problem->logit_scale), problem->softcap);
}

/* Every live token has a part in it, and the rows of ignored ones are not read. */
static uint64_t hash_values(uint64_t hash, const sg_job *job) {
    const sg_problem *problem = &job->problem;
    const int64_t each = sg_ceil_div(SG_SAMPLES, sg_max(job->live, 1));
    sg_token token = {-1, -1};
    for (int64_t index = 0; index < job->live; index++) {
        token = sg_next_token(job, token.position + 1);
        hash = sg_hash_row(hash, &problem->input, token.position, each);
        if (sg_present(&job->probabilities)) {
            hash = sg_hash_row(hash, &job->probabilities, token.position, each);
        }
        if (sg_present(&problem->token_scale)) {
            hash = sg_hash_number(hash, sg_scale_at(job, token.position));
        }
    }
    hash = sg_hash_word(hash, (uint64_t)problem->input.dtype);
    hash = sg_hash_word(hash, (uint64_t)job->probabilities.dtype);
    hash = sg_hash_tensor(hash, &problem->weight);
    return sg_hash_tensor(sg_hash_tensor(hash, &problem->bias), &problem->class_weight);
}

sg_saved_problem sg_describe_job(const sg_job *job, const sg_job *teacher, uint64_t magic) {
    sg_saved_problem problem = {.magic = magic,
                                .backend = job->call->context.backend,
                                .tokens = job->tokens,
                                .vocab = job->vocab,
                                .hidden = job->hidden,
                                .options = hash_options(0, job)};
    for (int64_t position = 0; position < job->tokens; position++) {
        problem.labels = sg_hash_word(problem.labels, (uint64_t)sg_label(job, position));
    }
    if (teacher != NULL) {
        problem.options = hash_options(problem.options, teacher);
    }
    if (job->call->context.check_values) {
        problem.values = hash_values(teacher != NULL ? hash_values(0, teacher) : 0, job);
    }
    return problem;
}

void sg_finish_saved(const sg_job *job, const sg_saved_problem *problem) {
    job->saved->problem = *problem;
    job->saved->has_entropy = job->entropy;
    job->call->context.saved_unused = job->saved_size - job->saved_least - job->saved->kept_bytes;
}

sg_status sg_check_saved(const sg_job *job, const sg_saved_problem *problem, const char *forward) {
    const sg_saved_problem *saved = &job->saved->problem;
    if (memcmp(saved, problem, offsetof(sg_saved_problem, options)) != 0) {
        return SG_FAIL(job->call, SG_ERROR_VALUE,
                       "saved does not come from a successful %s with these shapes, labels and "
                       "backend. Run %s again.",
                       forward, forward);
    }
    if (saved->options != problem->options) {
        return SG_FAIL(job->call, SG_ERROR_VALUE,
                       "saved comes from %s with other options, such as logit_scale, softcap or "
                       "round_to, or with other tensors present. Pass the same to both calls.",
                       forward);
    }
    return sg_check_fingerprint(job->call, saved->values, problem->values);
}
