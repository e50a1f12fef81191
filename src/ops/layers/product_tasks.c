#include "ops/layers/product_tasks.h"

#include "ops/matmul/sizing.h"

enum {
    MOST_ROWS = 192,    /* of a task, whose sums and slices should fit a core's L2 cache */
    MOST_COLUMNS = 256, /* likewise */
};

sg_product_tasks sg_cut_product(const sg_product_sizes *sizes) {
    /* A few rows use each packed column only once, so their block should stay in the cache. */
    const int64_t room = sizes->rows <= SG_FEW_ROWS ? SG_MIB / 2 * sizes->threads
                                                    : sg_max(16, sizes->threads) * SG_MIB;
    const int64_t most_rows = sizes->row_bytes > 0 ? room / sizes->row_bytes : SG_MAX_SIZE;
    const int64_t most_columns = sizes->column_bytes > 0 ? room / sizes->column_bytes : SG_MAX_SIZE;
    const int64_t least_columns =
        sizes->rows <= SG_FEW_ROWS ? SG_PANEL_MULTIPLE * sizes->threads : MOST_COLUMNS;
    const int64_t block_rows =
        sg_even_part(sizes->rows, sg_max(most_rows, MOST_ROWS), SG_PANEL_MULTIPLE);
    const int64_t block_columns =
        sg_even_part(sizes->columns, sg_max(most_columns, least_columns), SG_PANEL_MULTIPLE);
    sg_matmul block = {.rows = sg_clamp(sizes->rows, 1, block_rows),
                       .columns = sg_clamp(sizes->columns, 1, block_columns),
                       .task_rows = MOST_ROWS,
                       .task_columns = MOST_COLUMNS};
    /* A task should start a panel of a packed left operand. */
    sg_balance_tasks(&block, sizes->row_bytes > 0 ? SG_PANEL_MULTIPLE : SG_TASK_ROW_MULTIPLE,
                     sizes->threads);
    return (sg_product_tasks){block_rows, block_columns, block.task_rows, block.task_columns};
}
