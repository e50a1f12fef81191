/* Arithmetic on sizes, which are never negative. Sums and products stick at SG_SIZE_LIMIT instead
 * of wrapping, so one comparison at the end catches an overflow anywhere on the way. */
#ifndef SG_BASE_SIZES_H
#define SG_BASE_SIZES_H

#include <stddef.h>
#include <stdint.h>

#define SG_SIZE_LIMIT ((int64_t)(PTRDIFF_MAX / 2))
#define SG_MIB ((int64_t)1 << 20)

static inline int64_t sg_min(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t sg_max(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static inline int64_t sg_clamp(int64_t value, int64_t low, int64_t high) {
    return sg_max(low, sg_min(value, high));
}

static inline int64_t sg_add(int64_t a, int64_t b) {
    return a > SG_SIZE_LIMIT - b ? SG_SIZE_LIMIT : a + b;
}

static inline int64_t sg_mul(int64_t a, int64_t b) {
    return b != 0 && a > SG_SIZE_LIMIT / b ? SG_SIZE_LIMIT : a * b;
}

/* How many things of `size` fit in `room`. */
static inline int64_t sg_fitting(int64_t room, int64_t size) {
    return sg_max(room, 0) / sg_max(size, 1);
}

static inline int64_t sg_ceil_div(int64_t value, int64_t step) {
    return value / step + (value % step != 0);
}

static inline int64_t sg_round_up(int64_t value, int64_t step) {
    return sg_mul(sg_ceil_div(value, step), step);
}

#endif
