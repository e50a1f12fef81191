/* Matrix products of float32 words. */
#ifndef SG_KERNELS_SHARED_MATMUL_FLOAT32_H
#define SG_KERNELS_SHARED_MATMUL_FLOAT32_H

#include "kernels/shared/microkernel.h"
#include "kernels/shared/softmax.h"

enum { THIN_VECTORS = SG_PANEL_MULTIPLE / SG_LANES };

static void multiply_float32(const sg_microtile *microtile) {
    multiply_any_size(microtile, vec_fma);
}

/* For panels that are one vector wide. It sums `size.vectors` of them from panel `first` on. */
SG_INLINE void multiply_panels(sg_microtile microtile, ptrdiff_t stride, int first,
                               microtile_size size) {
    vec sums[SG_THIN_ROWS][THIN_VECTORS];
    SG_UNROLL
    for (int index = 0; index < SG_THIN_ROWS * THIN_VECTORS; index++) {
        sums[index / THIN_VECTORS][index % THIN_VECTORS] = vec_set(0.0F);
    }
    const char *a = microtile.a;
    const char *b = microtile.b + first * stride;
    for (int step = 0; step < microtile.steps; step++, a += microtile.a_step, b += STEP_BYTES) {
        SG_UNROLL
        for (int row = 0; row < size.rows; row++) {
            const vec word = vec_broadcast_word(a + row * microtile.a_row);
            SG_UNROLL
            for (int panel = 0; panel < size.vectors; panel++) {
                sums[row][panel] = vec_fma(word, vec_load(b + panel * stride), sums[row][panel]);
            }
        }
    }
    microtile.c += first * microtile.c_vector;
    SG_UNROLL
    for (int row = 0; row < size.rows; row++) {
        store_microtile_row(&microtile, row, sums[row], size.vectors);
    }
}

static void multiply_thin_float32(const sg_microtile *microtile, ptrdiff_t stride) {
    const sg_lines ahead = microtile->ahead;
    for (int run = 0; run < ahead.runs; run++) {
        for (ptrdiff_t line = 0; line < ahead.lines; line++) {
            SG_PREFETCH(ahead.data + run * ahead.stride + line * SG_CACHE_LINE);
        }
    }
    if (microtile->rows == 1) {
        multiply_panels(*microtile, stride, 0, (microtile_size){1, THIN_VECTORS});
        return;
    }
    for (int first = 0; first < THIN_VECTORS; first += THIN_VECTORS / 2) {
        multiply_panels(*microtile, stride, first, (microtile_size){2, THIN_VECTORS / 2});
    }
}

static float peak_float32(int rounds) {
    return peak_loop(rounds, vec_fma);
}

static void pack_step_float32(char *to, ptrdiff_t stride, const void *even, const void *odd,
                              int columns) {
    (void)odd;
    const float *from = even;
    int column = 0;
    for (; column + SG_LANES <= columns; column += SG_LANES) {
        vec_store(panel_vector(to, stride, column), vec_load(from + column));
    }
    if (column < columns) {
        char *last = panel_vector(to, stride, column);
        vec_store(last, vec_set(0.0F));
        memcpy(last, from + column, sizeof *from * (size_t)(columns - column));
    }
}

/* With one value a word the two layouts are the same, so by_token serves both products. */
static void pack_logits_float32(const float *values, int rows, const sg_logit_panels *to,
                                float *sums) {
    char *operand = to->by_token;
    const ptrdiff_t step = to->token_step;
    for (int row = 0; row < rows; row++) {
        SG_PREFETCH(operand + row * step + SG_VECTOR_BYTES); /* for the next tokens */
        vec_store(operand + row * step, load_row(values, row));
    }
    vec_store(sums, sum_rows(values, rows));
}

static const sg_microkernel microkernel_float32 = {
    .multiply = multiply_float32,
    .multiply_thin = MICROTILE_VECTORS == 1 && REG_LANES > 1 ? multiply_thin_float32 : NULL,
    .pack_logits = pack_logits_float32,
    .pack_step = pack_step_float32,
    .pack_lanes = pack_lanes,
    .peak = peak_float32,
    .peak_operations = PEAK_OPERATIONS,
    .dtype = SG_FLOAT32,
    .per_word = 1,
    .rows = MICROTILE_ROWS,
    .columns = MICROTILE_COLUMNS,
    .max_steps = MAX_STEPS,
    .task_tokens = TASK_TOKENS,
};

#endif
