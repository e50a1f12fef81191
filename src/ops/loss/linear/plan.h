/* How the [tokens, vocabulary] logits are cut up.
 *
 *   chunk  tokens that are packed together, and whose logits are kept together
 *   slab   tiles of the vocabulary
 *   block  tokens of a chunk; threads meet after each step on one slab and one block
 *   cell   one tile by one span of a block's tokens: a task, and an operand of later products
 *
 * The plan follows from shapes, dtypes and the budget. It never depends on the threads, so neither
 * does the order of any sum. */
#ifndef SG_OPS_LOSS_LINEAR_PLAN_H
#define SG_OPS_LOSS_LINEAR_PLAN_H

#include "ops/loss/job.h"

/* Columns of the hidden size in one task of a gradient product. */
enum { SG_WIDTH = 192 };

typedef struct sg_plan {
    const sg_matmul *matmul;
    /* Only the input's gradient is wanted, so it is summed while the softmax is still growing. */
    bool online;
    bool wide_input_sums; /* float64, where the inputs have float32's precision */
    int span;
    int64_t tiles; /* in the vocabulary */
    int64_t slab_tiles;
    int64_t block;
    int64_t chunk;
    int64_t input_sum_rows; /* a chunk's at least; more lets a small one be summed in parts */
    int64_t head_sum_rows;  /* float32 sums behind 16-bit head gradients: none, a slab's or all */
    int64_t kept_bytes;     /* room for logits between forward and backward */
    int64_t least_budget;
} sg_plan;

/* The other fields are valid only if the job's budget is at least least_budget. */
sg_plan sg_plan_linear(const sg_job *job);

/* Rows of a cell are a vector longer than their data, which spreads them over the cache's sets. */
static inline int64_t sg_cell_bytes(int span) {
    return (int64_t)SG_TILE * (span + SG_LANES + SG_LANES / 2) * SG_WORD;
}

/* Exponentials take half the room of products, but not every gradient can be had from them. */
bool sg_can_keep_exponentials(const sg_job *job, const sg_matmul *gradient_matmul);
int64_t sg_kept_strip_bytes(const sg_job *job, bool exponentials);

#endif
