/* The vector type in plain C, which compilers turn into whatever the baseline CPU has. Every
 * instruction set's vector.h defines these same names, with the meanings given here. */
#ifndef SG_KERNELS_GENERIC_VECTOR_H
#define SG_KERNELS_GENERIC_VECTOR_H

#include <math.h>

#include "kernels/kernels.h"
#include "runtime/compiler.h"
#include "runtime/half.h"

/* The register tile in rows and vectors, the block sizes of sg_matmul, and the number of
 * independent sums that keep the multiply-add units busy. */
enum { TILE_ROWS = 2, TILE_VECTORS = 1, DEPTH = 192, SPAN = 192, PEAK_SUMS = 3 };

typedef struct vec {
    float lane[SG_LANES];
} vec;

#define EACH_LANE for (int i = 0; i < SG_LANES; i++)

/* Loads and stores need no alignment. */
SG_INLINE vec vec_load(const void *from) {
    vec result;
    memcpy(&result, from, sizeof result);
    return result;
}

SG_INLINE void vec_store(void *to, vec value) {
    memcpy(to, &value, sizeof value);
}

SG_INLINE vec vec_set(float value) {
    vec result;
    EACH_LANE {
        result.lane[i] = value;
    }
    return result;
}

SG_INLINE vec vec_add(vec a, vec b) {
    EACH_LANE {
        a.lane[i] += b.lane[i];
    }
    return a;
}

SG_INLINE vec vec_sub(vec a, vec b) {
    EACH_LANE {
        a.lane[i] -= b.lane[i];
    }
    return a;
}

SG_INLINE vec vec_mul(vec a, vec b) {
    EACH_LANE {
        a.lane[i] *= b.lane[i];
    }
    return a;
}

SG_INLINE vec vec_div(vec a, vec b) {
    EACH_LANE {
        a.lane[i] /= b.lane[i];
    }
    return a;
}

/* a * b + c, fused where the CPU can. */
SG_INLINE vec vec_fma(vec a, vec b, vec c) {
    return vec_add(vec_mul(a, b), c);
}

/* a > b ? yes : no */
SG_INLINE vec vec_if_greater(vec a, vec b, vec yes, vec no) {
    EACH_LANE {
        no.lane[i] = a.lane[i] > b.lane[i] ? yes.lane[i] : no.lane[i];
    }
    return no;
}

/* NaN if b is NaN. If only a is, the result is b or NaN. */
SG_INLINE vec vec_max(vec a, vec b) {
    return vec_if_greater(a, b, a, b);
}

SG_INLINE vec vec_copy_sign(vec magnitude, vec sign) {
    EACH_LANE {
        magnitude.lane[i] = copysignf(magnitude.lane[i], sign.lane[i]);
    }
    return magnitude;
}

/* Shifts each lane's bits left by 23, which moves the lowest eight into the exponent. */
SG_INLINE vec vec_shift_to_exponent(vec value) {
    EACH_LANE {
        value.lane[i] = sg_bits_float(sg_float_bits(value.lane[i]) << 23);
    }
    return value;
}

SG_INLINE vec vec_load_float16(const uint16_t *from) {
    vec result;
    EACH_LANE {
        result.lane[i] = sg_from_float16(from[i]);
    }
    return result;
}

SG_INLINE void vec_store_float16(uint16_t *to, vec value) {
    EACH_LANE {
        to[i] = sg_to_float16(value.lane[i]);
    }
}

#endif
