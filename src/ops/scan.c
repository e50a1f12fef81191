/* sg_scan: one pass over a tensor, and over another to compare it with.
 *
 * A block goes through the float32 kernels. If it holds anything that they cannot sum (NaN, an
 * infinity, values whose squares leave float32's range), it is done again in float64 while it is
 * still in the cache. */
#include <math.h>

#include "runtime/half.h"
#include "runtime/parallel.h"
#include "runtime/sizes.h"
#include "runtime/tensor.h"

/* The split into tasks depends on the shape alone, and so the result does not depend on threads. */
enum { BLOCK = 2048, LEAST_TASK = 32 * BLOCK, MOST_TASKS = 128, BYTES_AHEAD = 8192 };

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
    int64_t count;
    int64_t task_length;
    bool wide; /* float32 cannot hold the values */
    tally *tallies;
} job;

/* Neighbours along a tensor's last dimension. */
typedef struct run {
    const sg_tensor *tensor;
    int64_t offset;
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

static int64_t last_stride(const sg_tensor *tensor) {
    return tensor->strides[tensor->ndim - 1];
}

/* ---- A block in float32 ---------------------------------------------------------------------- */

/* Not by way of a double, which would flush a subnormal value to zero. */
static float read_narrow(int dtype, const void *start, int64_t offset) {
    if (dtype == SG_FLOAT32) {
        return ((const float *)start)[offset];
    }
    const uint16_t bits = ((const uint16_t *)start)[offset];
    return dtype == SG_BFLOAT16 ? sg_from_bfloat16(bits) : sg_from_float16(bits);
}

static sg_values load_block(const sg_kernels *kernels, run from, float *buffer) {
    const int dtype = from.tensor->dtype;
    const int64_t stride = last_stride(from.tensor);
    const char *start = sg_address(from.tensor, from.offset);
    sg_values block = {buffer, (const char *)buffer, 0, from.count};
    if (stride != 1) {
        for (int i = 0; i < from.count; i++) {
            buffer[i] = read_narrow(dtype, start, i * stride);
        }
        return block;
    }
    block.ahead = start + BYTES_AHEAD;
    block.ahead_step = (int)sg_dtype_size(dtype) * SG_LANES;
    if (dtype == SG_FLOAT32) {
        block.values = (const float *)start;
    } else if (dtype == SG_BFLOAT16) {
        kernels->from_bfloat16(buffer, (const uint16_t *)start, from.count);
    } else {
        kernels->from_float16(buffer, (const uint16_t *)start, from.count);
    }
    return block;
}

/* False if float32 was not enough for these sums. */
static bool take_sums(const sg_survey *sums, bool all_zero, magnitudes *into) {
    if (!(sums->largest >= LEAST_SQUARED && sums->largest <= MOST_SQUARED)) {
        return all_zero;
    }
    into->largest = sums->largest;
    into->relative = sums->squares / (into->largest * into->largest);
    return true;
}

static bool scan_narrow(const sg_kernels *kernels, run first, run second, tally *found) {
    _Alignas(SG_CACHE_LINE) float buffers[3][BLOCK];
    sg_survey sums;
    const sg_values block = load_block(kernels, first, buffers[0]);
    kernels->survey(&block, &sums);
    found->zeros = sums.zeros;
    if (!take_sums(&sums, sums.zeros == block.count, &found->values)) {
        return false;
    }
    if (second.tensor == NULL) {
        return true;
    }
    sg_values errors = load_block(kernels, second, buffers[1]);
    found->different = kernels->subtract(buffers[2], block.values, errors.values, block.count);
    errors.values = buffers[2];
    kernels->survey(&errors, &sums);
    return take_sums(&sums, found->different == 0, &found->errors);
}

/* ---- A block in float64 ---------------------------------------------------------------------- */

/* Some CPUs flush a subnormal float even while they widen it. */
static double widen(float value) {
    const uint32_t bits = sg_float_bits(value);
    if ((bits & 0x7F800000U) != 0) {
        return value;
    }
    return (bits >> 31 ? -0x1p-149 : 0x1p-149) * (double)(bits & 0x007FFFFFU);
}

static void load_wide(run from, double *to) {
    const int64_t stride = last_stride(from.tensor);
    const void *start = sg_address(from.tensor, from.offset);
    const int dtype = from.tensor->dtype;
    for (int i = 0; i < from.count; i++) {
        to[i] = dtype == SG_FLOAT64 ? ((const double *)start)[i * stride]
                                    : widen(read_narrow(dtype, start, i * stride));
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

static tally scan_wide(run first, run second) {
    double values[BLOCK];
    double errors[BLOCK];
    tally found = {0};
    load_wide(first, values);
    for (int i = 0; i < first.count; i++) {
        found.nans += isnan(values[i]) != 0;
        found.infinities += isinf(values[i]) != 0;
        found.zeros += bits_without_sign(values[i]) == 0;
    }
    found.values = finite_magnitudes(values, first.count);
    if (second.tensor != NULL) {
        load_wide((run){second.tensor, second.offset, first.count}, errors);
        for (int i = 0; i < first.count; i++) {
            const bool same = same_value(values[i], errors[i]);
            errors[i] = same ? 0.0 : values[i] - errors[i];
            found.different += !same;
            found.unbounded |= !isfinite(errors[i]);
        }
        found.errors = finite_magnitudes(errors, first.count);
    }
    return found;
}

/* ---- The pass -------------------------------------------------------------------------------- */

static run run_at(const sg_tensor *tensor, int64_t position, int count) {
    if (!sg_present(tensor)) {
        return (run){NULL, 0, 0};
    }
    return (run){tensor, sg_offset(tensor, tensor->ndim, position), count};
}

static void scan_task(const void *data, int64_t task, int thread) {
    (void)thread;
    const job *scan = data;
    const int64_t row = scan->tensor.shape[scan->tensor.ndim - 1];
    const int64_t end = sg_min(scan->count, (task + 1) * scan->task_length);
    tally total = {0};
    for (int64_t position = task * scan->task_length; position < end;) {
        const int count = (int)sg_min(sg_min(BLOCK, end - position), row - position % row);
        const run first = {&scan->tensor, sg_offset(&scan->tensor, scan->tensor.ndim, position),
                           count};
        const run second = run_at(&scan->other, position, count);
        tally found = {0};
        if (scan->wide || !scan_narrow(scan->kernels, first, second, &found)) {
            found = scan_wide(first, second);
        }
        merge(&total, &found);
        position += count;
    }
    scan->tallies[task] = total;
}

static void append_dimension(sg_tensor *to, const sg_tensor *from, int dim, bool joined) {
    const int last = joined ? to->ndim - 1 : to->ndim++;
    to->shape[last] = (joined ? to->shape[last] : 1) * from->shape[dim];
    to->strides[last] = from->strides[dim];
}

static bool continues(const sg_tensor *so_far, const sg_tensor *from, int dim) {
    return so_far->ndim > 0 && last_stride(so_far) == from->strides[dim] * from->shape[dim];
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
    scan.count = sg_count(tensor, tensor->ndim);
    scan.task_length = sg_round_up(sg_max(sg_ceil_div(scan.count, MOST_TASKS), LEAST_TASK), BLOCK);
    scan.wide = tensor->dtype == SG_FLOAT64 || scan.other.dtype == SG_FLOAT64 ||
                call->context.backend == SG_BACKEND_REFERENCE;
    simplify(&scan, tensor, sg_present(&scan.other) ? other : tensor);

    const int64_t tasks = sg_ceil_div(scan.count, scan.task_length);
    SG_TRY(sg_parallel_for(call, tasks, scan_task, &scan));
    tally total = {0};
    for (int64_t task = 0; task < tasks; task++) {
        merge(&total, &tallies[task]);
    }
    write_summary(&total, scan.count, summary);
    return SG_OK;
}

sg_status sg_scan(const sg_tensor *tensor, const sg_tensor *other, sg_summary *summary,
                  sg_context *context) {
    sg_call call;
    const sg_status status = sg_call_begin(&call, context);
    return sg_call_end(&call, status == SG_OK ? run_scan(&call, tensor, other, summary) : status);
}
