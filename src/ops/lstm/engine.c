#include "ops/lstm/engine.h"

/* A vector between rows keeps a size that is a power of two from mapping them to one cache set. */
static int64_t gates_row(const sg_lstm_job *job) {
    return 4 * sg_round_up(job->hidden, SG_LANES) + SG_LANES;
}

int64_t sg_lstm_state_floats(const sg_lstm_job *job) {
    return (job->time + 1) * job->batch * (gates_row(job) + 2 * sg_round_up(job->hidden, SG_LANES));
}

sg_lstm_engine sg_lstm_engine_of(const sg_lstm_job *job, float *state) {
    sg_lstm_engine engine = {
        .job = job,
        .kernels = job->call->kernels,
        .matmul = sg_matmul_for(job->call->kernels, job->lstm.input.dtype == SG_BFLOAT16),
        .tokens = job->time * job->batch,
        .blocks = sg_ceil_div(job->hidden, SG_UNITS),
        .span = SG_BATCH_SPAN,
        .padded = sg_round_up(job->hidden, SG_LANES),
        .gates_row = gates_row(job),
    };
    /* Threads that each keep to their own sequences exchange nothing, but each reads all weights.
     */
    const int64_t share = sg_ceil_div(job->batch, job->call->threads);
    const int64_t weight_bytes = 4 * job->hidden * sg_words(engine.matmul, job->hidden) * SG_WORD;
    engine.by_sequence = share >= 2 * (int64_t)engine.matmul->rows && weight_bytes <= SG_MIB;
    if (engine.by_sequence) {
        engine.span = sg_ceil_div(share, sg_ceil_div(share, SG_BATCH_SPAN));
    }
    engine.spans = sg_ceil_div(job->batch, engine.span);
    if (state != NULL) {
        engine.gates = state;
        engine.h = engine.gates + engine.tokens * engine.gates_row;
        engine.c = engine.h + (engine.tokens + job->batch) * engine.padded;
    }
    return engine;
}

sg_lstm_task sg_lstm_task_at(const sg_lstm_engine *engine, int64_t task) {
    const bool by_sequence = engine->by_sequence;
    const int64_t unit = (by_sequence ? task % engine->blocks : task / engine->spans) * SG_UNITS;
    const int64_t first =
        (by_sequence ? task / engine->blocks : task % engine->spans) * engine->span;
    return (sg_lstm_task){unit, first, (int)sg_min(SG_UNITS, engine->job->hidden - unit),
                          (int)sg_min(engine->span, engine->job->batch - first)};
}

sg_lstm_units sg_lstm_cell(const sg_lstm_engine *engine, sg_lstm_task task, int64_t b,
                           float *buffer) {
    const sg_lstm_job *job = engine->job;
    const int64_t token = engine->t * job->batch + b;
    float *c = engine->c + token * engine->padded + task.unit;
    sg_lstm_units cell = {
        .gates = engine->gates + token * engine->gates_row + task.unit,
        .gate_stride = engine->padded,
        .c_before = c,
        .c = c + job->batch * engine->padded,
        .count = task.units,
    };
    if (sg_present(&job->lstm.update)) {
        const sg_rows update = sg_lstm_rows(engine, &job->lstm.update, engine->t);
        sg_lstm_read(&update, b, task.unit, task.units, buffer);
        cell.update = buffer;
    }
    return cell;
}

sg_rows sg_lstm_rows(const sg_lstm_engine *engine, const sg_tensor *tensor, int64_t t) {
    if (!sg_present(tensor)) {
        return (sg_rows){.dtype = SG_NONE};
    }
    sg_rows rows = sg_rows_of(engine->kernels, tensor, SG_NONE);
    if (tensor->ndim == 3) {
        rows.data = sg_address(tensor, t * tensor->strides[0]);
        rows.row_stride = tensor->strides[1];
    }
    return rows;
}

void sg_lstm_read(const sg_rows *rows, int64_t row, int64_t column, int count, float *to) {
    const int filled = rows->dtype == SG_NONE ? 0 : count;
    const float *values = filled > 0 ? sg_read_piece(rows, row, column, count, to) : to;
    if (values != to) {
        memcpy(to, values, sizeof *to * (size_t)count);
    }
    memset(to + filled, 0, sizeof *to * (size_t)(sg_round_up(count, SG_LANES) - filled));
}

sg_word_rows sg_take_word_rows(const sg_lstm_engine *engine, sg_workspace *workspace, int64_t rows,
                               int64_t values) {
    const int64_t steps = sg_words(engine->matmul, values);
    const int64_t stride = (sg_ceil_div(steps, SG_LANES) | 1) * SG_CACHE_LINE;
    return (sg_word_rows){sg_workspace_take(workspace, rows, stride), stride, steps};
}

sg_rows sg_values_of(const sg_lstm_engine *engine, sg_word_rows words) {
    const int per_word = engine->matmul->per_word;
    return (sg_rows){
        .kernels = engine->kernels,
        .data = words.data,
        .row_stride = words.stride / SG_WORD * per_word,
        .column_stride = 1,
        .dtype = per_word == 2 ? SG_BFLOAT16 : SG_FLOAT32,
    };
}

sg_blocks sg_take_blocks(const sg_lstm_engine *engine, sg_workspace *workspace, int64_t blocks,
                         int64_t values) {
    const int64_t steps = sg_words(engine->matmul, values);
    return (sg_blocks){sg_workspace_take(workspace, blocks * steps, (int64_t)SG_UNITS * SG_WORD),
                       steps};
}

sg_panels sg_block_panels(const sg_lstm_engine *engine, sg_blocks blocks, int64_t block) {
    return (sg_panels){blocks.data + block * blocks.steps * SG_UNITS * SG_WORD,
                       blocks.steps * engine->matmul->panel * SG_WORD};
}

void sg_lstm_multiply(const sg_lstm_engine *engine, sg_word_rows a, int64_t first, sg_blocks b,
                      int64_t block, sg_product product) {
    const sg_matmul *matmul = engine->matmul;
    const int64_t step_bytes = (int64_t)matmul->panel * SG_WORD;
    const int64_t depth = sg_ceil_div(a.steps, sg_ceil_div(a.steps, matmul->depth));
    product.a = (sg_left){a.data + first * a.stride, a.stride, SG_WORD};
    product.b = sg_block_panels(engine, b, block);
    product.c_vector = SG_LANES;
    for (int64_t step = 0; step < a.steps; step += depth) {
        product.steps = (int)sg_min(depth, a.steps - step);
        const int64_t bytes = product.steps * step_bytes;
        /* With few rows there is no arithmetic to hide a fetch behind. */
        if (product.rows > 2 * matmul->rows && !engine->by_sequence) {
            product.ahead[0] = (sg_region){product.b.data + bytes, product.b.stride, bytes,
                                           SG_UNITS / matmul->panel};
        }
        sg_multiply(matmul, &product);
        product.a.data += (ptrdiff_t)product.steps * SG_WORD;
        product.b.data += bytes;
        product.accumulate = true;
        product.ahead[1] = (sg_region){0};
    }
}
