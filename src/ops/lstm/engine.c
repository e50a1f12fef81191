#include "ops/lstm/engine.h"

/* Without a spare vector, a size that is a power of two would map all rows to one cache set. */
static int64_t gates_stride(const sg_lstm_job *job) {
    return 4 * sg_round_up(job->hidden, SG_LANES) + SG_LANES;
}

int64_t sg_lstm_state_floats(const sg_lstm_job *job) {
    const int64_t h_and_c = 2 * sg_round_up(job->hidden, SG_LANES);
    return (job->time * gates_stride(job) + (job->time + 1) * h_and_c) * job->batch;
}

sg_lstm_engine sg_lstm_engine_of(const sg_lstm_job *job, float *state) {
    sg_lstm_engine engine = {
        .job = job,
        .kernels = job->call->kernels,
        .microkernel = sg_microkernel_for(job->call->kernels, job->lstm.input.dtype),
        .tokens = job->time * job->batch,
        .padded = sg_round_up(job->hidden, SG_LANES),
        .gates_stride = gates_stride(job),
    };
    if (state != NULL) {
        engine.gates = state;
        engine.h = engine.gates + engine.tokens * engine.gates_stride;
        engine.c = engine.h + (engine.tokens + job->batch) * engine.padded;
    }
    return engine;
}

sg_matmul sg_lstm_step_product(const sg_lstm_engine *engine, int64_t depth) {
    const sg_lstm_job *job = engine->job;
    const sg_microkernel *microkernel = engine->microkernel;
    /* Threads that each keep to their own sequences never read what another wrote. But each then
     * reads all of the weights, so those have to fit its cache. */
    const int64_t share = sg_ceil_div(job->batch, job->call->threads);
    const int64_t few_rows = 2 * (int64_t)microkernel->rows;
    const int64_t weight_bytes = 4 * job->hidden * sg_words(microkernel, job->hidden) * SG_WORD;
    const bool by_sequence = share >= few_rows && weight_bytes <= SG_MIB;
    return (sg_matmul){
        .microkernel = microkernel,
        .rows = job->batch,
        .depth = depth,
        .a.no_prefetch = true,
        /* With few rows there is too little arithmetic to hide a prefetch behind. */
        .b.no_prefetch = by_sequence || job->batch <= few_rows,
        .c.accumulate = true,
        .task_rows = by_sequence ? (int)sg_ceil_div(share, sg_ceil_div(share, SG_TASK_SEQUENCES))
                                 : SG_TASK_SEQUENCES,
        .share_columns = !by_sequence,
        .slice_depth = sg_even_slice_depth(microkernel, depth),
        .slice_columns = SG_UNITS,
    };
}

sg_lstm_units sg_lstm_cell(const sg_lstm_engine *engine, int64_t b, int64_t unit, int count,
                           float *update) {
    const sg_lstm_job *job = engine->job;
    const int64_t token = engine->t * job->batch + b;
    float *c = engine->c + token * engine->padded + unit;
    sg_lstm_units cell = {
        .gates = engine->gates + token * engine->gates_stride + 4 * unit,
        .c_before = c,
        .c = c + job->batch * engine->padded,
        .count = count,
    };
    if (sg_present(&job->lstm.update)) {
        const sg_rows mask = sg_lstm_rows(engine, &job->lstm.update, engine->t);
        sg_copy_row(&mask, b, unit, count, update);
        cell.update = update;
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

sg_rows sg_lstm_take_rows(const sg_lstm_engine *engine, sg_workspace *workspace, int64_t rows,
                          int64_t columns) {
    const sg_microkernel *microkernel = engine->microkernel;
    /* An odd number of cache lines spreads the rows over all sets of the cache. */
    const int64_t words = (sg_ceil_div(sg_words(microkernel, columns), SG_LANES) | 1) * SG_LANES;
    return sg_rows_at(engine->kernels, sg_workspace_take(workspace, rows, words * SG_WORD),
                      microkernel->dtype, words * microkernel->per_word);
}
