/* Reads and writes the rows of a caller's matrix, whatever its dtype and strides. */
#ifndef SG_RUNTIME_ROWS_H
#define SG_RUNTIME_ROWS_H

#include "runtime/tensor.h"

/* Long rows are worked through this many values at a time, in buffers on the stack. */
enum { SG_ROW_BUFFER = 512 };

/* A view of a matrix; absent if its dtype is SG_NONE. Strides and offsets count elements. */
typedef struct sg_rows {
    const sg_kernels *kernels;
    char *data;
    const int64_t *offsets; /* [rows]: where each starts; or NULL for row * row_stride */
    int64_t row_stride;
    int64_t column_stride;
    int dtype;
    int round_to; /* a 16-bit dtype that values are rounded to when they are read, or SG_NONE */
} sg_rows;

/* matrix[row : row + rows, column : column + columns] */
typedef struct sg_rect {
    int64_t row;
    int64_t column;
    int rows;
    int columns;
} sg_rect;

/* Memory to prefetch: `rows` runs of `bytes` bytes, which start `stride` bytes apart. */
typedef struct sg_region {
    const char *data;
    ptrdiff_t stride;
    int64_t bytes;
    int64_t rows;
} sg_region;

/* The rows of a tensor. A vector is one row. With more than two dimensions, set `offsets` too. */
sg_rows sg_rows_of(const sg_kernels *kernels, const sg_tensor *tensor, int round_to);

/* A matrix of the library's own, whose rows are contiguous. */
static inline sg_rows sg_rows_at(const sg_kernels *kernels, void *data, int dtype, int64_t stride) {
    return (sg_rows){kernels, data, NULL, stride, 1, dtype, SG_NONE};
}

static inline char *sg_row_address(const sg_rows *rows, int64_t row, int64_t column) {
    const int64_t start = rows->offsets != NULL ? rows->offsets[row] : row * rows->row_stride;
    return rows->data + (start + column * rows->column_stride) * sg_dtype_size(rows->dtype);
}

/* rows[first:], of a matrix that has no `offsets`. */
static inline sg_rows sg_rows_from(const sg_rows *rows, int64_t first) {
    sg_rows rest = *rows;
    rest.data = sg_row_address(rows, first, 0);
    return rest;
}

/* Whether the rows can be used as arrays of `dtype` without a copy. */
static inline bool sg_rows_are(const sg_rows *rows, int dtype) {
    return rows->dtype == dtype && rows->column_stride == 1 && rows->round_to == SG_NONE;
}

/* The memory of a rectangle. It is empty unless the rows are contiguous and evenly spaced. */
static inline sg_region sg_region_of(const sg_rows *rows, sg_rect rect) {
    const int64_t size = sg_dtype_size(rows->dtype);
    const bool regular = rows->column_stride == 1 && rows->offsets == NULL;
    return (sg_region){sg_row_address(rows, rect.row, rect.column), rows->row_stride * size,
                       rect.columns * size, regular ? rect.rows : 0};
}

/* Prefetches rows[row, column : column + count], unless that is absent or has gaps. */
SG_INLINE void sg_prefetch_row(const sg_rows *rows, int64_t row, int64_t column, int count) {
    if (rows->dtype != SG_NONE && rows->column_stride == 1) {
        const char *start = sg_row_address(rows, row, column);
        for (int64_t at = 0; at < count * sg_dtype_size(rows->dtype); at += SG_CACHE_LINE) {
            SG_PREFETCH(start + at);
        }
    }
}

/* For a loop over a rectangle's rows, which are too short for the hardware to prefetch. */
SG_INLINE void sg_prefetch_later_row(const sg_rows *rows, sg_rect rect, int64_t row) {
    enum { DISTANCE = 6 };
    if (row + DISTANCE < rect.rows) {
        sg_prefetch_row(rows, rect.row + row + DISTANCE, rect.column, rect.columns);
    }
}

/* In what follows, "the values" are rows[row, column : column + count]. */

/* Each returns the values: where they lie if they can be used there, or else converted in `buffer`.
 * The second rounds to bfloat16, and takes a count of at most SG_ROW_BUFFER. */
const float *sg_read_row(const sg_rows *rows, int64_t row, int64_t column, int count,
                         float *buffer);
const uint16_t *sg_read_bfloat16_row(const sg_rows *rows, int64_t row, int64_t column, int count,
                                     uint16_t *buffer);

/* to = the values, padded with zeros to whole vectors. An absent matrix gives only zeros. */
void sg_copy_row(const sg_rows *rows, int64_t row, int64_t column, int count, float *to);

/* to += the values, unless the matrix is absent. The count is at most SG_ROW_BUFFER. */
void sg_add_row(const sg_rows *rows, int64_t row, int64_t column, int count, float *to);

/* Overwrites the values, rounding to the matrix's dtype, unless the matrix is absent. */
void sg_write_row(const sg_rows *rows, int64_t row, int64_t column, int count, const float *values);

#endif
