/* Reads and writes pieces of the rows of a caller's matrix, whatever its dtype and strides. */
#ifndef SG_OPS_MATMUL_ROWS_H
#define SG_OPS_MATMUL_ROWS_H

#include "runtime/tensor.h"

/* The most values in a piece. Pieces live on the stack. */
enum { SG_PIECE = 512 };

typedef struct sg_rows {
    const sg_kernels *kernels;
    char *data;
    const int64_t *offsets; /* where each row starts, in elements; NULL: at row * row_stride */
    int64_t row_stride;
    int64_t column_stride;
    int dtype;
    int round_to; /* a 16-bit dtype that values pass through when read, or SG_NONE */
} sg_rows;

/* A rectangle of a matrix. */
typedef struct sg_block {
    int64_t row;
    int64_t column;
    int rows;
    int columns;
} sg_block;

/* The rows of a matrix. With more than two dimensions, the caller sets `offsets`. A vector counts
 * as one row. */
sg_rows sg_rows_of(const sg_kernels *kernels, const sg_tensor *tensor, int round_to);

static inline char *sg_row_address(const sg_rows *rows, int64_t row, int64_t column) {
    const int64_t start = rows->offsets != NULL ? rows->offsets[row] : row * rows->row_stride;
    return rows->data + (start + column * rows->column_stride) * sg_dtype_size(rows->dtype);
}

/* Whether pieces can be used as `dtype` where they lie. */
static inline bool sg_rows_are(const sg_rows *rows, int dtype) {
    return rows->dtype == dtype && rows->column_stride == 1 && rows->round_to == SG_NONE;
}

/* Each returns the piece: in place if it can, or else in `buffer`. Rows read as bfloat16 hold that
 * dtype or are rounded to it. */
const float *sg_read_piece(const sg_rows *rows, int64_t row, int64_t column, int count,
                           float *buffer);
const uint16_t *sg_read_bfloat16_piece(const sg_rows *rows, int64_t row, int64_t column, int count,
                                       uint16_t *buffer);

void sg_write_piece(const sg_rows *rows, int64_t row, int64_t column, int count,
                    const float *values);

#endif
