/* sg_lstm_forward and sg_lstm_backward: their checks, and the choice of a backend. */
#include "base/sizes.h"
#include "ops/lstm/job.h"
#include "runtime/fingerprint.h"

static const uint64_t MAGIC = 0x4D54534C4753; /* "SGLSTM" */

/* Saved state starts with this, so that backward can tell that it belongs to the same layer. */
typedef struct header {
    int64_t words[5];
    /* Hashes, or 0 without context.check_values: of h0 and c0, and of the other tensors. */
    uint64_t initial_state, values;
    uint64_t initial_addresses; /* of h0 and c0, or 0 too */
} header;

/* A tensor that belongs to the layer, and the shape that it must have. */
typedef struct part {
    const char *name;
    const sg_tensor *tensor;
    int ndim;
    int64_t shape[3];
} part;

enum { PARTS = 6, REQUIRED_PARTS = 4 };

static sg_status check_part(const sg_lstm_job *job, part given, bool output, bool or_float32) {
    sg_call *call = job->call;
    SG_TRY(sg_check_floats(call, given.name, given.tensor));
    SG_TRY(sg_check_shape(call, given.name, given.tensor, given.shape, given.ndim));
    const int dtype = given.tensor->dtype;
    if (dtype != job->lstm.input.dtype && !(or_float32 && dtype == SG_FLOAT32)) {
        return SG_FAIL(call, SG_ERROR_DTYPE, "%s must have the dtype of lstm.input%s.", given.name,
                       or_float32 ? ", or SG_FLOAT32" : "");
    }
    return output ? sg_check_writable(call, given.name, given.tensor) : SG_OK;
}

/* Checks the layer's own tensors, or their gradients. */
static sg_status check_parts(const sg_lstm_job *job, bool gradients) {
    const sg_lstm *in = &job->lstm;
    const sg_lstm_gradients *out = &job->gradients;
    const int64_t gates = 4 * job->hidden;
    const part parts[PARTS] = {
        {"lstm.input", &in->input, 3, {job->time, job->batch, job->inputs}},
        {"lstm.kernel", &in->kernel, 2, {job->inputs, gates}},
        {"lstm.recurrent_kernel", &in->recurrent_kernel, 2, {job->hidden, gates}},
        {"lstm.bias", &in->bias, 1, {gates}},
        {"lstm.h0", &in->h0, 2, {job->batch, job->hidden}},
        {"lstm.c0", &in->c0, 2, {job->batch, job->hidden}},
    };
    const part outputs[PARTS] = {
        {.name = "gradients.input", .tensor = &out->input},
        {.name = "gradients.kernel", .tensor = &out->kernel},
        {.name = "gradients.recurrent_kernel", .tensor = &out->recurrent_kernel},
        {.name = "gradients.bias", .tensor = &out->bias},
        {.name = "gradients.h0", .tensor = &out->h0},
        {.name = "gradients.c0", .tensor = &out->c0},
    };
    for (int index = 0; index < PARTS; index++) {
        part each = parts[index];
        if (gradients) {
            each.name = outputs[index].name;
            each.tensor = outputs[index].tensor;
        }
        if (sg_present(each.tensor) || (!gradients && index < REQUIRED_PARTS)) {
            SG_TRY(check_part(job, each, gradients, gradients));
        }
    }
    return SG_OK;
}

static sg_status check_sizes(const sg_lstm_job *job) {
    sg_call *call = job->call;
    SG_TRY(sg_check_limit(call, "The number of time steps", job->time, SG_MAX_SIZE));
    SG_TRY(sg_check_limit(call, "The batch size", job->batch, SG_MAX_SIZE));
    SG_TRY(sg_check_limit(call, "Time steps * batch size", job->time * job->batch, SG_MAX_SIZE));
    SG_TRY(sg_check_limit(call, "The input size", job->inputs, SG_MAX_LSTM_WIDTH));
    SG_TRY(sg_check_limit(call, "The hidden size", job->hidden, SG_MAX_LSTM_WIDTH));
    /* Below this, no product of two sizes and a small constant can overflow. */
    const int64_t widest = sg_max(job->inputs, job->hidden);
    const int64_t longest = sg_mul(sg_add(job->time, 1), sg_add(job->batch, 1));
    if (sg_mul(sg_mul(sg_max(widest, longest), sg_add(widest, 256)), 64) >= SG_SIZE_LIMIT) {
        return SG_FAIL(call, SG_ERROR_OVERFLOW, "These shapes do not fit the address space.");
    }
    return SG_OK;
}

