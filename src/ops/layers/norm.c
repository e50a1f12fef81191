/* sg_norm_forward and sg_norm_backward. A task is a range of rows.
 *
 * The gradients of the weight and the bias are summed in float64, first within each range and then
 * over the ranges. Those depend on the shape alone, and so do the results. */
#include <math.h>

#include "base/sizes.h"
#include "ops/layers/checks.h"
#include "runtime/parallel.h"
#include "runtime/rows.h"
#include "runtime/workspace.h"

enum { LEAST_ROWS = 16, MOST_RANGES = 256, ROW_BUFFERS = 3 };

typedef struct job {
    sg_call *call;
    sg_norm norm;
    int64_t rows;
    int width;
    sg_tensor upstream; /* absent in forward */
    sg_tensor result;   /* the output, or the input's gradient */
    sg_tensor weight_gradient;
    sg_tensor bias_gradient;

    int64_t range_rows;
    int64_t padded; /* the width in whole vectors */
    float *weight;  /* [padded], with weight_offset added */
    float *bias;    /* [padded] */
    float *buffers; /* [threads, ROW_BUFFERS, padded] */
    double *sums;   /* [ranges, 2, width] for the weight and the bias, or NULL */
} job;

static bool has_sums(const job *self) {
    return sg_present(&self->weight_gradient) || sg_present(&self->bias_gradient);
}

static double *sums_of(const job *self, int64_t row) {
    return has_sums(self) ? self->sums + row / self->range_rows * 2 * self->width : NULL;
}

static void native_task(const void *data, sg_task task) {
    const job *self = data;
    const sg_kernels *kernels = self->call->kernels;
    const sg_rows input = sg_rows_of(kernels, &self->norm.input, SG_NONE);
    const sg_rows upstream = sg_rows_of(kernels, &self->upstream, SG_NONE);
    const sg_rows result = sg_rows_of(kernels, &self->result, SG_NONE);
    const int width = self->width;
    const bool in_place = sg_rows_are(&result, SG_FLOAT32);
    const bool only_bias = !sg_present(&self->result) && !sg_present(&self->weight_gradient);
    float *buffers = self->buffers + (int64_t)task.thread * ROW_BUFFERS * self->padded;
    double *sums = sums_of(self, task.begin);
    sg_norm_row row = {NULL, self->weight, self->norm.epsilon, width, self->norm.centred != 0};
    for (int64_t index = task.begin; index < task.end; index++) {
        float *out = in_place ? (float *)sg_row_address(&result, index, 0) : buffers;
        row.x = only_bias ? NULL : sg_read_row(&input, index, 0, width, buffers + self->padded);
        if (upstream.dtype == SG_NONE) {
            kernels->normalize(&row, self->bias, out);
        } else {
            const float *given =
                sg_read_row(&upstream, index, 0, width, buffers + 2 * self->padded);
            if (!only_bias) {
                kernels->normalize_backward(&row, given, sums, out);
            }
            if (sg_present(&self->bias_gradient)) {
                kernels->add_scaled(sums + width, given, 1.0, width);
            }
        }
        if (!in_place) {
            sg_write_row(&result, index, 0, width, out);
        }
    }
}

/* ---- The reference --------------------------------------------------------------------------- */

/* A vector ignores `row`, and an absent tensor is 0. */
static double get(const sg_tensor *tensor, int64_t row, int64_t column) {
    if (!sg_present(tensor)) {
        return 0.0;
    }
    const int last = tensor->ndim - 1;
    return sg_read_float(tensor, last * row * tensor->strides[0] + column * tensor->strides[last]);
}

static double weight_at(const job *self, int64_t column) {
    const sg_norm *norm = &self->norm;
    return sg_present(&norm->weight) ? norm->weight_offset + get(&norm->weight, 0, column) : 1.0;
}

static void reference_row(const job *self, int64_t row) {
    const sg_norm *norm = &self->norm;
    const int width = self->width;
    double mean = 0.0;
    double variance = 0.0;
    double gradient_mean = 0.0;
    double along = 0.0;
    for (int at = 0; at < width && norm->centred; at++) {
        mean += get(&norm->input, row, at) / width;
        gradient_mean += get(&self->upstream, row, at) * weight_at(self, at) / width;
    }
    for (int at = 0; at < width; at++) {
        const double x = get(&norm->input, row, at) - mean;
        variance += x * x / width;
        along += x * get(&self->upstream, row, at) * weight_at(self, at) / width;
    }
    const double factor = 1.0 / sqrt(variance + norm->epsilon);
    double *sums = sums_of(self, row);
    for (int at = 0; at < width; at++) {
        const double unit = (get(&norm->input, row, at) - mean) * factor;
        const double upstream = get(&self->upstream, row, at);
        const double value =
            sg_present(&self->upstream)
                ? (upstream * weight_at(self, at) - gradient_mean - unit * along * factor) * factor
                : unit * weight_at(self, at) + get(&norm->bias, 0, at);
        if (sg_present(&self->result)) {
            sg_write_float(&self->result,
                           row * self->result.strides[0] + at * self->result.strides[1], value);
        }
        if (sums != NULL) {
            sums[at] += upstream * unit;
            sums[width + at] += upstream;
        }
    }
}

/* ---- Both backends --------------------------------------------------------------------------- */

static void run_range(const void *data, sg_task task) {
    const job *self = data;
    if (has_sums(self)) {
        memset(sums_of(self, task.begin), 0, sizeof(double) * 2 * (size_t)self->width);
    }
    if (sg_is_native(self->call)) {
        native_task(self, task);
        return;
    }
    for (int64_t row = task.begin; row < task.end; row++) {
        reference_row(self, row);
    }
}

