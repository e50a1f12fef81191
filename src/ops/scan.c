/* sg_scan: one pass over a tensor, and over another to compare it with.
 *
 * The values go through the float32 kernels a run at a time. If a run holds anything that they
 * cannot sum (NaN, an infinity, values whose squares leave float32's range), it is done again in
 * float64 while it is still in the cache. */
#include <math.h>

#include "base/half.h"
#include "base/sizes.h"
#include "runtime/parallel.h"
#include "runtime/rows.h"

/* The split into tasks depends on the shape alone, and so the result does not depend on threads. */
enum { BUFFER = 2048, LEAST_TASK = 32 * BUFFER, MOST_TASKS = 128, BYTES_AHEAD = 8192 };

static const float LEAST_SQUARED = 1e-15F;
static const float MOST_SQUARED = 1e17F;

/* Finite magnitudes. Their sum of squares is largest^2 * relative, which cannot overflow. */
typedef struct magnitudes {
    double largest;
    double relative;
} magnitudes;

typedef struct tally {
    int64_t nans;
    int64_t infinities;
    int64_t zeros;
    int64_t different;
    bool unbounded; /* some difference is not finite */
    magnitudes values;
    magnitudes errors;
} tally;

typedef struct job {
    const sg_kernels *kernels;
    sg_tensor tensor;
    sg_tensor other;
    int64_t task_length;
    bool needs_float64; /* float32 cannot hold the values */
    tally *tallies;
} job;

/* Neighbours along the last dimension of both tensors, each as one row. */
typedef struct run {
    sg_rows tensor;
    sg_rows other; /* may be absent */
    int count;
} run;

static void merge_magnitudes(magnitudes *into, magnitudes part) {
    if (part.largest > into->largest) {
        const magnitudes smaller = *into;
        *into = part;
        part = smaller;
    }
    if (part.largest > 0) {
        const double ratio = part.largest / into->largest;
        into->relative += part.relative * ratio * ratio;
    }
}

static void merge(tally *into, const tally *part) {
    into->nans += part->nans;
    into->infinities += part->infinities;
    into->zeros += part->zeros;
    into->different += part->different;
    into->unbounded |= part->unbounded;
    merge_magnitudes(&into->values, part->values);
    merge_magnitudes(&into->errors, part->errors);
}

/* ---- A run in float32 ----------------------------------------------------------------- */

static sg_values load_float32(const sg_rows *row, int count, float *buffer) {
    sg_values loaded = {sg_read_row(row, 0, 0, count, buffer), (const char *)buffer, 0, count};
    if (row->column_stride == 1) {
        loaded.ahead = row->data + BYTES_AHEAD;
        loaded.ahead_step = (int)sg_dtype_size(row->dtype) * SG_LANES;
    }
    return loaded;
}

/* Returns false if the sum of squares may have overflowed or underflowed in float32. */
static bool take_sums(const sg_survey *sums, bool all_zero, magnitudes *into) {
    if (!(sums->largest >= LEAST_SQUARED && sums->largest <= MOST_SQUARED)) {
        return all_zero;
    }
    into->largest = sums->largest;
    into->relative = sums->squares / (into->largest * into->largest);
    return true;
}

static bool scan_float32(const run *at, tally *found) {
    const sg_kernels *kernels = at->tensor.kernels;
    _Alignas(SG_CACHE_LINE) float buffers[3][BUFFER];
    sg_survey sums;
    const sg_values loaded = load_float32(&at->tensor, at->count, buffers[0]);
    kernels->survey(&loaded, &sums);
    found->zeros = sums.zeros;
    if (!take_sums(&sums, sums.zeros == loaded.count, &found->values)) {
        return false;
    }
    if (at->other.dtype == SG_NONE) {
        return true;
    }
    sg_values errors = load_float32(&at->other, at->count, buffers[1]);
    found->different = kernels->subtract(buffers[2], loaded.values, errors.values, loaded.count);
    errors.values = buffers[2];
    kernels->survey(&errors, &sums);
    return take_sums(&sums, found->different == 0, &found->errors);
}