static sg_status check_layer(sg_lstm_job *job, const sg_lstm *given) {
    sg_call *call = job->call;
    const sg_lstm *lstm = &job->lstm;
    SG_TRY(sg_read_struct(call, "lstm", given, &job->lstm, sizeof job->lstm));
    SG_TRY(sg_check_floats(call, "lstm.input", &lstm->input));
    SG_TRY(sg_check_floats(call, "lstm.recurrent_kernel", &lstm->recurrent_kernel));
    if (lstm->input.ndim != 3 || lstm->recurrent_kernel.ndim != 2 || lstm->input.shape[2] < 1 ||
        lstm->recurrent_kernel.shape[0] < 1) {
        return SG_FAIL(call, SG_ERROR_VALUE,
                       "lstm.input must be [T, B, I] and lstm.recurrent_kernel [H, 4H], with I and "
                       "H at least 1.");
    }
    if (lstm->input.dtype == SG_FLOAT64 && call->context.backend == SG_BACKEND_NATIVE) {
        return SG_FAIL(call, SG_ERROR_DTYPE, "lstm.input is SG_FLOAT64. Use SG_BACKEND_REFERENCE.");
    }
    job->time = lstm->input.shape[0];
    job->batch = lstm->input.shape[1];
    job->inputs = lstm->input.shape[2];
    job->hidden = lstm->recurrent_kernel.shape[0];
    SG_TRY(check_sizes(job));
    if (sg_present(&lstm->update)) {
        const int64_t shape[] = {job->time, job->batch, job->hidden};
        SG_TRY(sg_check_floats(call, "lstm.update", &lstm->update));
        SG_TRY(sg_check_shape(call, "lstm.update", &lstm->update, shape, 3));
    }
    return check_parts(job, false);
}

static sg_status check_sequence(const sg_lstm_job *job, const char *name, const sg_tensor *given,
                                bool output, sg_tensor *to) {
    if (given == NULL || !sg_present(given)) {
        return SG_OK;
    }
    *to = *given;
    const part sequence = {name, to, 3, {job->time, job->batch, job->hidden}};
    return check_part(job, sequence, output, true);
}

static sg_status check_saved(sg_lstm_job *job, const void *saved, int64_t size, bool output) {
    const int64_t needed = SG_LSTM_SAVED(job->time, job->batch, job->hidden);
    if (saved == NULL || (uintptr_t)saved % 8 != 0 || size < needed) {
        return SG_FAIL(
            job->call, SG_ERROR_VALUE,
            "saved must be 8-byte aligned and hold SG_LSTM_SAVED(), which is %lld bytes, "
            "but saved_size is %lld.",
            (long long)needed, (long long)size);
    }
    (output ? sg_add_output : sg_add_input)(&job->call->buffers, "saved", saved, needed, 1);
    job->saved = (float *)((char *)saved + sizeof(header));
    return SG_OK;
}

static header header_of(const sg_lstm_job *job) {
    const sg_lstm *lstm = &job->lstm;
    const sg_tensor *const tensors[] = {&lstm->input, &lstm->kernel, &lstm->recurrent_kernel,
                                        &lstm->bias,  &lstm->update, &lstm->h0,
                                        &lstm->c0};
    header made = {.words = {0, job->time, job->batch, job->inputs, job->hidden}};
    uint64_t kinds = sg_hash_word(MAGIC, (uint64_t)job->call->context.backend);
    kinds = sg_hash_word(kinds, (uint64_t)lstm->input.dtype);
    for (size_t index = 0; index < sizeof tensors / sizeof *tensors; index++) {
        const sg_tensor *tensor = tensors[index];
        kinds = sg_hash_word(kinds, sg_present(tensor));
        if (!job->call->context.check_values || !sg_present(tensor)) {
            continue;
        }
        if (tensor == &lstm->h0 || tensor == &lstm->c0) {
            made.initial_state = sg_hash_tensor(made.initial_state, tensor);
            made.initial_addresses = sg_hash_word(made.initial_addresses, (uintptr_t)tensor->data);
        } else {
            made.values = sg_hash_tensor(made.values, tensor);
        }
    }
    made.words[0] = (int64_t)kinds;
    return made;
}

