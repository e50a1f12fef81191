/* Cuts a product's result into blocks, and those into tasks. No result depends on either. */
#ifndef SG_OPS_LAYERS_PRODUCT_TASKS_H
#define SG_OPS_LAYERS_PRODUCT_TASKS_H

#include <stdint.h>

/* A product with no more rows has one task for all of them. */
enum { SG_FEW_ROWS = 64 };

typedef struct sg_product_sizes {
    int64_t rows;
    int64_t columns;
    int64_t row_bytes;    /* of the packed left operands, for one row; 0 if none is packed */
    int64_t column_bytes; /* and of the right ones, for one column */
    int threads;
} sg_product_sizes;

typedef struct sg_product_tasks {
    int64_t block_rows;
    int64_t block_columns;
    int rows;
    int columns; /* at most SG_ROW_BUFFER */
} sg_product_tasks;

sg_product_tasks sg_cut_product(const sg_product_sizes *sizes);

#endif
