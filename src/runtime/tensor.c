#include "runtime/tensor.h"

#include <stdio.h>

#include "base/half.h"
#include "base/sizes.h"

int64_t sg_count(const sg_tensor *tensor, int dims) {
    int64_t count = 1;
    for (int dim = 0; dim < dims; dim++) {
        count = sg_mul(count, tensor->shape[dim]);
    }
    return count;
}

int64_t sg_offset(const sg_tensor *tensor, int dims, int64_t position) {
    int64_t offset = 0;
    for (int dim = dims - 1; dim > 0; dim--) {
        offset += position % tensor->shape[dim] * tensor->strides[dim];
        position /= tensor->shape[dim];
    }
    return dims > 0 ? offset + position * tensor->strides[0] : 0;
}

double sg_read_float(const sg_tensor *tensor, int64_t offset) {
    switch (tensor->dtype) {
    case SG_BFLOAT16:
        return sg_from_bfloat16(((const uint16_t *)tensor->data)[offset]);
    case SG_FLOAT16:
        return sg_from_float16(((const uint16_t *)tensor->data)[offset]);
    case SG_FLOAT64:
        return ((const double *)tensor->data)[offset];
    default:
        return ((const float *)tensor->data)[offset];
    }
}

int64_t sg_read_integer(const sg_tensor *tensor, int64_t offset) {
    return tensor->dtype == SG_INT32 ? ((const int32_t *)tensor->data)[offset]
                                     : ((const int64_t *)tensor->data)[offset];
}

void sg_write_float(const sg_tensor *tensor, int64_t offset, double value) {
    switch (tensor->dtype) {
    case SG_BFLOAT16:
        ((uint16_t *)tensor->data)[offset] = sg_to_bfloat16((float)value);
        break;
    case SG_FLOAT16:
        ((uint16_t *)tensor->data)[offset] = sg_to_float16((float)value);
        break;
    case SG_FLOAT64:
        ((double *)tensor->data)[offset] = value;
        break;
    default:
        ((float *)tensor->data)[offset] = (float)value;
    }
}

double sg_round_to(int64_t dtype, double value) {
    if (dtype == SG_BFLOAT16) {
        return sg_from_bfloat16(sg_to_bfloat16((float)value));
    }
    return dtype == SG_FLOAT16 ? sg_from_float16(sg_to_float16((float)value)) : value;
}

sg_text sg_format_list(const int64_t *values, int count) {
    sg_text list = {"["};
    for (int index = 0; index < count; index++) {
        const size_t used = strlen(list.text);
        (void)snprintf(list.text + used, sizeof list.text - 1 - used, "%s%lld",
                       index > 0 ? ", " : "", (long long)values[index]);
    }
    list.text[strlen(list.text)] = ']';
    return list;
}

sg_text sg_format_position(const sg_tensor *tensor, int64_t position) {
    int64_t index[SG_MAX_DIMS] = {0};
    for (int dim = tensor->ndim - 1; dim >= 0; dim--) {
        index[dim] = position % tensor->shape[dim];
        position /= tensor->shape[dim];
    }
    return sg_format_list(index, tensor->ndim);
}

static int64_t stride_size(const sg_tensor *tensor, int dim) {
    const int64_t stride = sg_clamp(tensor->strides[dim], -SG_SIZE_LIMIT, SG_SIZE_LIMIT);
    return stride < 0 ? -stride : stride;
}

static sg_status check_layout(sg_call *call, const char *name, const sg_tensor *tensor) {
    if (tensor->ndim < 0 || tensor->ndim > SG_MAX_DIMS) {
        return SG_FAIL(call, SG_ERROR_VALUE, "%s.ndim is %d, but must be 0 to %d.", name,
                       (int)tensor->ndim, SG_MAX_DIMS);
    }
    const int64_t size = sg_dtype_size(tensor->dtype);
    int64_t reach = 1;
    int64_t volume = 1;
    for (int dim = 0; dim < tensor->ndim; dim++) {
        if (tensor->shape[dim] < 0) {
            return SG_FAIL(call, SG_ERROR_VALUE, "%s has shape %s, with a negative size.", name,
                           sg_format_list(tensor->shape, tensor->ndim).text);
        }
        const int64_t length = sg_max(tensor->shape[dim], 1);
        reach = sg_add(reach, sg_mul(sg_max(length - 1, 1), stride_size(tensor, dim)));
        volume = sg_mul(volume, length);
    }
    if (sg_mul(sg_max(reach, volume), size) >= SG_SIZE_LIMIT) {
        return SG_FAIL(call, SG_ERROR_OVERFLOW,
                       "%s has shape %s and strides %s, which overflow the address space.", name,
                       sg_format_list(tensor->shape, tensor->ndim).text,
                       sg_format_list(tensor->strides, tensor->ndim).text);
    }
    if (tensor->data == NULL && sg_count(tensor, tensor->ndim) > 0) {
        return SG_FAIL(call, SG_ERROR_VALUE, "%s.data is NULL, but its shape is %s.", name,
                       sg_format_list(tensor->shape, tensor->ndim).text);
    }
    if ((uintptr_t)tensor->data % (uintptr_t)size != 0) {
        return SG_FAIL(call, SG_ERROR_VALUE, "%s.data is not aligned to its %d-byte elements.",
                       name, (int)size);
    }
    sg_add_tensor(&call->buffers, name, tensor, size);
    return SG_OK;
}