/* ---- A run in float64 ----------------------------------------------------------------- */

/* With a plain cast, some CPUs in kernel mode would flush a subnormal float to zero. */
static double widen(float value) {
    const uint32_t bits = sg_float_bits(value);
    if ((bits & 0x7F800000U) != 0) {
        return value;
    }
    return (bits >> 31 ? -0x1p-149 : 0x1p-149) * (double)(bits & 0x007FFFFFU);
}

static void load_float64(const sg_rows *row, int count, double *to) {
    float buffer[BUFFER];
    const float *values = row->dtype != SG_FLOAT64 ? sg_read_row(row, 0, 0, count, buffer) : NULL;
    for (int i = 0; i < count; i++) {
        to[i] =
            values != NULL ? widen(values[i]) : ((const double *)row->data)[i * row->column_stride];
    }
}

static uint64_t bits_without_sign(double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits << 1;
}

static bool same_value(double a, double b) {
    const uint64_t bits = bits_without_sign(a);
    const bool same_sign = bits == 0 || !signbit(a) == !signbit(b);
    return (bits == bits_without_sign(b) && same_sign) || (isnan(a) && isnan(b));
}

static magnitudes finite_magnitudes(const double *values, int count) {
    magnitudes found = {0, 0};
    for (int i = 0; i < count; i++) {
        const double size = fabs(values[i]);
        found.largest = size > found.largest && size < INFINITY ? size : found.largest;
    }
    for (int i = 0; found.largest > 0 && i < count; i++) {
        const double ratio = isfinite(values[i]) ? values[i] / found.largest : 0.0;
        found.relative += ratio * ratio;
    }
    return found;
}

static tally scan_float64(const run *at) {
    const int count = at->count;
    double values[BUFFER];
    double errors[BUFFER];
    tally found = {0};
    load_float64(&at->tensor, count, values);
    for (int i = 0; i < count; i++) {
        found.nans += isnan(values[i]) != 0;
        found.infinities += isinf(values[i]) != 0;
        found.zeros += bits_without_sign(values[i]) == 0;
    }
    found.values = finite_magnitudes(values, count);
    if (at->other.dtype != SG_NONE) {
        load_float64(&at->other, count, errors);
        for (int i = 0; i < count; i++) {
            const bool same = same_value(values[i], errors[i]);
            errors[i] = same ? 0.0 : values[i] - errors[i];
            found.different += !same;
            found.unbounded |= !isfinite(errors[i]);
        }
        found.errors = finite_magnitudes(errors, count);
    }
    return found;
}

/* ---- The pass -------------------------------------------------------------------------------- */

static char *address_at(const sg_tensor *tensor, int64_t position) {
    return sg_present(tensor) ? sg_address(tensor, sg_offset(tensor, tensor->ndim, position))
                              : NULL;
}

static void scan_task(const void *data, sg_task task) {
    const job *scan = data;
    const int64_t row = scan->tensor.shape[scan->tensor.ndim - 1];
    tally total = {0};
    run at = {sg_rows_of(scan->kernels, &scan->tensor, SG_NONE),
              sg_rows_of(scan->kernels, &scan->other, SG_NONE), 0};
    for (int64_t position = task.begin; position < task.end; position += at.count) {
        at.tensor.data = address_at(&scan->tensor, position);
        at.other.data = address_at(&scan->other, position);
        at.count = (int)sg_min(sg_min(BUFFER, task.end - position), row - position % row);
        tally found = {0};
        if (scan->needs_float64 || !scan_float32(&at, &found)) {
            found = scan_float64(&at);
        }
        merge(&total, &found);
    }
    scan->tallies[task.begin / scan->task_length] = total;
}

static void append_dimension(sg_tensor *to, const sg_tensor *from, int dim, bool joined) {
    const int last = joined ? to->ndim - 1 : to->ndim++;
    to->shape[last] = (joined ? to->shape[last] : 1) * from->shape[dim];
    to->strides[last] = from->strides[dim];
}

