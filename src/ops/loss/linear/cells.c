/* A cell of logits: its product, then the softmax's arithmetic while it is still in the cache. */
#include <math.h>

#include "ops/loss/linear/engine.h"
#include "runtime/parallel.h"

enum { STRIP_FLOATS = SG_TILE * SG_LANES, VECTOR_BYTES = SG_LANES * SG_WORD };

/* What the strips of a cell share. */
typedef struct cell_work {
    const sg_step *step;
    sg_cell cell;
    sg_strip strip;
    bool kept;
    float bias[SG_TILE];
    float class_weight[SG_TILE];
    float slopes[STRIP_FLOATS];
} cell_work;

static sg_cell cell_of_task(const sg_step *step, int64_t task) {
    return sg_cell_at(step, task / step->spans, task % step->spans);
}

/* The operands of the product over `columns` columns of the hidden size, from `column` on. */
static sg_block weight_block(const sg_job *job, const sg_cell *cell, int64_t column, int columns) {
    return (sg_block){cell->first_entry, column, cell->entries,
                      (int)sg_min(columns, job->hidden - column)};
}

static sg_panels token_panels(const sg_engine *engine, const sg_cell *cell, int64_t column) {
    const sg_matmul *matmul = engine->plan.matmul;
    sg_panels panels = engine->by_token;
    panels.data += cell->first_token / matmul->panel * panels.stride +
                   sg_words(matmul, column) * matmul->panel * SG_WORD;
    return panels;
}

static void look_ahead(const sg_engine *engine, const sg_cell *cell, sg_block block,
                       sg_product *product) {
    const sg_matmul *matmul = engine->plan.matmul;
    const sg_panels panels = token_panels(engine, cell, block.column);
    product->ahead[0] = sg_weight_region(engine, block);
    product->ahead[1] = (sg_region){panels.data, panels.stride,
                                    sg_words(matmul, block.columns) * matmul->panel * SG_WORD,
                                    sg_ceil_div(cell->tokens, matmul->panel)};
}

/* Leaves the products in the thread's block, strip after strip. */
static void multiply_logits(const sg_step *step, int64_t task, const sg_thread_scratch *scratch) {
    const sg_engine *engine = step->engine;
    const sg_job *job = engine->job;
    const sg_matmul *matmul = engine->plan.matmul;
    const sg_cell cell = cell_of_task(step, task);
    const int64_t words = sg_words(matmul, job->hidden);
    const int64_t depth = sg_ceil_div(words, sg_ceil_div(words, matmul->depth));
    const int columns = (int)sg_round_up(depth, SG_LANES) * matmul->per_word;
    for (int64_t column = 0; column < job->hidden; column += columns) {
        const sg_block block = weight_block(job, &cell, column, columns);
        sg_product product = {
            .a = sg_pack_left(matmul, &engine->weight, block, scratch->operand),
            .b = token_panels(engine, &cell, column),
            .c = scratch->block,
            .c_row = SG_LANES,
            .c_vector = STRIP_FLOATS,
            .rows = cell.entries,
            .columns = cell.tokens,
            .steps = (int)sg_words(matmul, block.columns),
            .accumulate = column > 0,
        };
        if (column + columns < job->hidden) {
            look_ahead(engine, &cell, weight_block(job, &cell, column + columns, columns),
                       &product);
        } else if (task + 1 < step->tiles * step->spans) {
            const sg_cell next = cell_of_task(step, task + 1);
            look_ahead(engine, &next, weight_block(job, &next, 0, columns), &product);
        }
        sg_multiply(matmul, &product);
    }
}

static void start_cell(cell_work *work, const sg_step *step, int64_t task) {
    const sg_engine *engine = step->engine;
    const sg_problem *problem = &engine->job->problem;
    const sg_cell cell = cell_of_task(step, task);
    work->step = step;
    work->cell = cell;
    work->kept = step->first_tile + cell.tile < engine->kept_tiles;
    work->strip = (sg_strip){
        .slopes = problem->softcap != 0 ? work->slopes : NULL,
        .class_weight =
            sg_smoothing_weights(engine->job, cell.first_entry, cell.entries, work->class_weight),
        .rows = cell.entries,
        .scale = (float)problem->logit_scale,
        .softcap = (float)problem->softcap,
    };
    if (sg_present(&problem->bias)) {
        const sg_rows bias = sg_rows_of(engine->kernels, &problem->bias, (int)problem->round_to);
        work->strip.bias = sg_read_piece(&bias, 0, cell.first_entry, cell.entries, work->bias);
    }
}

/* In what follows, `offset` is that of a strip's first token within the cell. */
static void start_strip(cell_work *work, int offset, float *values) {
    const sg_cell *cell = &work->cell;
    const sg_token *tokens = work->step->engine->tokens + cell->first_token + offset;
    work->strip.values = values;
    for (int lane = 0; lane < SG_LANES; lane++) {
        const int64_t row =
            offset + lane < cell->tokens ? tokens[lane].label - cell->first_entry : -1;
        work->strip.target[lane] = row >= 0 && row < cell->entries ? (int)row : -1;
    }
}

static char *kept_strip(const cell_work *work, int offset) {
    const sg_engine *engine = work->step->engine;
    const int64_t tile = work->step->first_tile + work->cell.tile;
    const int64_t strip = engine->kept_first_strip + (work->cell.first_token + offset) / SG_LANES;
    return engine->kept + (tile * engine->kept_strips + strip) *
                              sg_kept_strip_bytes(engine->job, engine->kept_exponentials);
}

