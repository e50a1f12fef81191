/* The exponential, the sigmoid and tanh of a vector. */
#ifndef SG_KERNELS_SHARED_MATHS_H
#define SG_KERNELS_SHARED_MATHS_H

#include "kernels/shared/vector.h"

/* Clamps x from below at a point where vec_exp is already 0, so that exp(x) * x is 0 and not NaN
 * for x = -inf. NaN stays NaN. */
SG_INLINE vec vec_floor_exponent(vec x) {
    return vec_max(vec_set(-88.0F), x);
}

/* exp(x) = power * (1 + fraction), where power is a power of two, or 0. */
typedef struct exp_parts {
    vec power;
    vec fraction;
} exp_parts;

/* For x from -88 to 88. The polynomial is a minimax fit of expm1 on [-ln 2 / 2, ln 2 / 2] with a
 * relative error of 1.4e-8, below that of rounding to float32. */
SG_INLINE exp_parts vec_exp_parts(vec x) {
    /* Adding 1.5 * 2^23 rounds to an integer in the low bits; 127 is the exponent's bias. */
    const vec rounder = vec_set(0x1.8p23F + 127.0F);
    const vec biased = vec_fma(x, vec_set(1.44269504F), rounder);
    const vec n = vec_sub(biased, rounder);
    /* ln 2 in two parts, the first so short that its product with n is exact. */
    vec r = vec_fma(n, vec_set(-0.693359375F), x);
    r = vec_fma(n, vec_set(2.12194440e-4F), r);
    vec series = vec_fma(vec_set(0x1.6bec00p-10F), r, vec_set(0x1.12279cp-7F));
    series = vec_fma(series, r, vec_set(0x1.555674p-5F));
    series = vec_fma(series, r, vec_set(0x1.5554b0p-3F));
    series = vec_fma(series, r, vec_set(0x1.fffffep-2F));
    return (exp_parts){vec_shift_to_exponent(biased), vec_fma(series, vec_mul(r, r), r)};
}

LONG_INLINE vec vec_exp(vec x) {
    const exp_parts parts = vec_exp_parts(x);
    return vec_fma(parts.fraction, parts.power, parts.power);
}

LONG_INLINE vec vec_sigmoid(vec x) {
    const vec one = vec_set(1.0F);
    const vec exponent = vec_floor_exponent(vec_sub(vec_set(0.0F), vec_floor_exponent(x)));
    return vec_div(one, vec_add(one, vec_exp(exponent)));
}

/* tanh(x) and its derivative, both to a few roundings of relative error: tanh near 0 comes from
 * expm1, and the derivative far from 0 does not come from 1 - tanh^2. */
LONG_INLINE vec vec_tanh(vec x, vec *derivative) {
    const vec one = vec_set(1.0F);
    const vec exponent = vec_floor_exponent(vec_copy_sign(vec_add(x, x), vec_set(-1.0F)));
    const exp_parts parts = vec_exp_parts(exponent);
    const vec exponential = vec_fma(parts.fraction, parts.power, parts.power);
    const vec minus_one = vec_fma(parts.fraction, parts.power, vec_sub(parts.power, one));
    const vec inverse = vec_div(one, vec_add(one, exponential));
    const vec twice = vec_add(inverse, inverse);
    *derivative = vec_mul(vec_mul(twice, twice), exponential);
    return vec_copy_sign(vec_mul(minus_one, inverse), x);
}

#endif