sg_status sg_check_floats(sg_call *call, const char *name, const sg_tensor *tensor) {
    const int dtype = tensor->dtype;
    if (dtype != SG_FLOAT32 && dtype != SG_FLOAT64 && !sg_is_16_bit(dtype)) {
        return SG_FAIL(call, SG_ERROR_DTYPE,
                       "%s.dtype is %d, but must be SG_FLOAT32, SG_BFLOAT16, SG_FLOAT16 or "
                       "SG_FLOAT64.",
                       name, dtype);
    }
    return check_layout(call, name, tensor);
}

sg_status sg_check_integers(sg_call *call, const char *name, const sg_tensor *tensor) {
    if (tensor->dtype != SG_INT32 && tensor->dtype != SG_INT64) {
        return SG_FAIL(call, SG_ERROR_DTYPE, "%s.dtype is %d, but must be SG_INT32 or SG_INT64.",
                       name, (int)tensor->dtype);
    }
    return check_layout(call, name, tensor);
}

sg_status sg_check_shape(sg_call *call, const char *name, const sg_tensor *tensor,
                         const int64_t *shape, int ndim) {
    if (tensor->ndim != ndim || memcmp(tensor->shape, shape, sizeof *shape * (size_t)ndim) != 0) {
        return SG_FAIL(call, SG_ERROR_VALUE, "%s has shape %s, but must have shape %s.", name,
                       sg_format_list(tensor->shape, tensor->ndim).text,
                       sg_format_list(shape, ndim).text);
    }
    return SG_OK;
}

sg_status sg_check_writable(sg_call *call, const char *name, const sg_tensor *tensor) {
    sg_mark_written(&call->buffers, name);
    if (sg_count(tensor, tensor->ndim) == 0) {
        return SG_OK;
    }
    /* Each stride must step over all that the dimensions with no larger stride can reach. */
    for (int dim = 0; dim < tensor->ndim; dim++) {
        int64_t reach = 0;
        for (int other = 0; other < tensor->ndim; other++) {
            if (other != dim && stride_size(tensor, other) <= stride_size(tensor, dim)) {
                reach += (tensor->shape[other] - 1) * stride_size(tensor, other);
            }
        }
        if (tensor->shape[dim] > 1 && stride_size(tensor, dim) <= reach) {
            return SG_FAIL(call, SG_ERROR_VALUE,
                           "%s has strides %s, so some of its elements share an address. Pass a "
                           "contiguous buffer.",
                           name, sg_format_list(tensor->strides, tensor->ndim).text);
        }
    }
    return SG_OK;
}

static sg_status refuse_overlap(sg_call *call, const sg_buffer *output, const sg_buffer *other) {
    return SG_FAIL(call, SG_ERROR_VALUE, "%s overlaps %s%s in memory. Give it a buffer of its own.",
                   output->name, other->owner != NULL ? other->owner : "", other->name);
}

sg_status sg_check_overlaps(sg_call *call) {
    const sg_buffer *first = call->buffers.each;
    const sg_buffer *end = first + call->buffers.count;
    for (const sg_buffer *output = first; output < end; output++) {
        for (const sg_buffer *other = first; output->written && other < end; other++) {
            if ((other < output || !other->written) && sg_share_memory(output, other)) {
                return refuse_overlap(call, output, other);
            }
        }
    }
    return SG_OK;
}

sg_status sg_check_limit(sg_call *call, const char *name, int64_t size, int64_t limit) {
    if (size > limit) {
        return SG_FAIL(call, SG_ERROR_OVERFLOW, "%s is %lld, but the limit is %lld.", name,
                       (long long)size, (long long)limit);
    }
    return SG_OK;
}
