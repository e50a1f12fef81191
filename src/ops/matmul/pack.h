/* Packs a caller's matrices into the panels that a microkernel reads, and converts them to its
 * dtype on the way. In C = A @ B, A is the left operand and B is the right one. */
#ifndef SG_OPS_MATMUL_PACK_H
#define SG_OPS_MATMUL_PACK_H

#include "base/sizes.h"
#include "runtime/rows.h"
#include "runtime/workspace.h"

/* The most regions of memory that are prefetched during one slice of a product. */
enum { SG_REGIONS = 4 };

/* Where the words of a packed operand lie. Strides are in bytes. */
typedef struct sg_panels {
    char *data;
    ptrdiff_t stride; /* from one row of A, or one column of B, to the next */
    ptrdiff_t step;   /* from one word of the depth to the next */
    int64_t width;    /* rows of A or columns of B in a panel; 0 if one panel has them all */
    ptrdiff_t panel_stride;
    int64_t depth; /* 0 if a panel has the whole depth, or else the product's slice_depth */
    ptrdiff_t depth_stride;
} sg_panels;

/* The same operand from row or column `index` and from depth `k` on. */
static inline sg_panels sg_panels_at(const sg_microkernel *microkernel, const sg_panels *panels,
                                     int64_t index, int64_t k) {
    sg_panels at = *panels;
    if (at.width > 0) {
        at.data += index / at.width * at.panel_stride;
        index %= at.width;
    }
    if (at.depth > 0) {
        at.data += k / at.depth * at.depth_stride;
        k %= at.depth;
    }
    at.data += index * at.stride + sg_words(microkernel, k) * at.step;
    return at;
}

/* The rows from `first` on as A, where they lie. They must be contiguous, in the microkernel's
 * dtype, and padded with a zero to a whole word. */
static inline sg_panels sg_left_panel(const sg_rows *rows, int64_t first) {
    return (sg_panels){.data = sg_row_address(rows, first, 0),
                       .stride = rows->row_stride * sg_dtype_size(rows->dtype),
                       .step = SG_WORD};
}

/* The layout of B: panels of [steps, microkernel->columns] words, one after the other. As A, the
 * same panels stand for the transpose of that matrix. */
static inline sg_panels sg_right_panels(const sg_microkernel *microkernel, char *data,
                                        int64_t depth) {
    const ptrdiff_t step = (ptrdiff_t)microkernel->columns * SG_WORD;
    return (sg_panels){.data = data,
                       .stride = SG_WORD,
                       .step = step,
                       .width = microkernel->columns,
                       .panel_stride = sg_mul(sg_words(microkernel, depth), step)};
}

/* Room in the workspace for B [depth, columns] in that layout. */
sg_panels sg_take_panels(sg_workspace *workspace, const sg_microkernel *microkernel, int64_t depth,
                         int64_t columns);

/* from[rect] as A: where it lies if it can be used there, or else copied to `buffer`, which holds
 * [rect.rows, words in rect.columns] words. */
sg_panels sg_pack_left(const sg_microkernel *microkernel, const sg_rows *from, sg_rect rect,
                       char *buffer);

/* B[k:, column:] = from[rect], padded with zeros to whole vectors and words. `k` starts a word, and
 * `column` a vector. */
void sg_pack_right(const sg_microkernel *microkernel, const sg_rows *from, sg_rect rect,
                   const sg_panels *to, int64_t k, int64_t column);

/* B[:, rect.row:] = from[rect].T, padded likewise. rect.row starts a vector; rect.column is 0. */
void sg_pack_right_transposed(const sg_microkernel *microkernel, const sg_rows *from, sg_rect rect,
                              const sg_panels *to);

#endif
