/* `vec` is SG_LANES floats, in as many registers as that takes. The rest of this folder is written
 * in it. An instruction set's registers.h comes first, and supplies the type `reg` and the reg_
 * operations; generic/registers.h says what they mean. */
#ifndef SG_KERNELS_SHARED_VECTOR_H
#define SG_KERNELS_SHARED_VECTOR_H

#include <string.h>

#include "base/compiler.h"
#include "kernels/kernels.h"

typedef struct vec {
    reg part[SG_LANES / REG_LANES];
} vec;

#if REG_LANES == 1
/* For single floats, compilers make the best code from rolled loops and from whole copies. */
#define EACH_PART for (ptrdiff_t i = 0; i < SG_LANES; i++)
/* For a long function of vectors. A copy in every caller would take a minute to compile. */
#define LONG_INLINE SG_OUT_OF_LINE

SG_INLINE vec vec_load(const void *from) {
    vec result;
    memcpy(&result, from, sizeof result);
    return result;
}

SG_INLINE void vec_store(void *to, vec value) {
    memcpy(to, &value, sizeof value);
}
#else
#define EACH_PART SG_UNROLL for (ptrdiff_t i = 0; i < SG_LANES / REG_LANES; i++)
#define LONG_INLINE SG_INLINE

SG_INLINE vec vec_load(const void *from) {
    vec result;
    EACH_PART {
        result.part[i] = reg_load((const float *)from + i * REG_LANES);
    }
    return result;
}

SG_INLINE void vec_store(void *to, vec value) {
    EACH_PART {
        reg_store((float *)to + i * REG_LANES, value.part[i]);
    }
}
#endif

SG_INLINE vec vec_load_float16(const uint16_t *from) {
    vec result;
    EACH_PART {
        result.part[i] = reg_load_float16(from + i * REG_LANES);
    }
    return result;
}

SG_INLINE void vec_store_float16(uint16_t *to, vec value) {
    EACH_PART {
        reg_store_float16(to + i * REG_LANES, value.part[i]);
    }
}

SG_INLINE vec vec_set(float value) {
    vec result;
    EACH_PART {
        result.part[i] = reg_set(value);
    }
    return result;
}

SG_INLINE vec vec_add(vec a, vec b) {
    EACH_PART {
        a.part[i] = reg_add(a.part[i], b.part[i]);
    }
    return a;
}

SG_INLINE vec vec_sub(vec a, vec b) {
    EACH_PART {
        a.part[i] = reg_sub(a.part[i], b.part[i]);
    }
    return a;
}

SG_INLINE vec vec_mul(vec a, vec b) {
    EACH_PART {
        a.part[i] = reg_mul(a.part[i], b.part[i]);
    }
    return a;
}

SG_INLINE vec vec_div(vec a, vec b) {
    EACH_PART {
        a.part[i] = reg_div(a.part[i], b.part[i]);
    }
    return a;
}

SG_INLINE vec vec_max(vec a, vec b) {
    EACH_PART {
        a.part[i] = reg_max(a.part[i], b.part[i]);
    }
    return a;
}

SG_INLINE vec vec_fma(vec a, vec b, vec c) {
#if defined(reg_fma)
    EACH_PART {
        c.part[i] = reg_fma(a.part[i], b.part[i], c.part[i]);
    }
    return c;
#else
    return vec_add(vec_mul(a, b), c);
#endif
}

SG_INLINE vec vec_if_greater(vec a, vec b, vec yes, vec no) {
    EACH_PART {
        a.part[i] = reg_if_greater(a.part[i], b.part[i], yes.part[i], no.part[i]);
    }
    return a;
}

SG_INLINE vec vec_copy_sign(vec a, vec sign) {
    EACH_PART {
        a.part[i] = reg_copy_sign(a.part[i], sign.part[i]);
    }
    return a;
}

SG_INLINE vec vec_shift_to_exponent(vec a) {
    EACH_PART {
        a.part[i] = reg_shift_to_exponent(a.part[i]);
    }
    return a;
}

#endif
