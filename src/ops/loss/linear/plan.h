/* How a call's [tokens, vocab] logits are cut up. docs/architecture.md has the diagram.
 *
 *   chunk  tokens whose hidden states are packed together, and whose logits are kept together
 *   block  the tokens of a chunk that one matrix product takes
 *   range  SG_RANGE entries of the vocabulary
 *   tile   the logits that one matrix product makes: a block of tokens by several ranges
 *   task   one thread's part of a tile: at most task_tokens tokens by one range
 *
 * The plan follows from the shapes, the dtypes and the budget. It never depends on the number of
 * threads, so the order of a sum does not either. */
#ifndef SG_OPS_LOSS_LINEAR_PLAN_H
#define SG_OPS_LOSS_LINEAR_PLAN_H

#include "ops/loss/job.h"

enum {
    SG_MAX_BLOCK = 2304,
    SG_TASK_COLUMNS = 192, /* of the hidden size, in one task of a gradient's product */
};

typedef struct sg_plan {
    const sg_microkernel *microkernel;
    /* Only the input needs a gradient, so it is summed in the same pass as the softmax, and is
     * rescaled whenever a token's running maximum rises. FlashAttention does the same. */
    bool online;
    /* The input's gradient is summed over tiles in float64, because the input is float32. */
    bool float64_input_sums;
    int64_t chunk; /* the most tokens in a chunk, in a block and in a task */
    int64_t block;
    int task_tokens;
    int64_t ranges; /* in the vocabulary, and the most in a tile */
    int64_t tile_ranges;
    /* Rows of sums for the input's gradient: one for each token of a chunk, or several times that,
     * so that threads can split the vocabulary between them when there are few tokens. */
    int64_t input_sum_rows;
    /* Rows of float32 sums for a 16-bit head's gradients: none, a tile's entries, or all. */
    int64_t head_sum_rows;
    int64_t kept_bytes; /* room for logits that are kept for the gradients */
    int64_t least_budget;
} sg_plan;

/* If the job's budget is below the plan's least_budget, its other fields are not valid. */
sg_plan sg_plan_linear(const sg_job *job);

/* The room for one task's logit gradients, packed for both gradients' products. Each row has a
 * spare vector, so that the rows do not all map to the same sets of the cache. */
static inline int64_t sg_task_gradient_bytes(int task_tokens) {
    return (int64_t)SG_RANGE * (task_tokens + SG_LANES + SG_LANES / 2) * SG_WORD;
}

/* bfloat16 exponentials take half the room of float32 logits. But the gradients of a softcap and of
 * the entropy need the logits themselves. */
bool sg_can_keep_exponentials(const sg_job *job, const sg_microkernel *gradient_microkernel);

/* The room for what is kept of SG_LANES tokens over one range. */
int64_t sg_kept_vector_bytes(const sg_job *job, bool exponentials);

#endif