static bool continues(const sg_tensor *so_far, const sg_tensor *from, int dim) {
    return so_far->ndim > 0 &&
           so_far->strides[so_far->ndim - 1] == from->strides[dim] * from->shape[dim];
}

/* Orders the dimensions as the tensor lies in memory, and joins those that follow each other. */
static void simplify(job *scan, const sg_tensor *tensor, const sg_tensor *other) {
    bool taken[SG_MAX_DIMS] = {false};
    scan->tensor.ndim = scan->other.ndim = 0;
    for (int turn = 0; turn < tensor->ndim; turn++) {
        int dim = 0;
        int64_t widest = -1;
        for (int each = 0; each < tensor->ndim; each++) {
            const int64_t stride = tensor->strides[each];
            const int64_t width = stride == 0 ? SG_SIZE_LIMIT : sg_max(stride, -stride);
            if (!taken[each] && width > widest) {
                dim = each;
                widest = width;
            }
        }
        taken[dim] = true;
        if (tensor->shape[dim] > 1) {
            const bool joined =
                continues(&scan->tensor, tensor, dim) && continues(&scan->other, other, dim);
            append_dimension(&scan->tensor, tensor, dim, joined);
            append_dimension(&scan->other, other, dim, joined);
        }
    }
    if (scan->tensor.ndim == 0) {
        scan->tensor = sg_vector(tensor->data, (sg_dtype)tensor->dtype, 1);
        scan->other = sg_vector(scan->other.data, (sg_dtype)scan->other.dtype, 1);
    }
}

static void write_summary(const tally *total, int64_t count, sg_summary *summary) {
    const magnitudes errors = total->errors;
    summary->count = count;
    summary->nans = total->nans;
    summary->infinities = total->infinities;
    summary->zeros = total->zeros;
    summary->largest = total->values.largest;
    summary->norm = total->values.largest * sqrt(total->values.relative);
    summary->different = total->different;
    summary->largest_error = total->unbounded ? INFINITY : errors.largest;
    summary->error_norm = total->unbounded ? INFINITY : errors.largest * sqrt(errors.relative);
}

static sg_status run_scan(sg_call *call, const sg_tensor *tensor, const sg_tensor *other,
                          sg_summary *summary) {
    sg_summary checked;
    SG_TRY(sg_read_struct(call, "summary", summary, &checked, sizeof checked));
    if (tensor == NULL) {
        return SG_FAIL(call, SG_ERROR_VALUE, "tensor is NULL. Pass the tensor to scan.");
    }
    SG_TRY(sg_check_floats(call, "tensor", tensor));
    tally tallies[MOST_TASKS];
    job scan = {.kernels = call->kernels, .tensor = *tensor, .tallies = tallies};
    if (other != NULL && sg_present(other)) {
        SG_TRY(sg_check_floats(call, "other", other));
        SG_TRY(sg_check_shape(call, "other", other, tensor->shape, tensor->ndim));
        scan.other = *other;
    }
    if (call->context.dry_run) {
        return SG_OK;
    }
    const int64_t count = sg_count(tensor, tensor->ndim);
    scan.task_length = sg_round_up(sg_max(sg_ceil_div(count, MOST_TASKS), LEAST_TASK), BUFFER);
    scan.needs_float64 = tensor->dtype == SG_FLOAT64 || scan.other.dtype == SG_FLOAT64 ||
                         call->context.backend == SG_BACKEND_REFERENCE;
    simplify(&scan, tensor, sg_present(&scan.other) ? other : tensor);

    SG_TRY(sg_parallel_for(call, count, scan.task_length, scan_task, &scan));
    tally total = {0};
    for (int64_t task = 0; task * scan.task_length < count; task++) {
        merge(&total, &tallies[task]);
    }
    write_summary(&total, count, summary);
    return SG_OK;
}

sg_status sg_scan(const sg_tensor *tensor, const sg_tensor *other, sg_summary *summary,
                  sg_context *context) {
    sg_call call;
    const sg_status status = sg_call_begin(&call, context);
    return sg_call_end(&call, status == SG_OK ? run_scan(&call, tensor, other, summary) : status);
}
