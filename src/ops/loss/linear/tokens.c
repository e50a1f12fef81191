/* The start and the end of a chunk: packing its hidden states, and the terms of its labels. */
#include <float.h>

#include "ops/loss/linear/engine.h"
#include "runtime/parallel.h"

/* The input gradient's product should have this many tasks, to load the threads evenly. */
enum { BEST_INPUT_TASKS = 24 };

static void pack_task(const void *data, sg_task task) {
    const sg_engine *engine = data;
    const sg_rect rect = {task.begin, 0, (int)(task.end - task.begin), (int)engine->job->hidden};
    if (engine->job->forward || engine->kept_ranges < engine->plan.ranges) {
        sg_pack_right_transposed(engine->plan.microkernel, &engine->input, rect,
                                 &engine->packed_input_t);
    }
    if (sg_present(&engine->job->gradients.weight)) {
        sg_pack_right(engine->gradient_microkernel, &engine->input, rect, &engine->packed_input,
                      task.begin, 0);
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
            engine->states[index] = (sg_token_state){.rescale = 1.0F};
        }
    }
    const int64_t tasks =
        sg_ceil_div(count, engine->plan.task_tokens) * sg_ceil_div(job->hidden, SG_TASK_COLUMNS);
    engine->splits = sg_min(sg_min(sg_ceil_div(BEST_INPUT_TASKS, tasks), engine->plan.tile_ranges),
                            engine->plan.input_sum_rows / count);
    return sg_parallel_for(engine->job->call, engine->count, SG_LANES, pack_task, engine);
}

static void record_task(const void *data, sg_task task) {
    const sg_engine *engine = data;
    for (int64_t token = task.begin; token < task.end; token++) {
        const sg_token own = engine->tokens[token];
        const double raw = sg_precise_logit(engine->job, &engine->input, token, own.label);
        engine->records[token] = sg_finish_record(engine->job, own, &engine->totals[token], raw);
    }
}

sg_status sg_finish_stats(const sg_engine *engine) {
    SG_TRY(sg_parallel_for(engine->job->call, engine->count, SG_LANES, record_task, engine));
    for (int64_t token = 0; token < engine->count; token++) {
        sg_report_token(engine->job, engine->tokens[token], &engine->totals[token],
                        &engine->records[token]);
    }
    return SG_OK;
}

void sg_find_token_gradients(const sg_engine *engine) {
    /* Lanes past the last token get gradients of exactly 0. */
    memset(&engine->terms[(engine->count - 1) / SG_LANES], 0, sizeof(sg_gradient_terms));
    for (int64_t token = 0; token < sg_round_up(engine->count, SG_LANES); token++) {
        sg_gradient_terms *terms = &engine->terms[token / SG_LANES];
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
        state->label = gradient.label;
        state->total = gradient.total;
        state->factor = engine->plan.online ? gradient.constant : 1.0;
    }
}

/* The gradient at the label, adjusted so that a token's logit gradients have the right sum even
 * after the others were rounded. Whatever the weight's rows have in common, such as a large offset
 * of every logit, then cancels in the input's gradient as it should. */
static double balanced_label_gradient(const sg_job *job, const sg_token_state *state) {
    if (job->problem.softcap != 0) {
        return state->label + state->factor * (state->exact - state->rounded);
    }
    return state->total - state->factor * state->rounded;
}

static void add_input_sums(const sg_engine *engine, int64_t token, int64_t column, int count,
                           double *total) {
    const double factor = engine->states[token].factor;
    for (int64_t split = 0; split < engine->splits; split++) {
        const void *sums =
            sg_row_address(&engine->input_sums, split * engine->count + token, column);
        if (!engine->plan.float64_input_sums) {
            engine->kernels->add_scaled(total, sums, factor, count);
            continue;
        }
        for (int index = 0; index < count; index++) {
            total[index] += factor * ((const double *)sums)[index];
        }
    }
}

static void input_gradient_task(const void *data, sg_task task) {
    const sg_engine *engine = data;
    const sg_job *job = engine->job;
    int64_t offset;
    sg_rows gradient = sg_rows_of(engine->kernels, &job->gradients.input, SG_NONE);
    gradient.offsets = &offset;
    for (int64_t token = task.begin; token < task.end; token++) {
        const sg_token_state *state = &engine->states[token];
        offset = sg_row_offset(&job->gradients.input, engine->tokens[token].position);
        for (int64_t column = 0; column < job->hidden; column += SG_ROW_BUFFER) {
            const int count = (int)sg_min(SG_ROW_BUFFER, job->hidden - column);
            double total[SG_ROW_BUFFER];
            float buffer[SG_ROW_BUFFER];
            memset(total, 0, sizeof *total * (size_t)count);
            add_input_sums(engine, token, column, count, total);
            const float *row =
                sg_read_row(&engine->weight, engine->tokens[token].label, column, count, buffer);
            engine->kernels->add_scaled(total, row, balanced_label_gradient(job, state), count);
            for (int index = 0; index < count; index++) {
                buffer[index] = (float)total[index];
            }
            sg_write_row(&gradient, 0, column, count, buffer);
        }
    }
}

sg_status sg_write_input_gradient(const sg_engine *engine) {
    return sg_parallel_for(engine->job->call, engine->count, SG_LANES, input_gradient_task, engine);
}
