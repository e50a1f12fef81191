/* The start and the end of a chunk: packing its hidden states, and each token's own target term. */
#include <float.h>

#include "ops/loss/linear/engine.h"
#include "runtime/parallel.h"

enum {
    /* Tokens in a task of this file. */
    GROUP = SG_LANES,
    /* A step wants this many input gradient tasks, to keep threads evenly loaded. */
    BEST_INPUT_TASKS = 24,
};

static int64_t group_end(const sg_engine *engine, int64_t group) {
    return sg_min((group + 1) * GROUP, engine->count);
}

static sg_status for_each_group(const sg_engine *engine, sg_task task) {
    return sg_parallel_for(engine->job->call, sg_ceil_div(engine->count, GROUP), task, engine);
}

static void pack_task(const void *data, int64_t group, int thread) {
    (void)thread;
    const sg_engine *engine = data;
    const int64_t hidden = engine->job->hidden;
    const int panel = engine->plan.matmul->panel;
    const int64_t first = group * GROUP;
    const int count = (int)(group_end(engine, group) - first);
    if (engine->job->forward || engine->kept_tiles < engine->plan.tiles) {
        sg_pack_right_transposed(engine->plan.matmul, &engine->input, first, count, hidden,
                                 engine->by_token.data + first / panel * engine->by_token.stride +
                                     first % panel * SG_WORD);
    }
    for (int64_t column = 0; engine->by_column.data != NULL && column < hidden;
         column += SG_PIECE) {
        sg_panels to = engine->by_column;
        to.data +=
            column / panel * to.stride + sg_words(engine->gradient_matmul, first) * panel * SG_WORD;
        const sg_block block = {first, column, count, (int)sg_min(SG_PIECE, hidden - column)};
        sg_pack_right(engine->gradient_matmul, &engine->input, block, to);
    }
}

sg_status sg_start_chunk(sg_engine *engine, int64_t count) {
    const sg_job *job = engine->job;
    int64_t position = engine->done > 0 ? engine->tokens[engine->count - 1].position : -1;
    engine->count = count;
    for (int64_t index = 0; index < count; index++) {
        engine->tokens[index] = sg_next_token(job, position + 1);
        position = engine->tokens[index].position;
        engine->offsets[index] = sg_row_offset(&job->problem.input, position);
        if (job->forward) {
            engine->totals[index] = sg_empty_totals();
        } else {
            engine->records[index] = sg_saved_records(job)[position];
        }
        if (job->backward) {
            engine->states[index] = (sg_token_state){.keep = 1.0F};
        }
    }
    const int64_t tasks =
        sg_ceil_div(count, engine->plan.span) * sg_ceil_div(job->hidden, SG_WIDTH);
    engine->parts = sg_min(sg_min(sg_ceil_div(BEST_INPUT_TASKS, tasks), engine->plan.slab_tiles),
                           engine->plan.input_sum_rows / count);
    return for_each_group(engine, pack_task);
}

/* In float64, because a confident token's loss has this number's absolute error as its relative
 * error. */
static double target_product(const sg_engine *engine, int64_t token) {
    const sg_problem *problem = &engine->job->problem;
    const int64_t hidden = engine->job->hidden;
    const int64_t label = engine->tokens[token].label;
    double product = 0.0;
    for (int64_t column = 0; column < hidden; column += SG_PIECE) {
        float input[SG_PIECE];
        float weight[SG_PIECE];
        const int count = (int)sg_min(SG_PIECE, hidden - column);
        product += engine->kernels->dot(
            sg_read_piece(&engine->input, token, column, count, input),
            sg_read_piece(&engine->weight, label, column, count, weight), count);
    }
    if (sg_present(&problem->bias)) {
        product += sg_round_to(problem->round_to,
                               sg_read_float(&problem->bias, label * problem->bias.strides[0]));
    }
    return product;
}

