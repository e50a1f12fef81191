/* A tile's logits: their product, whose epilogue does the softmax's arithmetic.
 *
 * The product is taken transposed, so that each lane of a vector is one token. The head is then
 * read where it lies, and no maximum or sum has to cross lanes. */
#include <math.h>

#include "ops/loss/linear/engine.h"
#include "runtime/parallel.h"

/* Goes through one task, SG_LANES tokens at a time. */
typedef struct task_cursor {
    const sg_tile *tile;
    int64_t entry; /* the task's first */
    int64_t token; /* the first of the current tokens */
    sg_logits logits;
    sg_softmax_sums *sums;
    char *kept; /* where these logits are kept, or NULL */
    float bias[SG_RANGE];
    float class_weight[SG_RANGE];
    float slopes[SG_RANGE * SG_LANES];
} task_cursor;

/* The product for some of a tile's entries, and what to do with its logits. */
typedef struct logits_product {
    const sg_tile *tile;
    int64_t entry;
    int64_t entries;
    bool compute; /* or else the driver only hands out the tasks, and `visit` reads kept logits */
    void (*visit)(const task_cursor *at);
} logits_product;

static void start_task(task_cursor *at, int entries) {
    const sg_engine *engine = at->tile->engine;
    const sg_problem *problem = &engine->job->problem;
    const int64_t first = at->tile->first_entry + at->entry;
    at->logits = (sg_logits){
        .slopes = problem->softcap != 0 ? at->slopes : NULL,
        .class_weight = sg_smoothing_weights(engine->job, first, entries, at->class_weight),
        .rows = entries,
        .softcap = (float)problem->softcap,
    };
    for (int lane = 0; lane < SG_LANES; lane++) {
        at->logits.scale[lane] = (float)problem->logit_scale;
    }
    if (sg_present(&problem->bias)) {
        const sg_rows bias = sg_bias_of(engine->job);
        at->logits.bias = sg_read_row(&bias, 0, first, entries, at->bias);
    }
}

static void move_to(task_cursor *at, int64_t token) {
    const sg_tile *tile = at->tile;
    const sg_engine *engine = tile->engine;
    const int64_t first = tile->first_entry + at->entry;
    const sg_token *tokens = engine->tokens + tile->first_token + token;
    for (int lane = 0; lane < SG_LANES; lane++) {
        const int64_t row = token + lane < tile->tokens ? tokens[lane].label - first : -1;
        at->logits.label[lane] = row >= 0 && row < at->logits.rows ? (int)row : -1;
    }
    const bool has_own_scales = sg_present(&engine->job->problem.token_scale);
    for (int lane = 0; has_own_scales && lane < SG_LANES && token + lane < tile->tokens; lane++) {
        at->logits.scale[lane] = (float)sg_scale_at(engine->job, tokens[lane].position);
    }
    at->token = token;
    at->sums = sg_sums_at(tile, at->entry / SG_RANGE, token);
    at->kept = NULL;
    if (first / SG_RANGE < engine->kept_ranges) {
        const int64_t vector = engine->kept_first_vector + (tile->first_token + token) / SG_LANES;
        at->kept = engine->kept + (first / SG_RANGE * engine->kept_vectors + vector) *
                                      sg_kept_vector_bytes(engine->job, engine->kept_exponentials);
    }
}

static void visit_task(const void *data, const sg_matmul_task *task) {
    const logits_product *product = data;
    task_cursor at;
    at.tile = product->tile;
    at.entry = product->entry + task->rect.row;
    start_task(&at, task->rect.rows);
    /* With no product to read, all tokens can use the same buffer, which stays in the L1 cache. */
    const ptrdiff_t stride = product->compute ? task->vector_stride : 0;
    for (int64_t token = 0; token < task->rect.columns; token += SG_LANES) {
        at.logits.values = task->sums + token / SG_LANES * stride;
        move_to(&at, task->rect.column + token);
        product->visit(&at);
    }
}

static sg_status visit_logits(logits_product product) {
    const sg_tile *tile = product.tile;
    const sg_engine *engine = tile->engine;
    const sg_microkernel *microkernel = engine->plan.microkernel;
    const int64_t hidden = engine->job->hidden;
    const sg_rows weight = sg_rows_from(&engine->weight, tile->first_entry + product.entry);
    sg_matmul matmul = {
        .microkernel = microkernel,
        .rows = product.entries,
        .columns = tile->tokens,
        .depth = product.compute ? hidden : 0,
        .a.matrix = &weight,
        .b.panels = sg_panels_at(microkernel, &engine->packed_input_t, tile->first_token, 0),
        .c = {.by_vector = true, .accumulate = !product.compute},
        .task_rows = SG_RANGE,
        .task_columns = engine->plan.task_tokens,
        /* Whole cache lines of each of the head's rows. */
        .slice_depth = (int)sg_round_up(sg_even_slice_depth(microkernel, hidden),
                                        (int64_t)SG_LANES * microkernel->per_word),
        .epilogue = visit_task,
        .data = &product,
        .scratch = engine->scratch,
    };
    sg_balance_tasks(&matmul, SG_RANGE, engine->job->call->threads);
    return sg_run_matmul(engine->job->call, &matmul);
}