static void add_ranges(const void *data, sg_task task) {
    const job *self = data;
    for (int64_t at = task.begin; at < task.end; at++) {
        const sg_tensor *out = at < self->width ? &self->weight_gradient : &self->bias_gradient;
        double total = 0.0;
        for (int64_t row = 0; sg_present(out) && row < self->rows; row += self->range_rows) {
            total += sums_of(self, row)[at];
        }
        if (sg_present(out)) {
            sg_write_float(out, at % self->width * out->strides[0], total);
        }
    }
}

static void lay_out(void *data, sg_workspace *workspace) {
    job *self = data;
    const int64_t ranges = has_sums(self) ? sg_ceil_div(self->rows, self->range_rows) : 0;
    const int64_t buffers = (int64_t)self->call->threads * ROW_BUFFERS;
    self->weight = sg_workspace_take(workspace, self->padded, sizeof(float));
    self->bias = sg_workspace_take(workspace, self->padded, sizeof(float));
    self->buffers = sg_workspace_take(workspace, buffers * self->padded, sizeof(float));
    self->sums = sg_workspace_take(workspace, 2 * ranges * self->width, sizeof(double));
}

static sg_status run(void *data) {
    const job *self = data;
    for (int at = 0; at < self->width; at++) {
        self->weight[at] = (float)weight_at(self, at);
        self->bias[at] = (float)get(&self->norm.bias, 0, at);
    }
    const int64_t rows = self->width > 0 ? self->rows : 0;
    SG_TRY(sg_parallel_for(self->call, rows, self->range_rows, run_range, self));
    const int64_t sums = has_sums(self) ? 2 * (int64_t)self->width : 0;
    return sg_parallel_for(self->call, sums, 256, add_ranges, self);
}

static sg_status take_vector(job *self, const char *name, const sg_tensor *tensor, int use,
                             sg_tensor *to) {
    const sg_tensor like = sg_vector(NULL, SG_NONE, self->width);
    return sg_take_like(self->call, name, tensor, &like, use | SG_OPTIONAL, to);
}

static sg_status begin(job *self, const sg_norm *given, sg_context *context) {
    sg_call *call = self->call;
    const sg_norm *norm = &self->norm;
    SG_TRY(sg_call_begin(call, context));
    SG_TRY(sg_read_struct(call, "norm", given, &self->norm, sizeof *norm));
    SG_TRY(sg_check_operand(call, "norm.input", &norm->input, 2));
    if (!isfinite(norm->epsilon) || norm->epsilon < 0.0 || !isfinite(norm->weight_offset)) {
        return SG_FAIL(
            call, SG_ERROR_VALUE,
            "norm.epsilon and norm.weight_offset must be finite, and the first at least 0.");
    }
    self->rows = norm->input.shape[0];
    self->width = (int)norm->input.shape[1];
    self->padded = sg_round_up(self->width, SG_LANES);
    self->range_rows = sg_max(sg_ceil_div(self->rows, MOST_RANGES), LEAST_ROWS);
    SG_TRY(take_vector(self, "norm.weight", &norm->weight, SG_READ, NULL));
    return take_vector(self, "norm.bias", &norm->bias, SG_READ, NULL);
}

static sg_status forward(job *self, const sg_tensor *output) {
    SG_TRY(
        sg_take_like(self->call, "output", output, &self->norm.input, SG_WRITTEN, &self->result));
    return sg_with_workspace(self->call, lay_out, run, self);
}

static sg_status backward(job *self, const sg_tensor *upstream, const sg_gradients *given) {
    sg_call *call = self->call;
    const sg_tensor *input = &self->norm.input;
    sg_gradients wanted;
    SG_TRY(sg_read_grown_struct(call, "gradients", given, &wanted,
                                offsetof(sg_gradients, probabilities), sizeof wanted));
    if (sg_present(&wanted.probabilities) ||
        (sg_present(&wanted.weight) && !sg_present(&self->norm.weight))) {
        return SG_FAIL(call, SG_ERROR_VALUE,
                       "A gradient is asked for a tensor that the norm lacks.");
    }
    SG_TRY(sg_take_like(call, "upstream", upstream, input, SG_READ, &self->upstream));
    SG_TRY(sg_take_like(call, "gradients.input", &wanted.input, input, SG_WRITTEN | SG_OPTIONAL,
                        &self->result));
    SG_TRY(
        take_vector(self, "gradients.weight", &wanted.weight, SG_WRITTEN, &self->weight_gradient));
    SG_TRY(take_vector(self, "gradients.bias", &wanted.bias, SG_WRITTEN, &self->bias_gradient));
    return sg_with_workspace(call, lay_out, run, self);
}

sg_status sg_norm_forward(const sg_norm *norm, const sg_tensor *output, sg_context *context) {
    sg_call call;
    job self = {.call = &call};
    const sg_status status = begin(&self, norm, context);
    return sg_call_end(&call, status == SG_OK ? forward(&self, output) : status);
}

sg_status sg_norm_backward(const sg_norm *norm, const sg_tensor *upstream,
                           const sg_gradients *gradients, sg_context *context) {
    sg_call call;
    job self = {.call = &call};
    const sg_status status = begin(&self, norm, context);
    return sg_call_end(&call, status == SG_OK ? backward(&self, upstream, gradients) : status);
}
