#include "runtime/fingerprint.h"

#include "base/sizes.h"

/* 2^64 over the golden ratio. Its multiples spread evenly, and never fall in step with rows. */
static const uint64_t GOLDEN = 0x9E3779B97F4A7C15U;

uint64_t sg_hash_word(uint64_t hash, uint64_t word) {
    const uint64_t product = (hash ^ word) * GOLDEN;
    return (product ^ product >> 32) + 1;
}

uint64_t sg_hash_number(uint64_t hash, double value) {
    uint64_t bits = 0; /* for both zeros */
    if (value != 0) {
        memcpy(&bits, &value, sizeof bits);
    }
    return sg_hash_word(hash, bits);
}

/* The index-th of an endless sequence of numbers below `size`. */
static int64_t spread(int64_t index, int64_t size) {
    const double fraction = (double)(int64_t)((uint64_t)index * GOLDEN >> 11) * 0x1p-53;
    return sg_min((int64_t)(fraction * (double)size), size - 1);
}

/* It takes the bits as they are, because a conversion could depend on the floating-point mode. */
static uint64_t hash_element(uint64_t hash, const sg_tensor *tensor, int64_t offset) {
    uint64_t bits = 0;
    const char *element = sg_address(tensor, offset);
    if (sg_is_16_bit(tensor->dtype)) {
        memcpy(&bits, element, sizeof(uint16_t));
    } else if (tensor->dtype == SG_FLOAT32) {
        memcpy(&bits, element, sizeof(float));
    } else {
        memcpy(&bits, element, sizeof(double));
    }
    return sg_hash_word(hash, bits);
}

uint64_t sg_hash_tensor(uint64_t hash, const sg_tensor *tensor) {
    const int64_t size = sg_present(tensor) ? sg_count(tensor, tensor->ndim) : 0;
    for (int64_t index = 0; index < sg_min(size, SG_SAMPLES); index++) {
        const int64_t position = size <= SG_SAMPLES ? index : spread(index, size);
        hash = hash_element(hash, tensor, sg_offset(tensor, tensor->ndim, position));
    }
    return sg_hash_word(hash, (uint64_t)tensor->dtype);
}

uint64_t sg_hash_row(uint64_t hash, const sg_tensor *tensor, int64_t row, int64_t count) {
    const int last = tensor->ndim - 1;
    const int64_t size = tensor->shape[last];
    const int64_t start = sg_offset(tensor, last, row);
    for (int64_t index = 0; index < sg_min(size, count); index++) {
        const int64_t column = size <= count ? index : spread(row * count + index, size);
        hash = hash_element(hash, tensor, start + column * tensor->strides[last]);
    }
    return hash;
}

sg_status sg_check_fingerprint(sg_call *call, uint64_t of_forward, uint64_t of_backward) {
    if (of_forward != 0 && of_backward != 0 && of_forward != of_backward) {
        return SG_FAIL(call, SG_ERROR_VALUE,
                       "saved comes from tensors with other values or dtypes than these. Change "
                       "them only after backward, or run forward again. If they differ on purpose, "
                       "as by rounding, set context.check_values to 0.");
    }
    return SG_OK;
}
