/* The state of one fused linear loss, shared by the files of this folder. See plan.h for the terms.
 *
 * Three products do the work, each on the same register tile:
 *   logits           weight rows, read where they lie, times hidden states packed with tokens in
 *                    the lanes
 *   input gradient   a cell of logit gradients, by token, times a packed tile of the weight
 *   weight gradient  the same cell, by entry, times hidden states packed with D in the lanes */
#ifndef SG_OPS_LOSS_LINEAR_ENGINE_H
#define SG_OPS_LOSS_LINEAR_ENGINE_H

#include "ops/loss/linear/plan.h"
#include "ops/loss/softmax.h"
#include "ops/matmul/pack.h"
#include "runtime/sizes.h"

/* What turns a token's sums over the tiles into its gradients. */
typedef struct sg_token_state {
    double target;  /* the gradient of the target's product */
    double total;   /* what the gradients of all its products add up to, without a softcap */
    double factor;  /* multiplies the sums; online, they lack the token's coefficient */
    double rounded; /* the sum of the values that the input gradient's product was given */
    double exact;   /* and of those values before they were rounded; with a softcap */
    float keep;     /* the share of the input gradient's sums that the next slab keeps */
} sg_token_state;

typedef struct sg_thread_scratch {
    float *block;    /* the result of a product: SG_TILE by span */
    char *operand;   /* a packed block of the weight */
    int32_t *chains; /* one for each token of a block */
} sg_thread_scratch;

typedef struct sg_engine {
    const sg_job *job;
    const sg_kernels *kernels;
    sg_plan plan;
    const sg_matmul *gradient_matmul;
    sg_rows input;
    sg_rows weight;

    /* The chunk. Each array has one element a token. */
    int64_t done;  /* live tokens in earlier chunks */
    int64_t count; /* live tokens in this one */
    sg_token *tokens;
    int64_t *offsets; /* of its row of the input */
    sg_totals *totals;
    sg_record *records;
    sg_token_state *states;
    sg_strip_terms *terms; /* one a strip */
    sg_panels by_token;    /* hidden states for the logits */
    sg_panels by_column;   /* hidden states for the weight gradient */
    char *ones;            /* a panel of ones, whose product is the bias gradient */
    void *input_sums;      /* [parts, count, D] */
    int64_t parts;

    /* The slab and block. */
    sg_strip_sums *sums; /* [tiles, strips] */
    float *factors;      /* [tiles, block]: online, from a tile's maximum to the slab's */
    char *cells;         /* [tiles, spans] */
    float *weight_sums;  /* [head_sum_rows, D] */
    float *bias_sums;    /* [head_sum_rows] */

    /* The first kept_tiles tiles of logits: [tiles, kept_strips] strips. */
    char *kept;
    int64_t kept_tiles;
    int64_t kept_strips;
    int64_t kept_first_strip; /* the chunk's */
    bool kept_exponentials;

    sg_thread_scratch *scratch; /* one a thread */
} sg_engine;

/* One slab by one block. Tokens are counted within the chunk. */
typedef struct sg_step {
    const sg_engine *engine;
    int64_t first_tile;
    int64_t tiles;
    int64_t first_token;
    int64_t tokens;
    int64_t spans;
} sg_step;

/* A task's share of a step. `tile` and `span` are counted within the step. */
typedef struct sg_cell {
    int64_t tile;
    int64_t span;
    int64_t first_entry;
    int64_t first_token;
    int entries;
    int tokens;
} sg_cell;

static inline sg_cell sg_cell_at(const sg_step *step, int64_t tile, int64_t span) {
    const int span_tokens = step->engine->plan.span;
    const int64_t entry = (step->first_tile + tile) * SG_TILE;
    return (sg_cell){tile,
                     span,
                     entry,
                     step->first_token + span * span_tokens,
                     (int)sg_min(SG_TILE, step->engine->job->vocab - entry),
                     (int)sg_min(span_tokens, step->tokens - span * span_tokens)};
}

/* Where a cell's values lie as operands of the gradient products. */
static inline sg_strip_operands sg_cell_operands(const sg_step *step, const sg_cell *cell) {
    const sg_engine *engine = step->engine;
    const int span = engine->plan.span;
    char *start = engine->cells + (cell->tile * step->spans + cell->span) * sg_cell_bytes(span);
    const ptrdiff_t token_step = (ptrdiff_t)(span + SG_LANES) * SG_WORD;
    if (engine->gradient_matmul->per_word == 1) {
        return (sg_strip_operands){start, start, token_step, token_step};
    }
    return (sg_strip_operands){start, start + SG_TILE / 2 * token_step, token_step,
                               (ptrdiff_t)(span / 2 + SG_LANES) * SG_WORD};
}

/* The sums of the strip that holds a token. */
static inline sg_strip_sums *sg_sums_at(const sg_step *step, int64_t tile, int64_t token) {
    const int64_t strips = step->engine->plan.block / SG_LANES;
    return step->engine->sums + tile * strips + (token - step->first_token) / SG_LANES;
}

static inline float *sg_factors_at(const sg_step *step, int64_t tile, int64_t token) {
    return step->engine->factors + tile * step->engine->plan.block + (token - step->first_token);
}

/* A block of the weight, for prefetching. Empty unless its rows are contiguous. */
static inline sg_region sg_weight_region(const sg_engine *engine, sg_block block) {
    const sg_rows *weight = &engine->weight;
    const int64_t size = sg_dtype_size(weight->dtype);
    return (sg_region){sg_row_address(weight, block.row, block.column), weight->row_stride * size,
                       block.columns * size, weight->column_stride == 1 ? block.rows : 0};
}

static inline void sg_count_rounding(const sg_job *job, sg_token_state *state,
                                     const sg_strip_sums *sums, int lane, double factor) {
    state->rounded += factor * sums->rounded[lane];
    if (job->problem.softcap != 0) {
        state->exact += factor * sums->exact[lane];
    }
}

/* tokens.c: the work on a chunk that does not involve the vocabulary. */
sg_status sg_start_chunk(sg_engine *engine, int64_t count);
sg_status sg_finish_stats(const sg_engine *engine);
void sg_find_token_gradients(const sg_engine *engine);
sg_status sg_write_input_gradient(const sg_engine *engine);

/* cells.c: fills a step's sums and, for the gradient products, its cells. */
sg_status sg_summarize_logits(const sg_step *step);
sg_status sg_differentiate_logits(const sg_step *step);

/* gradients.c: multiplies a step's cells into the gradients. */
sg_status sg_multiply_gradients(const sg_step *step);

#endif