/* Rounds the current values and stores them in G. */
static void pack_gradients(const task_cursor *at) {
    const sg_tile *tile = at->tile;
    const sg_microkernel *microkernel = tile->engine->gradient_microkernel;
    sg_logit_panels to = {.token_step = tile->by_token.step, .entry_row = tile->by_entry.stride};
    to.by_token = sg_panels_at(microkernel, &tile->by_token, at->token, at->entry).data;
    if (sg_wants_head(tile->engine->job)) {
        to.by_entry = sg_panels_at(microkernel, &tile->by_entry, at->entry, at->token).data;
    }
    microkernel->pack_logits(at->logits.values, at->logits.rows, &to, at->sums->rounded);
}

/* ---- Forward --------------------------------------------------------------------------------- */

static void summarize(const task_cursor *at) {
    const sg_engine *engine = at->tile->engine;
    const sg_logits *logits = &at->logits;
    if (at->kept != NULL && !engine->kept_exponentials) {
        memcpy(at->kept, logits->values, (size_t)logits->rows * SG_VECTOR_BYTES);
    }
    engine->kernels->summarize(logits, sg_wanted_sums(engine->job), at->sums);
    if (at->kept != NULL && engine->kept_exponentials) {
        const sg_logit_panels to = {at->kept + SG_VECTOR_BYTES, NULL, SG_VECTOR_BYTES, 0};
        memcpy(at->kept, at->sums->max, SG_VECTOR_BYTES);
        engine->gradient_microkernel->pack_logits(logits->values, logits->rows, &to,
                                                  at->sums->rounded);
    }
    if (engine->plan.online) {
        pack_gradients(at);
    }
}

/* Online, G holds exp(z - range's max). This finds the factors that bring it, and the sums from
 * earlier tiles, to the token's new running maximum. */
static void rescale_token(const sg_tile *tile, int64_t token, float old_max) {
    const sg_engine *engine = tile->engine;
    const double max = engine->totals[tile->first_token + token].max;
    sg_token_state *state = &engine->states[tile->first_token + token];
    state->rescale = max == old_max ? 1.0F : (float)exp(old_max - max);
    state->rounded *= state->rescale;
    state->exact *= state->rescale;
    for (int64_t range = 0; range * SG_RANGE < tile->entries; range++) {
        float *factor = &engine->factors[range * engine->plan.block + token];
        if (max != old_max) {
            *factor = (float)exp(sg_sums_at(tile, range, token)->max[token % SG_LANES] - max);
        }
        sg_count_rounding(tile, range, token, *factor);
    }
}

/* Adds the sums of the tile's ranges, in order, to the totals of SG_LANES tokens. */
static void merge_task(const void *data, sg_task task) {
    const sg_tile *tile = data;
    const sg_engine *engine = tile->engine;
    const int64_t first = task.begin;
    const int lanes = (int)(task.end - task.begin);
    sg_totals *totals = engine->totals + tile->first_token + first;
    float old_max[SG_LANES];
    for (int lane = 0; lane < lanes; lane++) {
        old_max[lane] = totals[lane].max;
    }
    for (int64_t range = 0; range * SG_RANGE < tile->entries; range++) {
        const sg_softmax_sums *sums = sg_sums_at(tile, range, first);
        const int64_t entry = tile->first_entry + range * SG_RANGE;
        for (int lane = 0; lane < lanes; lane++) {
            const double factor = sg_add_range(engine->job, &totals[lane], sums, lane, entry);
            if (engine->plan.online) {
                engine->factors[range * engine->plan.block + first + lane] = (float)factor;
            }
        }
    }
    for (int lane = 0; engine->plan.online && lane < lanes; lane++) {
        rescale_token(tile, first + lane, old_max[lane]);
    }
}

sg_status sg_summarize_tile(const sg_tile *tile) {
    SG_TRY(visit_logits((logits_product){tile, 0, tile->entries, true, summarize}));
    return sg_parallel_for(tile->engine->job->call, tile->tokens, SG_LANES, merge_task, tile);
}

/* ---- Backward -------------------------------------------------------------------------------- */

static void differentiate(const task_cursor *at) {
    const sg_engine *engine = at->tile->engine;
    const sg_logits *logits = &at->logits;
    const sg_gradient_terms *terms = &engine->terms[(at->tile->first_token + at->token) / SG_LANES];
    if (at->kept != NULL && engine->kept_exponentials) {
        memcpy(at->sums->max, at->kept, SG_VECTOR_BYTES);
        engine->kernels->differentiate_kept(logits, terms, at->sums->max,
                                            at->kept + SG_VECTOR_BYTES);
    } else {
        if (at->kept != NULL) {
            memcpy(logits->values, at->kept, (size_t)logits->rows * SG_VECTOR_BYTES);
        }
        engine->kernels->differentiate(logits, terms, at->sums);
    }
    pack_gradients(at);
}

sg_status sg_differentiate_tile(const sg_tile *tile) {
    const int64_t kept =
        sg_clamp(tile->engine->kept_ranges * SG_RANGE - tile->first_entry, 0, tile->entries);
    SG_TRY(visit_logits((logits_product){tile, 0, kept, false, differentiate}));
    if (kept == tile->entries) {
        return SG_OK;
    }
    return visit_logits((logits_product){tile, kept, tile->entries - kept, true, differentiate});
}
