#include "ops/layers/product_tasks.h"

#include "base/sizes.h"
#include "kernels/kernels.h"

enum {
    MOST_ROWS = 192,    /* of a task, whose sums and slices should fit a core's L2 cache */
    MOST_COLUMNS = 256, /* likewise */
    ROW_MULTIPLE = 12,  /* of every microtile's rows */
    /* The time to fetch a task's operands, in rows and columns of the result. */
    FETCH_ROWS = 6,
    FETCH_COLUMNS = 12,
};

/* The size that cuts `size` evenly into the fewest parts of at most `most`. */
static int64_t even_part(int64_t size, int64_t most, int64_t multiple) {
    most = sg_max(most / multiple, 1) * multiple;
    size = sg_max(size, 1);
    return sg_round_up(sg_ceil_div(size, sg_ceil_div(size, most)), multiple);
}

/* The time of a block, in elements of the result, if each thread takes its share of the tasks. */
static double block_time(const sg_product_tasks *tasks, int64_t rows, int64_t columns,
                         int threads) {
    const int64_t count = sg_ceil_div(rows, tasks->rows) * sg_ceil_div(columns, tasks->columns);
    const double fetching =
        (1.0 + (double)FETCH_ROWS / tasks->rows) * (1.0 + (double)FETCH_COLUMNS / tasks->columns);
    /* Threads run at different speeds, so each also waits for a part of another's last task. */
    const double rounds = (double)sg_ceil_div(count, threads) + (threads > 1 ? 0.25 : 0.0);
    return rounds * tasks->rows * tasks->columns * fetching;
}

sg_product_tasks sg_cut_product(const sg_product_sizes *sizes) {
    /* A few rows use each packed column only once, so their block should stay in the cache. */
    const int64_t room = sizes->rows <= SG_FEW_ROWS ? SG_MIB / 2 * sizes->threads
                                                    : sg_max(16, sizes->threads) * SG_MIB;
    const int64_t most_rows = sizes->row_bytes > 0 ? room / sizes->row_bytes : SG_MAX_SIZE;
    const int64_t most_columns = sizes->column_bytes > 0 ? room / sizes->column_bytes : SG_MAX_SIZE;
    const int64_t least_columns =
        sizes->rows <= SG_FEW_ROWS ? SG_PANEL_MULTIPLE * sizes->threads : MOST_COLUMNS;
    sg_product_tasks best = {
        .block_rows = even_part(sizes->rows, sg_max(most_rows, MOST_ROWS), SG_PANEL_MULTIPLE),
        .block_columns =
            even_part(sizes->columns, sg_max(most_columns, least_columns), SG_PANEL_MULTIPLE),
    };
    const int64_t rows = sg_clamp(sizes->rows, 1, best.block_rows);
    const int64_t columns = sg_clamp(sizes->columns, 1, best.block_columns);
    /* A task has to start a panel of a packed left operand. */
    const int multiple = sizes->row_bytes > 0 ? SG_PANEL_MULTIPLE : ROW_MULTIPLE;
    double least_time = 0.0;
    sg_product_tasks each = best;
    for (int width = MOST_COLUMNS; width > 0; width -= SG_PANEL_MULTIPLE) {
        for (int height = MOST_ROWS; height > 0; height -= multiple) {
            each.rows = (int)even_part(rows, height, multiple);
            each.columns = (int)even_part(columns, width, SG_PANEL_MULTIPLE);
            const double time = block_time(&each, rows, columns, sizes->threads);
            if (best.rows == 0 || time < least_time) {
                best = each;
                least_time = time;
            }
        }
    }
    return best;
}
