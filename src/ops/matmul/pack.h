/* Turns blocks of a caller's matrix into the operands of a product. Panels are padded with zeros
 * to a whole vector, and an odd bfloat16 value to a whole word. */
#ifndef SG_OPS_MATMUL_PACK_H
#define SG_OPS_MATMUL_PACK_H

#include "ops/matmul/product.h"
#include "ops/matmul/rows.h"

/* The words that hold `values` values. */
static inline int64_t sg_words(const sg_matmul *matmul, int64_t values) {
    return (values + matmul->per_word - 1) / matmul->per_word;
}

/* The block as A, summed over its columns: in place if it can be, or else copied to `buffer`,
 * which holds block.rows * matmul->depth words. */
sg_left sg_pack_left(const sg_matmul *matmul, const sg_rows *from, sg_block block, char *buffer);

/* The block as B, summed over its rows. It has at most SG_PIECE columns. */
void sg_pack_right(const sg_matmul *matmul, const sg_rows *from, sg_block block, sg_panels to);

/* At most SG_LANES whole rows as one vector of B, summed over their `columns`. `to` points at that
 * vector in the panel's first step. */
void sg_pack_right_transposed(const sg_matmul *matmul, const sg_rows *from, int64_t row, int rows,
                              int64_t columns, char *to);

#endif
