/* A register in plain C, which is one float. Every instruction set's registers.h defines these same
 * names, with the meanings that they have here. */
#ifndef SG_KERNELS_GENERIC_REGISTERS_H
#define SG_KERNELS_GENERIC_REGISTERS_H

#include <math.h>

#include "base/half.h"

/* The microtile's size, max_steps and task_tokens of sg_microkernel, and how many independent sums
 * it takes to keep the multiply-add units busy. */
enum { MICROTILE_ROWS = 2, MICROTILE_VECTORS = 1 };
enum { MAX_STEPS = 192, TASK_TOKENS = 192, PEAK_SUMS = 3 };

typedef float reg;
#define REG_LANES 1

/* The others also define reg_load and reg_store, which need no alignment, and reg_fma(a, b, c),
 * which is a * b + c with one rounding. */
#define reg_load_float16(from) sg_from_float16(*(from))
#define reg_store_float16(to, a) (*(to) = sg_to_float16(a))
#define reg_set(value) (value)
#define reg_add(a, b) ((a) + (b))
#define reg_sub(a, b) ((a) - (b))
#define reg_mul(a, b) ((a) * (b))
#define reg_div(a, b) ((a) / (b))
/* NaN if b is NaN. If only a is, an instruction set may give b or NaN. */
#define reg_max(a, b) ((a) > (b) ? (a) : (b))
#define reg_if_greater(a, b, yes, no) ((a) > (b) ? (yes) : (no))
#define reg_copy_sign copysignf
/* Moves a float's lowest eight bits into its exponent. */
#define reg_shift_to_exponent(a) sg_bits_float(sg_float_bits(a) << 23)

/* A register of doubles. They hold floats, whose products are exact, so fusing changes nothing. */
typedef double reg64;
#define REG64_LANES 1
#define reg64_load(from) (*(from))
#define reg64_store(to, a) (*(to) = (a))
#define reg64_set(value) (value)
#define reg64_fma(a, b, c) ((a) * (b) + (c))

#endif
