/* The kernel set for AVX-512 with BF16: that of AVX-512, and products of bfloat16 pairs. */
#include "kernels/avx512/registers.h"

#include "kernels/avx512bf16/pairs.h"
#include "kernels/shared/kept.h"
#include "kernels/shared/table.h"

SG_INLINE vec vec_dot_pairs(vec a, vec b, vec sum) {
    return (vec){{_mm512_dpbf16_ps(sum.part[0], ((pairs){.words = a.part[0]}).bfloat16,
                                   ((pairs){.words = b.part[0]}).bfloat16)}};
}

static void multiply_bfloat16(const sg_microtile *microtile) {
    multiply_any_size(microtile, vec_dot_pairs);
}

static float peak_bfloat16(int rounds) {
    return peak_loop(rounds, vec_dot_pairs);
}

static const sg_microkernel microkernel_bfloat16 = {
    .multiply = multiply_bfloat16,
    .pack_logits = pack_logits_bfloat16,
    .pack_step = pack_step_bfloat16,
    .pack_lanes = pack_lanes,
    .peak = peak_bfloat16,
    .peak_operations = 2 * PEAK_OPERATIONS,
    .dtype = SG_BFLOAT16,
    .per_word = 2,
    .rows = MICROTILE_ROWS,
    .columns = MICROTILE_COLUMNS,
    .max_steps = 160,
    .task_tokens = 256,
};

const sg_kernels sg_kernels_avx512bf16 = {
    .name = "avx512bf16",
    .bfloat16 = &microkernel_bfloat16,
    .differentiate_kept = differentiate_kept,
    SHARED_KERNELS,
};
