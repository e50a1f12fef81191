/* sg_multiply and the two activation functions: their checks, and the choice of a backend. */
#include "ops/layers/product.h"

#include <math.h>

#include "ops/layers/checks.h"

/* A stand-in that has only the shape of the result. */
static sg_tensor shape_of(const sg_product_job *job) {
    return sg_matrix(NULL, SG_NONE, job->rows, job->columns);
}

static sg_status check_term(sg_product_job *job, int term) {
    sg_call *call = job->call;
    const sg_tensor *left = &job->product.left[term];
    const sg_tensor *right = &job->product.right[term];
    SG_TRY(sg_check_operand(call, "product.left", left, 2));
    SG_TRY(sg_check_operand(call, "product.right", right, 2));
    if (term == 0) {
        job->rows = left->shape[0];
        job->columns = right->shape[1];
    }
    const int64_t shape[] = {job->rows, left->shape[1], job->columns};
    SG_TRY(sg_check_shape(call, "product.left", left, shape, 2));
    return sg_check_shape(call, "product.right", right, shape + 1, 2);
}

static sg_status begin(sg_product_job *job, const sg_product *given, sg_context *context) {
    sg_call *call = job->call;
    const sg_product *product = &job->product;
    SG_TRY(sg_call_begin(call, context));
    SG_TRY(sg_read_struct(call, "product", given, &job->product, sizeof *product));
    job->terms = 1;
    for (int term = 1; term < SG_MAX_TERMS; term++) {
        if (sg_present(&product->left[term]) || sg_present(&product->right[term])) {
            job->terms = term + 1;
        }
    }
    for (int term = 0; term < job->terms; term++) {
        SG_TRY(check_term(job, term));
    }
    if (product->round_to != SG_NONE && !sg_is_16_bit(product->round_to)) {
        return SG_FAIL(call, SG_ERROR_DTYPE,
                       "product.round_to must be SG_NONE, SG_BFLOAT16 or SG_FLOAT16.");
    }
    if (!isfinite((float)product->scale)) {
        return SG_FAIL(call, SG_ERROR_VALUE, "product.scale must be finite in float32.");
    }
    const sg_tensor row = sg_vector(NULL, SG_NONE, job->columns);
    return sg_take_like(call, "product.bias", &product->bias, &row, SG_OPTIONAL, NULL);
}

static sg_status take(sg_product_job *job, const char *name, const sg_tensor *tensor, int use,
                      sg_tensor *to) {
    const sg_tensor like = shape_of(job);
    return sg_take_like(job->call, name, tensor, &like, use, to);
}

static sg_status run(const sg_product_job *job) {
    return sg_is_native(job->call) ? sg_product_native(job) : sg_product_reference(job);
}

static sg_status multiply(sg_product_job *job, const sg_product *product, const sg_tensor *result,
                          sg_context *context) {
    SG_TRY(begin(job, product, context));
    SG_TRY(take(job, "result", result, SG_WRITTEN, &job->up));
    return run(job);
}

static sg_status take_units(sg_product_job *job, const sg_units *given) {
    sg_units units;
    SG_TRY(sg_read_struct(job->call, "units", given, &units, sizeof units));
    if (units.activation < SG_RELU || units.activation > SG_GELU_SIGMOID) {
        return SG_FAIL(job->call, SG_ERROR_VALUE,
                       "units.activation is %lld, which is no sg_activation.",
                       (long long)units.activation);
    }
    job->activation = (int)units.activation;
    const int extra = SG_WRITTEN | SG_OPTIONAL;
    SG_TRY(take(job, "units.gate", &units.gate, SG_OPTIONAL, &job->gate));
    SG_TRY(take(job, "units.up", &units.up, job->backward ? SG_READ : extra, &job->up));
    return take(job, "units.hidden", &units.hidden, job->backward ? extra : SG_WRITTEN,
                &job->hidden);
}

static sg_status activate(sg_product_job *job, const sg_product *product, const sg_units *units,
                          const sg_tensor *const gradients[2], sg_context *context) {
    SG_TRY(begin(job, product, context));
    SG_TRY(take_units(job, units));
    if (job->backward) {
        const int use = SG_WRITTEN | SG_OPTIONAL;
        SG_TRY(take(job, "gate_gradient", gradients[0], use, &job->gate_gradient));
        SG_TRY(take(job, "up_gradient", gradients[1], use, &job->up_gradient));
    }
    if (sg_present(&job->gate_gradient) && !sg_present(&job->gate)) {
        return SG_FAIL(job->call, SG_ERROR_VALUE, "gate_gradient is given, but units.gate is not.");
    }
    return run(job);
}

sg_status sg_multiply(const sg_product *product, const sg_tensor *result, sg_context *context) {
    sg_call call;
    sg_product_job job = {.call = &call};
    return sg_call_end(&call, multiply(&job, product, result, context));
}

sg_status sg_activation_forward(const sg_product *product, const sg_units *units,
                                sg_context *context) {
    sg_call call;
    sg_product_job job = {.call = &call};
    const sg_tensor *const none[] = {NULL, NULL};
    return sg_call_end(&call, activate(&job, product, units, none, context));
}

sg_status sg_activation_backward(const sg_product *product, const sg_units *units,
                                 const sg_tensor *gate_gradient, const sg_tensor *up_gradient,
                                 sg_context *context) {
    sg_call call;
    sg_product_job job = {.call = &call, .backward = true};
    const sg_tensor *const gradients[] = {gate_gradient, up_gradient};
    return sg_call_end(&call, activate(&job, product, units, gradients, context));
}
