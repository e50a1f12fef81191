/* Chooses the sizes of a product's tasks and slices, and of the threads' scratch for them. */
#ifndef SG_OPS_MATMUL_SIZING_H
#define SG_OPS_MATMUL_SIZING_H

#include "ops/matmul/matmul.h"

enum { SG_TASK_ROW_MULTIPLE = 12 }; /* of every vector microtile's rows */

/* The size that cuts `size` evenly into the fewest parts of at most `most`. */
static inline int64_t sg_even_part(int64_t size, int64_t most, int64_t multiple) {
    most = sg_max(most / multiple, 1) * multiple;
    size = sg_max(size, 1);
    return sg_round_up(sg_ceil_div(size, sg_ceil_div(size, most)), multiple);
}

/* Lowers task_rows and task_columns to the size with which `threads` threads finish soonest. Large
 * tasks fetch less, and small ones are shared more evenly. task_rows is a multiple of
 * `row_multiple`, before and after. */
void sg_balance_tasks(sg_matmul *matmul, int row_multiple, int threads);

/* The slice_depth that cuts `depth` evenly into the fewest slices that suit the microkernel. */
int sg_even_slice_depth(const sg_microkernel *microkernel, int64_t depth);

/* Scratch for `threads` threads. `sums` is the most task_rows * task_columns of the products that
 * will use it. `words` is the most task_rows (for A) or task_columns (for B) times the words in
 * slice_depth. */
sg_matmul_scratch *sg_take_matmul_scratch(sg_workspace *workspace, int threads, int64_t sums,
                                          int64_t words);

#endif
