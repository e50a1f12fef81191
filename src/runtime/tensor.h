/* Checks on an sg_tensor, and access to its elements one at a time. */
#ifndef SG_RUNTIME_TENSOR_H
#define SG_RUNTIME_TENSOR_H

#include "runtime/call.h"

typedef struct sg_text {
    char text[96];
} sg_text;

static inline bool sg_present(const sg_tensor *tensor) {
    return tensor->dtype != SG_NONE;
}

static inline bool sg_is_16_bit(int64_t dtype) {
    return dtype == SG_BFLOAT16 || dtype == SG_FLOAT16;
}

static inline int64_t sg_dtype_size(int dtype) {
    if (sg_is_16_bit(dtype)) {
        return 2;
    }
    return dtype == SG_FLOAT64 || dtype == SG_INT64 ? 8 : 4;
}

/* The address of the element `offset` elements from the tensor's start. */
static inline char *sg_address(const sg_tensor *tensor, int64_t offset) {
    return (char *)tensor->data + offset * sg_dtype_size(tensor->dtype);
}

/* The number of positions in the first `dims` dimensions. */
int64_t sg_count(const sg_tensor *tensor, int dims);

/* The offset of a position, counted in row-major order over the first `dims` dimensions. */
int64_t sg_offset(const sg_tensor *tensor, int dims, int64_t position);

double sg_read_float(const sg_tensor *tensor, int64_t offset);
int64_t sg_read_integer(const sg_tensor *tensor, int64_t offset);
void sg_write_float(const sg_tensor *tensor, int64_t offset, double value);

/* The value as `dtype` would hold it. Any dtype but the 16-bit ones leaves it as it is. */
double sg_round_to(int64_t dtype, double value);

/* "[3, 17]", for messages. */
sg_text sg_format_list(const int64_t *values, int count);
sg_text sg_format_position(const sg_tensor *tensor, int64_t position);

/* Each check names the tensor in its message. The first two also check that every element's
 * address can be computed; the others rely on that. They add the tensor to call->buffers as an
 * input, and the last makes it an output. */
sg_status sg_check_floats(sg_call *call, const char *name, const sg_tensor *tensor);
sg_status sg_check_integers(sg_call *call, const char *name, const sg_tensor *tensor);
sg_status sg_check_shape(sg_call *call, const char *name, const sg_tensor *tensor,
                         const int64_t *shape, int ndim);
sg_status sg_check_writable(sg_call *call, const char *name, const sg_tensor *tensor);

/* Fails if an output among call->buffers overlaps another of them. */
sg_status sg_check_overlaps(sg_call *call);

/* `name` starts the message, as in "The hidden size". */
sg_status sg_check_limit(sg_call *call, const char *name, int64_t size, int64_t limit);

#endif
