/* The registers of NEON. generic/registers.h says what each name means. */
#ifndef SG_KERNELS_NEON_REGISTERS_H
#define SG_KERNELS_NEON_REGISTERS_H

#include <arm_neon.h>

/* Five rows take 20 registers for sums, 4 for the panel and 5 for broadcasts; six would spill. */
enum { MICROTILE_ROWS = 5, MICROTILE_VECTORS = 1 };
enum { MAX_STEPS = 192, TASK_TOKENS = 192, PEAK_SUMS = 6 };

typedef float32x4_t reg;
#define REG_LANES 4

#define reg_load vld1q_f32
#define reg_store vst1q_f32
#define reg_load_float16(from) vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)))
#define reg_store_float16(to, a) vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(a)))
#define reg_set vdupq_n_f32
#define reg_add vaddq_f32
#define reg_sub vsubq_f32
#define reg_mul vmulq_f32
#define reg_div vdivq_f32
#define reg_max vmaxq_f32
#define reg_fma(a, b, c) vfmaq_f32(c, b, a)
#define reg_if_greater(a, b, yes, no) vbslq_f32(vcgtq_f32(a, b), yes, no)
#define reg_copy_sign(a, sign) vbslq_f32(vdupq_n_u32(0x80000000U), sign, a)
#define reg_shift_to_exponent(a) vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(a), 23))

typedef float64x2_t reg64;
#define REG64_LANES 2
#define reg64_load vld1q_f64
#define reg64_store vst1q_f64
#define reg64_set vdupq_n_f64
#define reg64_fma(a, b, c) vfmaq_f64(c, a, b)

#endif
