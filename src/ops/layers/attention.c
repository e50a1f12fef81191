/* sg_attention_forward and sg_attention_backward: their checks, and the choice of a backend. */
#include "ops/layers/attention.h"

#include <math.h>

#include "ops/layers/checks.h"

enum { MOST_WIDTH = 1 << 16 };

static sg_status check_sizes(sg_attention_job *job) {
    const sg_tensor *query = &job->attention.query;
    const sg_tensor *key = &job->attention.key;
    SG_TRY(sg_check_operand(job->call, "attention.query", query, 4));
    SG_TRY(sg_check_operand(job->call, "attention.key", key, 4));
    SG_TRY(sg_check_limit(job->call, "A head's size", query->shape[3], MOST_WIDTH));
    if (query->shape[1] < 1 || key->shape[1] < 1 || query->shape[1] % key->shape[1] != 0 ||
        key->shape[2] < 1 || query->shape[3] < 1) {
        return SG_FAIL(job->call, SG_ERROR_VALUE,
                       "attention.query is %s and attention.key is %s. H must be a multiple of G, "
                       "and H, S and D at least 1.",
                       sg_format_list(query->shape, 4).text, sg_format_list(key->shape, 4).text);
    }
    job->batch = query->shape[0];
    job->heads = query->shape[1];
    job->group = job->heads / key->shape[1];
    job->queries = query->shape[2];
    job->keys = key->shape[2];
    job->width = (int)query->shape[3];
    const int64_t shape[] = {job->batch, key->shape[1], job->keys, job->width};
    return sg_check_shape(job->call, "attention.key", key, shape, 4);
}

/* `use` says whether the output and the statistics are read or written. */
static sg_status begin(sg_attention_job *job, const sg_attention *given,
                       const sg_tensor *const results[2], int use) {
    sg_call *call = job->call;
    const sg_attention *attention = &job->attention;
    SG_TRY(sg_read_struct(call, "attention", given, &job->attention, sizeof *attention));
    SG_TRY(check_sizes(job));
    if (!isfinite((float)attention->scale)) {
        return SG_FAIL(call, SG_ERROR_VALUE, "attention.scale must be finite in float32.");
    }
    sg_tensor like = attention->query;
    SG_TRY(
        sg_take_like(call, "attention.value", &attention->value, &attention->key, SG_READ, NULL));
    SG_TRY(sg_take_like(call, "output", results[0], &like, use, &job->output));
    like.shape[3] = job->keys;
    SG_TRY(sg_take_like(call, "attention.mask", &attention->mask, &like, SG_OPTIONAL, NULL));
    like.shape[3] = 2;
    SG_TRY(sg_take_like(call, "statistics", results[1], &like, use, &job->statistics));
    if (sg_is_16_bit(job->statistics.dtype)) {
        return SG_FAIL(call, SG_ERROR_DTYPE, "statistics must be SG_FLOAT32 or SG_FLOAT64.");
    }
    return SG_OK;
}

static sg_status take_gradients(sg_attention_job *job, const sg_tensor *upstream,
                                const sg_attention_gradients *given) {
    sg_call *call = job->call;
    const sg_attention *in = &job->attention;
    const sg_attention_gradients *out = &job->gradients;
    const int use = SG_WRITTEN | SG_OPTIONAL;
    SG_TRY(sg_read_struct(call, "attention_gradients", given, &job->gradients, sizeof *out));
    SG_TRY(sg_take_like(call, "upstream", upstream, &in->query, SG_READ, &job->upstream));
    SG_TRY(sg_take_like(call, "gradients.query", &out->query, &in->query, use, NULL));
    SG_TRY(sg_take_like(call, "gradients.key", &out->key, &in->key, use, NULL));
    return sg_take_like(call, "gradients.value", &out->value, &in->key, use, NULL);
}

static sg_status run(const sg_attention_job *job) {
    return sg_is_native(job->call) ? sg_attention_native(job) : sg_attention_reference(job);
}

sg_status sg_attention_forward(const sg_attention *attention, const sg_tensor *output,
                               const sg_tensor *statistics, sg_context *context) {
    sg_call call;
    sg_attention_job job = {.call = &call};
    const sg_tensor *const results[] = {output, statistics};
    sg_status status = sg_call_begin(&call, context);
    status = status == SG_OK ? begin(&job, attention, results, SG_WRITTEN) : status;
    return sg_call_end(&call, status == SG_OK ? run(&job) : status);
}

sg_status sg_attention_backward(const sg_attention *attention, const sg_tensor *output,
                                const sg_tensor *statistics, const sg_tensor *upstream,
                                const sg_attention_gradients *gradients, sg_context *context) {
    sg_call call;
    sg_attention_job job = {.call = &call};
    const sg_tensor *const results[] = {output, statistics};
    sg_status status = sg_call_begin(&call, context);
    status = status == SG_OK ? begin(&job, attention, results, SG_READ) : status;
    status = status == SG_OK ? take_gradients(&job, upstream, gradients) : status;
    return sg_call_end(&call, status == SG_OK ? run(&job) : status);
}
