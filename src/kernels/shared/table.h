/* The kernels that every instruction set gets by including this after its registers.h. */
#ifndef SG_KERNELS_SHARED_TABLE_H
#define SG_KERNELS_SHARED_TABLE_H

#include <string.h>

#include "kernels/shared/activations.h"
#include "kernels/shared/arrays.h"
#include "kernels/shared/attention.h"
#include "kernels/shared/lstm_cell.h"
#include "kernels/shared/matmul_float32.h"
#include "kernels/shared/norms.h"
#include "kernels/shared/scan.h"
#include "kernels/shared/soft_targets.h"
#include "kernels/shared/softmax.h"
#include "kernels/shared/softmax_row.h"

#define SHARED_KERNELS                                                                             \
    .float32 = &microkernel_float32, .summarize = summarize, .differentiate = differentiate,       \
    .summarize_row = summarize_row, .differentiate_row = differentiate_row,                        \
    .from_bfloat16 = from_bfloat16, .from_float16 = from_float16, .to_bfloat16 = to_bfloat16,      \
    .to_float16 = to_float16, .accumulate = accumulate, .accumulate_float64 = accumulate_float64,  \
    .add_scaled = add_scaled, .dot = dot, .survey = survey, .subtract = subtract,                  \
    .cell_forward = cell_forward, .cell_backward = cell_backward,                                  \
    .transpose_logits = transpose_logits, .largest = largest,                                      \
    .multiply_float64 = multiply_float64, .soft_moments = soft_moments,                            \
    .soft_cross_entropy = soft_cross_entropy, .soft_divergence = soft_divergence,                  \
    .soft_gradient = soft_gradient, .units_forward = units_forward,                                \
    .units_backward = units_backward, .normalize = normalize,                                      \
    .normalize_backward = normalize_backward, .rotate = rotate, .attend = attend,                  \
    .attend_backward = attend_backward

#endif
