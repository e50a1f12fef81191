/* The vector type on NEON: four registers. generic/vector.h gives the meanings. */
#ifndef SG_KERNELS_NEON_VECTOR_H
#define SG_KERNELS_NEON_VECTOR_H

#include <arm_neon.h>

#include "kernels/kernels.h"
#include "runtime/compiler.h"

/* Five rows take 20 registers for sums, 4 for the panel and 5 for broadcasts; six would spill. */
enum { TILE_ROWS = 5, TILE_VECTORS = 1, DEPTH = 192, SPAN = 192, PEAK_SUMS = 6 };

typedef struct vec {
    float32x4_t part[4];
} vec;

#define EACH_PART SG_UNROLL for (ptrdiff_t i = 0; i < 4; i++)

SG_INLINE vec vec_load(const void *from) {
    vec result;
    EACH_PART {
        result.part[i] = vld1q_f32((const float *)from + 4 * i);
    }
    return result;
}

SG_INLINE void vec_store(void *to, vec value) {
    EACH_PART {
        vst1q_f32((float *)to + 4 * i, value.part[i]);
    }
}

SG_INLINE vec vec_set(float value) {
    const float32x4_t part = vdupq_n_f32(value);
    return (vec){{part, part, part, part}};
}

SG_INLINE vec vec_add(vec a, vec b) {
    EACH_PART {
        a.part[i] = vaddq_f32(a.part[i], b.part[i]);
    }
    return a;
}

SG_INLINE vec vec_sub(vec a, vec b) {
    EACH_PART {
        a.part[i] = vsubq_f32(a.part[i], b.part[i]);
    }
    return a;
}

SG_INLINE vec vec_mul(vec a, vec b) {
    EACH_PART {
        a.part[i] = vmulq_f32(a.part[i], b.part[i]);
    }
    return a;
}

SG_INLINE vec vec_div(vec a, vec b) {
    EACH_PART {
        a.part[i] = vdivq_f32(a.part[i], b.part[i]);
    }
    return a;
}

SG_INLINE vec vec_max(vec a, vec b) {
    EACH_PART {
        a.part[i] = vmaxq_f32(a.part[i], b.part[i]);
    }
    return a;
}

SG_INLINE vec vec_fma(vec a, vec b, vec c) {
    EACH_PART {
        c.part[i] = vfmaq_f32(c.part[i], b.part[i], a.part[i]);
    }
    return c;
}

SG_INLINE vec vec_if_greater(vec a, vec b, vec yes, vec no) {
    EACH_PART {
        no.part[i] = vbslq_f32(vcgtq_f32(a.part[i], b.part[i]), yes.part[i], no.part[i]);
    }
    return no;
}

SG_INLINE vec vec_copy_sign(vec magnitude, vec sign) {
    EACH_PART {
        magnitude.part[i] = vbslq_f32(vdupq_n_u32(0x80000000U), sign.part[i], magnitude.part[i]);
    }
    return magnitude;
}

SG_INLINE vec vec_shift_to_exponent(vec value) {
    EACH_PART {
        value.part[i] =
            vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(value.part[i]), 23));
    }
    return value;
}

SG_INLINE vec vec_load_float16(const uint16_t *from) {
    vec result;
    EACH_PART {
        result.part[i] = vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from + 4 * i)));
    }
    return result;
}

SG_INLINE void vec_store_float16(uint16_t *to, vec value) {
    EACH_PART {
        vst1_u16(to + 4 * i, vreinterpret_u16_f16(vcvt_f16_f32(value.part[i])));
    }
}

#endif