static bool is_native(const sg_lstm_job *job) {
    return job->call->context.backend == SG_BACKEND_NATIVE;
}

/* Clears what the backend has no use for, so that no byte is left over from an earlier call. */
static void finish_saved(const sg_lstm_job *job, char *saved) {
    const header written = header_of(job);
    char *unused = (char *)(job->saved + (is_native(job) ? sg_lstm_state_floats(job) : 0));
    memcpy(saved, &written, sizeof written);
    memset(unused, 0, (size_t)(saved + SG_LSTM_SAVED(job->time, job->batch, job->hidden) - unused));
}

static sg_status forward(sg_lstm_job *job, void *saved, int64_t saved_size) {
    if (saved != NULL) {
        SG_TRY(check_saved(job, saved, saved_size, true));
    }
    const sg_status status =
        is_native(job) ? sg_lstm_native_forward(job) : sg_lstm_reference(job, false);
    if (saved != NULL && status == SG_ERROR_CANCELLED) {
        memset(saved, 0, sizeof(header));
    } else if (saved != NULL && status == SG_OK && !job->call->context.dry_run) {
        finish_saved(job, saved);
    }
    return status;
}

static sg_status backward(sg_lstm_job *job, const void *saved, int64_t saved_size,
                          const sg_lstm_gradients *gradients) {
    sg_call *call = job->call;
    SG_TRY(sg_read_struct(call, "lstm_gradients", gradients, &job->gradients, sizeof *gradients));
    SG_TRY(check_parts(job, true));
    if (!call->context.dry_run) {
        SG_TRY(check_saved(job, saved, saved_size, false));
        const header expected = header_of(job);
        header found;
        memcpy(&found, saved, sizeof found);
        if (memcmp(found.words, expected.words, sizeof found.words) != 0) {
            return SG_FAIL(call, SG_ERROR_VALUE,
                           "saved is not what sg_lstm_forward left for this layer and backend, "
                           "with these shapes and optional tensors. Run sg_lstm_forward again.");
        }
        SG_TRY(sg_check_fingerprint(call, found.values, expected.values));
        /* A program may already have put the next window's state in these buffers. The native
         * backend has saved the old one, but the reference reads them again. */
        if (!is_native(job) || found.initial_addresses != expected.initial_addresses) {
            SG_TRY(sg_check_fingerprint(call, found.initial_state, expected.initial_state));
        }
    }
    return is_native(job) ? sg_lstm_native_backward(job) : sg_lstm_reference(job, true);
}

static sg_status begin(sg_lstm_job *job, const sg_lstm *lstm, const sg_tensor *h,
                       const sg_tensor *c, bool outputs, sg_context *context) {
    SG_TRY(sg_call_begin(job->call, context));
    SG_TRY(check_layer(job, lstm));
    SG_TRY(check_sequence(job, outputs ? "h" : "h_gradient", h, outputs, &job->h));
    return check_sequence(job, outputs ? "c" : "c_gradient", c, outputs, &job->c);
}

sg_status sg_lstm_forward(const sg_lstm *lstm, const sg_tensor *h, const sg_tensor *c, void *saved,
                          int64_t saved_size, sg_context *context) {
    sg_call call;
    sg_lstm_job job = {.call = &call};
    const sg_status status = begin(&job, lstm, h, c, true, context);
    return sg_call_end(&call, status == SG_OK ? forward(&job, saved, saved_size) : status);
}

sg_status sg_lstm_backward(const sg_lstm *lstm, const sg_tensor *h_gradient,
                           const sg_tensor *c_gradient, const void *saved, int64_t saved_size,
                           const sg_lstm_gradients *gradients, sg_context *context) {
    sg_call call;
    sg_lstm_job job = {.call = &call};
    const sg_status status = begin(&job, lstm, h_gradient, c_gradient, false, context);
    return sg_call_end(&call,
                       status == SG_OK ? backward(&job, saved, saved_size, gradients) : status);
}
