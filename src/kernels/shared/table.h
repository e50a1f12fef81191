/* The kernels that every instruction set gets by defining the vector type. */
#ifndef SG_KERNELS_SHARED_TABLE_H
#define SG_KERNELS_SHARED_TABLE_H

#include <string.h>

#include "kernels/shared/arrays.h"
#include "kernels/shared/cell.h"
#include "kernels/shared/matmul_float32.h"
#include "kernels/shared/row.h"
#include "kernels/shared/scan.h"
#include "kernels/shared/strip.h"

#define SHARED_KERNELS                                                                             \
    .float32 = &matmul_float32, .summarize = summarize, .differentiate = differentiate,            \
    .summarize_piece = summarize_piece, .differentiate_piece = differentiate_piece,                \
    .from_bfloat16 = from_bfloat16, .from_float16 = from_float16, .to_bfloat16 = to_bfloat16,      \
    .to_float16 = to_float16, .fold = fold, .fold_wide = fold_wide, .add_scaled = add_scaled,      \
    .dot = dot, .survey = survey, .subtract = subtract, .cell_forward = cell_forward,              \
    .cell_backward = cell_backward

#endif