static void emit_strip(const cell_work *work, int offset, sg_strip_sums *sums) {
    const sg_engine *engine = work->step->engine;
    const sg_matmul *matmul = engine->gradient_matmul;
    sg_strip_operands to = sg_cell_operands(work->step, &work->cell);
    to.by_token += (ptrdiff_t)offset * SG_WORD;
    to.by_entry =
        sg_wants_head(engine->job) ? to.by_entry + sg_words(matmul, offset) * SG_WORD : NULL;
    matmul->emit(work->strip.values, work->strip.rows, &to, sums->rounded);
}

static void summarize_task(const void *data, int64_t task, int thread) {
    const sg_step *step = data;
    const sg_engine *engine = step->engine;
    const sg_thread_scratch *scratch = &engine->scratch[thread];
    cell_work work;
    start_cell(&work, step, task);
    multiply_logits(step, task, scratch);
    for (int offset = 0; offset < work.cell.tokens; offset += SG_LANES) {
        sg_strip_sums *sums = sg_sums_at(step, work.cell.tile, work.cell.first_token + offset);
        start_strip(&work, offset, scratch->block + (ptrdiff_t)offset * SG_TILE);
        if (work.kept && !engine->kept_exponentials) {
            memcpy(kept_strip(&work, offset), work.strip.values,
                   (size_t)work.strip.rows * VECTOR_BYTES);
        }
        engine->kernels->summarize(&work.strip, sg_wanted_sums(engine->job), sums);
        if (work.kept && engine->kept_exponentials) {
            char *kept = kept_strip(&work, offset);
            const sg_strip_operands to = {kept + VECTOR_BYTES, NULL, VECTOR_BYTES, 0};
            memcpy(kept, sums->max, VECTOR_BYTES);
            engine->gradient_matmul->emit(work.strip.values, work.strip.rows, &to, sums->rounded);
        }
        if (engine->plan.online) {
            emit_strip(&work, offset, sums);
        }
    }
}

/* Online, a token's sums and the slab's cells are all brought to its new maximum. */
static void rescale_token(const sg_step *step, int64_t token, float old_max) {
    const sg_engine *engine = step->engine;
    const double max = engine->totals[token].max;
    const int lane = (int)(token % SG_LANES);
    sg_token_state *state = &engine->states[token];
    state->keep = max == old_max ? 1.0F : (float)exp(old_max - max);
    state->rounded *= state->keep;
    state->exact *= state->keep;
    for (int64_t tile = 0; tile < step->tiles; tile++) {
        const sg_strip_sums *sums = sg_sums_at(step, tile, token);
        float *factor = sg_factors_at(step, tile, token);
        if (max != old_max) {
            *factor = (float)exp(sums->max[lane] - max);
        }
        sg_count_rounding(engine->job, state, sums, lane, *factor);
    }
}

static void merge_task(const void *data, int64_t strip, int thread) {
    (void)thread;
    const sg_step *step = data;
    const sg_engine *engine = step->engine;
    const int64_t first = step->first_token + strip * SG_LANES;
    const int lanes = (int)sg_min(SG_LANES, step->tokens - strip * SG_LANES);
    float old_max[SG_LANES];
    for (int lane = 0; lane < lanes; lane++) {
        old_max[lane] = engine->totals[first + lane].max;
    }
    for (int64_t tile = 0; tile < step->tiles; tile++) {
        const sg_strip_sums *sums = sg_sums_at(step, tile, first);
        for (int lane = 0; lane < lanes; lane++) {
            const double factor = sg_add_tile(engine->job, &engine->totals[first + lane], sums,
                                              lane, (step->first_tile + tile) * SG_TILE);
            if (engine->plan.online) {
                *sg_factors_at(step, tile, first + lane) = (float)factor;
            }
        }
    }
    for (int lane = 0; engine->plan.online && lane < lanes; lane++) {
        rescale_token(step, first + lane, old_max[lane]);
    }
}

sg_status sg_summarize_logits(const sg_step *step) {
    sg_call *call = step->engine->job->call;
    SG_TRY(sg_parallel_for(call, step->tiles * step->spans, summarize_task, step));
    return sg_parallel_for(call, sg_ceil_div(step->tokens, SG_LANES), merge_task, step);
}

static void differentiate_task(const void *data, int64_t task, int thread) {
    const sg_step *step = data;
    const sg_engine *engine = step->engine;
    const sg_thread_scratch *scratch = &engine->scratch[thread];
    cell_work work;
    start_cell(&work, step, task);
    if (!work.kept) {
        multiply_logits(step, task, scratch);
    }
    for (int offset = 0; offset < work.cell.tokens; offset += SG_LANES) {
        const int64_t token = work.cell.first_token + offset;
        const sg_strip_terms *terms = &engine->terms[token / SG_LANES];
        sg_strip_sums *sums = sg_sums_at(step, work.cell.tile, token);
        start_strip(&work, offset, scratch->block + (work.kept ? 0 : (ptrdiff_t)offset * SG_TILE));
        if (work.kept && engine->kept_exponentials) {
            const char *kept = kept_strip(&work, offset);
            memcpy(sums->max, kept, VECTOR_BYTES);
            engine->kernels->differentiate_kept(&work.strip, terms, sums->max, kept + VECTOR_BYTES);
        } else {
            if (work.kept) {
                memcpy(work.strip.values, kept_strip(&work, offset),
                       (size_t)work.strip.rows * VECTOR_BYTES);
            }
            engine->kernels->differentiate(&work.strip, terms, sums);
        }
        emit_strip(&work, offset, sums);
    }
}

sg_status sg_differentiate_logits(const sg_step *step) {
    return sg_parallel_for(step->engine->job->call, step->tiles * step->spans, differentiate_task,
                           step);
}
