/* Matrix products of float32 words. */
#ifndef SG_KERNELS_SHARED_MATMUL_FLOAT32_H
#define SG_KERNELS_SHARED_MATMUL_FLOAT32_H

#include "kernels/shared/micro_product.h"
#include "kernels/shared/strip.h"

static void multiply_float32(const sg_micro_product *product) {
    multiply_any_size(product, vec_fma);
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
static void emit_float32(const float *values, int rows, const sg_strip_operands *to, float *sums) {
    char *operand = to->by_token;
    const ptrdiff_t step = to->token_step;
    for (int row = 0; row < rows; row++) {
        SG_PREFETCH(operand + row * step + VECTOR_BYTES); /* the next strip's */
        vec_store(operand + row * step, load_row(values, row));
    }
    vec_store(sums, sum_rows(values, rows));
}

static const sg_matmul matmul_float32 = {
    .multiply = multiply_float32,
    .emit = emit_float32,
    .pack_step = pack_step_float32,
    .pack_lanes = pack_lanes,
    .peak = peak_float32,
    .peak_operations = PEAK_OPERATIONS,
    .per_word = 1,
    .rows = TILE_ROWS,
    .panel = PANEL,
    .depth = DEPTH,
    .span = SPAN,
};

#endif
