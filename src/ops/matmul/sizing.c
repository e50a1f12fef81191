#include "ops/matmul/sizing.h"

/* The time to fetch a task's operands, in rows and columns of the result. */
enum { FETCH_ROWS = 6, FETCH_COLUMNS = 12 };

/* In elements of the result, if each thread takes its share of the tasks. */
static double time_of(const sg_matmul *matmul, int rows, int columns, int threads) {
    const int64_t parts = sg_ceil_div(matmul->rows, rows) * sg_ceil_div(matmul->columns, columns);
    const int64_t rounds = sg_ceil_div(sg_max(matmul->splits, 1) * parts, threads);
    /* Tasks at the result's edges are smaller, so all rounds but one count at the mean size. */
    const double mean = (double)matmul->rows * (double)matmul->columns / (double)sg_max(parts, 1);
    /* Threads run at different speeds, so each also waits for a part of another's last task. */
    const double last = (threads > 1 ? 1.25 : 1.0) * rows * columns;
    const double fetching =
        (1.0 + (double)FETCH_ROWS / rows) * (1.0 + (double)FETCH_COLUMNS / columns);
    return ((double)(rounds - 1) * mean + last) * fetching;
}

void sg_balance_tasks(sg_matmul *matmul, int row_multiple, int threads) {
    const int most_rows = matmul->task_rows;
    double least_time = -1.0;
    for (int width = matmul->task_columns; width > 0; width -= SG_PANEL_MULTIPLE) {
        const int columns = (int)sg_even_part(matmul->columns, width, SG_PANEL_MULTIPLE);
        for (int height = most_rows; height > 0; height -= row_multiple) {
            const int rows = (int)sg_even_part(matmul->rows, height, row_multiple);
            const double time = time_of(matmul, rows, columns, threads);
            if (least_time < 0.0 || time < least_time) {
                matmul->task_rows = rows;
                matmul->task_columns = columns;
                least_time = time;
            }
        }
    }
}

sg_matmul_scratch *sg_take_matmul_scratch(sg_workspace *workspace, int threads, int64_t sums,
                                          int64_t words) {
    sg_matmul_scratch *all = sg_workspace_take(workspace, threads, sizeof *all);
    for (int thread = 0; thread < threads; thread++) {
        sg_matmul_scratch scratch;
        scratch.sums = sg_workspace_take(workspace, sums, sizeof(float));
        scratch.packed = sg_workspace_take(workspace, words, SG_WORD);
        if (all != NULL) {
            all[thread] = scratch;
        }
    }
    return all;
}

int sg_even_slice_depth(const sg_microkernel *microkernel, int64_t depth) {
    const int64_t steps = sg_max(sg_words(microkernel, depth), 1);
    const int64_t slices = sg_ceil_div(steps, microkernel->max_steps);
    return (int)sg_ceil_div(steps, slices) * microkernel->per_word;
}