static void record_task(const void *data, int64_t group, int thread) {
    (void)thread;
    const sg_engine *engine = data;
    for (int64_t token = group * GROUP; token < group_end(engine, group); token++) {
        engine->records[token] =
            sg_finish_record(engine->job, &engine->totals[token], target_product(engine, token));
    }
}

sg_status sg_finish_stats(const sg_engine *engine) {
    SG_TRY(for_each_group(engine, record_task));
    for (int64_t token = 0; token < engine->count; token++) {
        sg_report_token(engine->job, engine->tokens[token], &engine->totals[token],
                        &engine->records[token]);
    }
    return SG_OK;
}

void sg_find_token_gradients(const sg_engine *engine) {
    /* Lanes past the last token get gradients of exactly 0. */
    memset(&engine->terms[(engine->count - 1) / SG_LANES], 0, sizeof(sg_strip_terms));
    for (int64_t token = 0; token < sg_round_up(engine->count, SG_LANES); token++) {
        sg_strip_terms *terms = &engine->terms[token / SG_LANES];
        const int lane = (int)(token % SG_LANES);
        if (token >= engine->count) {
            terms->max[lane] = FLT_MAX;
            continue;
        }
        const sg_record *record = &engine->records[token];
        const sg_token_gradient gradient =
            sg_differentiate_token(engine->job, engine->tokens[token], record);
        sg_set_terms(terms, lane, record, &gradient);
        sg_token_state *state = &engine->states[token];
        state->target = gradient.target;
        state->total = gradient.total;
        state->factor = engine->plan.online ? gradient.constant : 1.0;
    }
}

/* The target's coefficient takes up the rounding of all the others. What the weight's rows have in
 * common, such as a large offset of every logit, then cancels in the input's gradient as it should.
 */
static double balanced_target(const sg_job *job, const sg_token_state *state) {
    if (job->problem.softcap != 0) {
        return state->target + state->factor * (state->exact - state->rounded);
    }
    return state->total - state->factor * state->rounded;
}

static void add_input_sums(const sg_engine *engine, sg_block piece, double factor, double *total) {
    for (int64_t part = 0; part < engine->parts; part++) {
        const int64_t start =
            (part * engine->count + piece.row) * engine->job->hidden + piece.column;
        if (!engine->plan.wide_input_sums) {
            engine->kernels->add_scaled(total, (const float *)engine->input_sums + start, factor,
                                        piece.columns);
            continue;
        }
        for (int index = 0; index < piece.columns; index++) {
            total[index] += factor * ((const double *)engine->input_sums)[start + index];
        }
    }
}

static void input_gradient_task(const void *data, int64_t group, int thread) {
    (void)thread;
    const sg_engine *engine = data;
    const sg_job *job = engine->job;
    int64_t offset;
    sg_rows gradient = sg_rows_of(engine->kernels, &job->gradients.input, SG_NONE);
    gradient.offsets = &offset;
    for (int64_t token = group * GROUP; token < group_end(engine, group); token++) {
        const sg_token_state *state = &engine->states[token];
        offset = sg_row_offset(&job->gradients.input, engine->tokens[token].position);
        for (int64_t column = 0; column < job->hidden; column += SG_PIECE) {
            const int count = (int)sg_min(SG_PIECE, job->hidden - column);
            double total[SG_PIECE];
            float buffer[SG_PIECE];
            memset(total, 0, sizeof *total * (size_t)count);
            add_input_sums(engine, (sg_block){token, column, 1, count}, state->factor, total);
            const float *row =
                sg_read_piece(&engine->weight, engine->tokens[token].label, column, count, buffer);
            engine->kernels->add_scaled(total, row, balanced_target(job, state), count);
            for (int index = 0; index < count; index++) {
                buffer[index] = (float)total[index];
            }
            sg_write_piece(&gradient, 0, column, count, buffer);
        }
    }
}

sg_status sg_write_input_gradient(const sg_engine *engine) {
    return for_each_group(engine, input_gradient_task);
}
