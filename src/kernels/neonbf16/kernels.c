/* The kernel set for NEON with BF16: that of NEON, and bfloat16 products by BFMMLA.
 *
 * That instruction adds two steps to a block of two rows by two columns. Each of its operands holds
 * both words of the first row or column, and then both of the second. */
#include "kernels/neon/registers.h"

#include "kernels/neonbf16/pairs.h"
#include "kernels/shared/kept.h"
#include "kernels/shared/table.h"

/* 24 registers hold sums, 3 hold A, and 4 are left for B. */
enum { ROW_PAIRS = 3, COLUMN_PAIRS = SG_LANES / 2 };

SG_INLINE reg multiply_block(reg sum, uint32x4_t a, uint32x4_t b) {
    return vbfmmlaq_f32(sum, vreinterpretq_bf16_u32(a), vreinterpretq_bf16_u32(b));
}

/* Two words that are `stride` bytes apart. With `steps` 1, the second is zero. */
SG_INLINE uint32x2_t load_two_steps(const char *from, ptrdiff_t stride, int steps) {
    if (steps == 2 && stride == SG_WORD) {
        return vreinterpret_u32_u8(vld1_u8((const uint8_t *)from));
    }
    uint32_t first;
    uint32_t second = 0;
    memcpy(&first, from, SG_WORD);
    if (steps == 2) {
        memcpy(&second, from + stride, SG_WORD);
    }
    return (uint32x2_t){first, second};
}

/* Callers pass constants where they can, so the compiler makes one unrolled loop for each. */
typedef struct loop_shape {
    int row_pairs;
    ptrdiff_t a_step;
} loop_shape;

/* Adds step `step` and, if `steps` is 2, the one after it. */
SG_INLINE void multiply_steps(reg sums[ROW_PAIRS][COLUMN_PAIRS], const char *const a[2 * ROW_PAIRS],
                              ptrdiff_t step, const char *b, loop_shape shape, int steps) {
    uint32x4_t rows[ROW_PAIRS];
    SG_UNROLL
    for (ptrdiff_t down = 0; down < shape.row_pairs; down++) {
        const ptrdiff_t offset = step * shape.a_step;
        rows[down] = vcombine_u32(load_two_steps(a[2 * down] + offset, shape.a_step, steps),
                                  load_two_steps(a[2 * down + 1] + offset, shape.a_step, steps));
    }
    const uint32_t *words = (const uint32_t *)b + step * SG_LANES;
    EACH_PART {
        const uint32x4_t first = vld1q_u32(words + i * REG_LANES);
        const uint32x4_t second =
            steps == 2 ? vld1q_u32(words + SG_LANES + i * REG_LANES) : vdupq_n_u32(0);
        const uint32x4x2_t columns = vzipq_u32(first, second);
        SG_UNROLL
        for (int down = 0; down < shape.row_pairs; down++) {
            sums[down][2 * i] = multiply_block(sums[down][2 * i], rows[down], columns.val[0]);
            sums[down][2 * i + 1] =
                multiply_block(sums[down][2 * i + 1], rows[down], columns.val[1]);
        }
    }
}

SG_INLINE void store_row_pair(const sg_microtile *microtile, int row, const reg *blocks) {
    vec first;
    vec second;
    EACH_PART {
        first.part[i] = vcombine_f32(vget_low_f32(blocks[2 * i]), vget_low_f32(blocks[2 * i + 1]));
        second.part[i] =
            vcombine_f32(vget_high_f32(blocks[2 * i]), vget_high_f32(blocks[2 * i + 1]));
    }
    store_microtile_row(microtile, row, &first, 1);
    if (row + 1 < microtile->rows) {
        store_microtile_row(microtile, row + 1, &second, 1);
    }
}

SG_INLINE void multiply_pairs(const sg_microtile *given, loop_shape shape) {
    const sg_microtile microtile = *given;
    const char *a[2 * ROW_PAIRS];
    reg sums[ROW_PAIRS][COLUMN_PAIRS];
    SG_UNROLL
    for (int row = 0; row < 2 * ROW_PAIRS; row++) {
        a[row] = microtile.a + (row < microtile.rows ? row : 0) * microtile.a_row;
        SG_UNROLL
        for (int block = 0; block < COLUMN_PAIRS; block++) {
            sums[row / 2][block] = reg_set(0.0F);
        }
    }
    _Static_assert(SG_STEPS_PER_LINE == 2, "one line is prefetched for each pair of steps");
    int step = 0;
    for (int run = 0; run < microtile.ahead.runs; run++) {
        const char *line = microtile.ahead.data + run * microtile.ahead.stride;
        for (int left = microtile.ahead.lines; left > 0; left--, line += SG_CACHE_LINE, step += 2) {
            SG_PREFETCH(line);
            multiply_steps(sums, a, step, microtile.b, shape, 2);
        }
    }
    for (; step + 2 <= microtile.steps; step += 2) {
        multiply_steps(sums, a, step, microtile.b, shape, 2);
    }
    if (step < microtile.steps) {
        multiply_steps(sums, a, step, microtile.b, shape, 1);
    }
    SG_UNROLL
    for (int down = 0; down < shape.row_pairs; down++) {
        store_row_pair(&microtile, 2 * down, sums[down]);
    }
}

SG_INLINE void multiply_any_rows(const sg_microtile *microtile, ptrdiff_t a_step) {
    if (microtile->rows <= 2) {
        multiply_pairs(microtile, (loop_shape){1, a_step});
    } else if (microtile->rows <= 4) {
        multiply_pairs(microtile, (loop_shape){2, a_step});
    } else {
        multiply_pairs(microtile, (loop_shape){ROW_PAIRS, a_step});
    }
}

static void multiply_bfloat16(const sg_microtile *microtile) {
    if (microtile->a_step == SG_WORD) {
        multiply_any_rows(microtile, SG_WORD);
    } else {
        multiply_any_rows(microtile, microtile->a_step);
    }
}

SG_INLINE vec vec_multiply_blocks(vec a, vec b, vec sum) {
    EACH_PART {
        sum.part[i] = multiply_block(sum.part[i], vreinterpretq_u32_f32(a.part[i]),
                                     vreinterpretq_u32_f32(b.part[i]));
    }
    return sum;
}

static float peak_bfloat16(int rounds) {
    return peak_loop(rounds, vec_multiply_blocks);
}

static const sg_microkernel microkernel_bfloat16 = {
    .multiply = multiply_bfloat16,
    .pack_logits = pack_logits_bfloat16,
    .pack_step = pack_step_bfloat16,
    .pack_lanes = pack_lanes,
    .peak = peak_bfloat16,
    .peak_operations = 4 * PEAK_OPERATIONS,
    .dtype = SG_BFLOAT16,
    .per_word = 2,
    .rows = 2 * ROW_PAIRS,
    .columns = MICROTILE_COLUMNS,
    .max_steps = MAX_STEPS,
    .task_tokens = TASK_TOKENS,
};

const sg_kernels sg_kernels_neonbf16 = {
    .name = "neonbf16",
    .bfloat16 = &microkernel_bfloat16,
    .differentiate_kept = differentiate_kept,
    SHARED_KERNELS,
};
