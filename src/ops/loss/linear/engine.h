/* The state of one fused linear loss, which the files of this folder share. plan.h has the terms.
 *
 * Each tile takes up to three matrix products, where G is the gradient of its logits:
 *
 *   logits.T [entries, tokens]         = weight [entries, hidden] @ input.T      (tile.c)
 *   input gradient [tokens, hidden]   += G [tokens, entries] @ weight            (gradients.c)
 *   weight gradient [entries, hidden] += G.T @ input [tokens, hidden]            (gradients.c)
 *
 * G is 0 at each token's label. That one term is added separately, in float64. */
#ifndef SG_OPS_LOSS_LINEAR_ENGINE_H
#define SG_OPS_LOSS_LINEAR_ENGINE_H

#include "ops/loss/linear/plan.h"
#include "ops/loss/softmax.h"
#include "ops/matmul/sizing.h"

/* What is needed to finish one token's gradients, once G has been multiplied. */
typedef struct sg_token_state {
    double label;   /* the gradient of the label's raw logit */
    double total;   /* what the gradients of all its raw logits should sum to, without a softcap */
    double factor;  /* 1, except that an online G still has to be multiplied by this */
    double rounded; /* the sum of its row of G, as that was rounded for the products */
    double exact;   /* the same sum before rounding; with a softcap */
    float rescale;  /* 1, except that online it shrinks the earlier sums to a new maximum */
} sg_token_state;

typedef struct sg_engine {
    const sg_job *job;
    const sg_kernels *kernels;
    sg_plan plan;
    const sg_microkernel *gradient_microkernel; /* the plan's, or float32 if tokens are few */
    const sg_matmul_scratch *scratch;
    sg_rows weight; /* [vocab, hidden] */
    sg_rows ones;   /* [chunk, 1]: stands for the input in the bias's gradient */

    /* The current chunk. */
    int64_t done;             /* live tokens in earlier chunks */
    int64_t count;            /* live tokens in this one */
    sg_token *tokens;         /* [count] */
    sg_totals *totals;        /* [count] */
    sg_record *records;       /* [count] */
    sg_token_state *states;   /* [count] */
    sg_gradient_terms *terms; /* [count / SG_LANES] */
    sg_rows input;            /* [count, hidden], where they lie in the caller's tensor */
    int64_t *offsets;         /* [count], for input.offsets */
    sg_panels packed_input;   /* [count, hidden] */
    sg_panels packed_input_t; /* [hidden, count] */
    sg_panels packed_ones;    /* [task_tokens, 1], which every slice reads again */
    sg_rows input_sums;       /* [splits * count, hidden], in float32 or float64 */
    int64_t splits;

    /* The current tile. */
    sg_softmax_sums *sums; /* [tile_ranges, block / SG_LANES] */
    float *factors;        /* [tile_ranges, block]: online, exp(range's max - running max) */
    char *logit_gradients; /* G: [tile_ranges, block / task_tokens, sg_task_gradient_bytes] */
    float *weight_sums;    /* [head_sum_rows, hidden] */
    float *bias_sums;      /* [head_sum_rows] */

    /* The logits of the vocabulary's first ranges, from forward. */
    char *kept; /* [kept_ranges, kept_vectors, sg_kept_vector_bytes] */
    int64_t kept_bytes;
    int64_t kept_ranges;
    int64_t kept_vectors;
    int64_t kept_first_vector; /* where the current chunk starts */
    bool kept_exponentials;
} sg_engine;

/* Functions that take a tile count ranges, entries and tokens from its start. */
typedef struct sg_tile {
    const sg_engine *engine;
    int64_t first_entry;
    int64_t first_token; /* in the chunk */
    int64_t entries;
    int64_t tokens;
    sg_panels by_token; /* G [tokens, entries], as the left operand of a product */
    sg_panels by_entry; /* G.T, likewise */
} sg_tile;

/* The sums of the SG_LANES tokens that include `token`. */
static inline sg_softmax_sums *sg_sums_at(const sg_tile *tile, int64_t range, int64_t token) {
    return tile->engine->sums + (range * tile->engine->plan.block + token) / SG_LANES;
}

/* Adds one range to a token's `rounded` and `exact`. */
static inline void sg_count_rounding(const sg_tile *tile, int64_t range, int64_t token,
                                     double factor) {
    const sg_softmax_sums *sums = sg_sums_at(tile, range, token);
    sg_token_state *state = &tile->engine->states[tile->first_token + token];
    state->rounded += factor * sums->rounded[token % SG_LANES];
    if (tile->engine->job->problem.softcap != 0) {
        state->exact += factor * sums->exact[token % SG_LANES];
    }
}

/* tokens.c: the work on a chunk that does not go through the vocabulary, in this order. */
sg_status sg_start_chunk(sg_engine *engine, int64_t count);
sg_status sg_finish_stats(const sg_engine *engine);
void sg_find_token_gradients(const sg_engine *engine);
sg_status sg_write_input_gradient(const sg_engine *engine);

/* tile.c: the first adds a tile to its tokens' totals, and online also writes G. The second writes
 * G, from logits that were kept or that it computes again. */
sg_status sg_summarize_tile(const sg_tile *tile);
sg_status sg_differentiate_tile(const sg_tile *tile);

/* gradients.c: multiplies G into the gradients that are wanted. */
sg_status sg_multiply_gradients(const sg_tile *tile);

#endif
