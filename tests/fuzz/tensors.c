#include "tensors.h"

#include <math.h>

#include "buffers.h"
#include "choices.h"

shape shape_of(const sg_tensor *tensor) {
    shape size = {.ndim = tensor->ndim};
    memcpy(size.sizes, tensor->shape, sizeof size.sizes);
    return size;
}

shape choose_shape(int64_t count, int32_t most_dims) {
    shape size = {.ndim = one_in(2) ? 1 : 1 + (int32_t)choose(most_dims)};
    for (int dim = 0; dim < size.ndim - 1; dim++) {
        const int64_t factor = 1 + choose(4);
        size.sizes[dim] = count % factor == 0 ? factor : 1;
        count /= size.sizes[dim];
    }
    size.sizes[size.ndim - 1] = count;
    size.ndim -= count == 1 && one_in(2);
    return size;
}

sg_dtype choose_dtype(void) {
    return ONE_OF(sg_dtype, SG_FLOAT32, SG_BFLOAT16, SG_FLOAT16);
}

sg_tensor new_tensor(sg_dtype dtype, shape size, bool input) {
    sg_tensor tensor = {.dtype = (int32_t)dtype, .ndim = size.ndim};
    memcpy(tensor.shape, size.sizes, sizeof tensor.shape);
    const bool plain = one_in(2);
    const int64_t rotation = plain ? 0 : choose(SG_MAX_DIMS);
    int64_t span = 1;
    int64_t first = 0;
    for (int turn = size.ndim - 1; turn >= 0; turn--) {
        const int64_t dim = (turn + rotation) % size.ndim;
        const int64_t stride = span + (!plain && one_in(3));
        const int64_t sign = plain ? 1 : ONE_OF(int64_t, 1, 1, 1, 1, -1, -1, input ? 0 : 1);
        const int64_t reach = sign != 0 && size.sizes[dim] > 0 ? (size.sizes[dim] - 1) * stride : 0;
        tensor.strides[dim] = sign * stride;
        first += sign < 0 ? reach : 0;
        span += reach;
    }
    if (element_count(&tensor) > 0) {
        /* Half of the tensors are aligned to no more than their elements. */
        const int64_t skipped = choose(2);
        char *start = new_buffer((skipped + span) * element_size(dtype));
        tensor.data = start + (skipped + first) * element_size(dtype);
    }
    return tensor;
}

sg_tensor random_tensor(sg_dtype dtype, shape size, double low, double high) {
    const sg_tensor tensor = new_tensor(dtype, size, true);
    for (int64_t position = element_count(&tensor) - 1; position >= 0; position--) {
        set_element(&tensor, position, low + (high - low) * random_fraction());
    }
    return tensor;
}

sg_tensor absent_tensor(void) {
    sg_tensor tensor;
    memset(&tensor, ONE_OF(int, 0, 0, 0x7F, 0xFF), sizeof tensor);
    tensor.dtype = SG_NONE;
    return tensor;
}

sg_tensor new_output(const sg_tensor *of, bool wanted, bool float32) {
    if (!wanted || of->dtype == SG_NONE) {
        return absent_tensor();
    }
    return new_tensor(float32 ? SG_FLOAT32 : (sg_dtype)of->dtype, shape_of(of), false);
}

int64_t element_size(int32_t dtype) {
    if (dtype == SG_BFLOAT16 || dtype == SG_FLOAT16) {
        return 2;
    }
    return dtype == SG_FLOAT64 || dtype == SG_INT64 ? 8 : 4;
}

int64_t element_count(const sg_tensor *tensor) {
    int64_t count = tensor->dtype != SG_NONE;
    for (int dim = 0; count > 0 && dim < tensor->ndim; dim++) {
        count *= tensor->shape[dim];
    }
    return count;
}

bool shares_addresses(const sg_tensor *tensor) {
    for (int dim = 0; dim < tensor->ndim; dim++) {
        if (tensor->strides[dim] == 0) {
            return true;
        }
    }
    return false;
}

void *element_at(const sg_tensor *tensor, int64_t position) {
    int64_t offset = 0;
    for (int dim = tensor->ndim - 1; dim >= 0; dim--) {
        offset += position % tensor->shape[dim] * tensor->strides[dim];
        position /= tensor->shape[dim];
    }
    return (char *)tensor->data + offset * element_size(tensor->dtype);
}

static double from_half(uint16_t bits, int fraction_bits) {
    const int bias = (1 << (14 - fraction_bits)) - 1;
    const int exponent = (bits & 0x7FFF) >> fraction_bits;
    const int fraction = bits & ((1 << fraction_bits) - 1);
    double size = ldexp(fraction, 1 - bias - fraction_bits);
    if (exponent == 2 * bias + 1) {
        size = fraction == 0 ? INFINITY : NAN;
    } else if (exponent > 0) {
        size = ldexp(fraction + (1 << fraction_bits), exponent - bias - fraction_bits);
    }
    return bits >> 15 ? -size : size;
}

static uint16_t to_half(double value, int fraction_bits) {
    const int bias = (1 << (14 - fraction_bits)) - 1;
    const double size = fabs(value);
    int bits = (2 * bias + 1) << fraction_bits | (isnan(value) != 0);
    if (size < ldexp(1.0, bias + 1)) {
        const int power = size < ldexp(1.0, 1 - bias) ? 1 - bias : ilogb(size);
        bits = ((power + bias - 1) << fraction_bits) + (int)ldexp(size, fraction_bits - power);
    }
    return (uint16_t)(signbit(value) ? bits | 0x8000 : bits);
}

double get_element(const sg_tensor *tensor, int64_t position) {
    const void *element = element_at(tensor, position);
    switch (tensor->dtype) {
    case SG_FLOAT32:
        return *(const float *)element;
    case SG_FLOAT64:
        return *(const double *)element;
    case SG_INT32:
        return *(const int32_t *)element;
    case SG_INT64:
        return (double)*(const int64_t *)element;
    default:
        return from_half(*(const uint16_t *)element, tensor->dtype == SG_FLOAT16 ? 10 : 7);
    }
}

void set_element(const sg_tensor *tensor, int64_t position, double value) {
    void *element = element_at(tensor, position);
    switch (tensor->dtype) {
    case SG_FLOAT32:
        *(float *)element = (float)value;
        break;
    case SG_FLOAT64:
        *(double *)element = value;
        break;
    case SG_INT32:
        *(int32_t *)element = (int32_t)value;
        break;
    case SG_INT64:
        *(int64_t *)element = (int64_t)value;
        break;
    default:
        *(uint16_t *)element = to_half(value, tensor->dtype == SG_FLOAT16 ? 10 : 7);
    }
}
