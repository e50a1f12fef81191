/* The native LSTM's forward:
 *
 *   1. Pack the weights and the input.
 *   2. gates = input @ kernel, for all time steps at once.
 *   3. For each time step, gates += h @ recurrent_kernel. The epilogue runs the cell. */
#include "ops/lstm/engine.h"

enum { TASK_TOKENS = 192 };

/* The columns of the weights and of the bias are in the order of engine.gates. */
typedef struct forward {
    sg_lstm_engine engine;
    sg_panels kernel;           /* [inputs, 4 * padded] */
    sg_panels recurrent_kernel; /* [hidden, 4 * padded] */
    float *bias;                /* [4 * padded] */
    sg_rows input;              /* [tokens, inputs] */
    sg_rows h; /* [2 * batch, hidden]: a step reads one half and writes the other */
} forward;

/* A row's last word may have room for one more value, which has to be 0. */
static void clear_last_word(const sg_rows *rows, int64_t row, int64_t columns) {
    char *last = sg_row_address(rows, row, columns - 1);
    memset(last - (uintptr_t)last % SG_WORD, 0, SG_WORD);
}

/* Packs the parameters and the initial state of SG_UNITS units. */
static void pack_units(const void *data, sg_task task) {
    const forward *self = data;
    const sg_lstm_engine *engine = &self->engine;
    const sg_lstm_job *job = engine->job;
    const int64_t unit = task.begin;
    const int units = (int)(task.end - task.begin);
    const sg_rows kernel = sg_lstm_rows(engine, &job->lstm.kernel, 0);
    const sg_rows recurrent_kernel = sg_lstm_rows(engine, &job->lstm.recurrent_kernel, 0);
    const sg_rows bias = sg_lstm_rows(engine, &job->lstm.bias, 0);
    for (int gate = 0; gate < 4; gate++) {
        const int64_t from = gate * job->hidden + unit;
        const int64_t to = 4 * unit + gate * sg_round_up(units, SG_LANES);
        sg_pack_right(engine->microkernel, &kernel, (sg_rect){0, from, (int)job->inputs, units},
                      &self->kernel, 0, to);
        sg_pack_right(engine->microkernel, &recurrent_kernel,
                      (sg_rect){0, from, (int)job->hidden, units}, &self->recurrent_kernel, 0, to);
        sg_copy_row(&bias, 0, from, units, self->bias + to);
    }
    const sg_rows h0 = sg_lstm_rows(engine, &job->lstm.h0, 0);
    const sg_rows c0 = sg_lstm_rows(engine, &job->lstm.c0, 0);
    for (int64_t b = 0; b < job->batch; b++) {
        const int64_t at = b * engine->padded + unit;
        sg_copy_row(&h0, b, unit, units, engine->h + at);
        sg_copy_row(&c0, b, unit, units, engine->c + at);
        if (unit + units == job->hidden) {
            clear_last_word(&self->h, b, job->hidden);
            clear_last_word(&self->h, job->batch + b, job->hidden);
        }
        sg_write_row(&self->h, b, unit, units, engine->h + at);
    }
}

static void pack_tokens(const void *data, sg_task task) {
    const forward *self = data;
    const sg_lstm_job *job = self->engine.job;
    float buffer[SG_ROW_BUFFER];
    for (int64_t token = task.begin; token < task.end; token++) {
        const sg_rows from = sg_lstm_rows(&self->engine, &job->lstm.input, token / job->batch);
        clear_last_word(&self->input, token, job->inputs);
        for (int64_t column = 0; column < job->inputs; column += SG_ROW_BUFFER) {
            const int count = (int)sg_min(SG_ROW_BUFFER, job->inputs - column);
            const float *values = sg_read_row(&from, token % job->batch, column, count, buffer);
            sg_write_row(&self->input, token, column, count, values);
        }
    }
}

static sg_status multiply_input(const forward *self) {
    const sg_lstm_engine *engine = &self->engine;
    const sg_matmul matmul = {
        .microkernel = engine->microkernel,
        .rows = engine->tokens,
        .columns = 4 * engine->padded,
        .depth = engine->job->inputs,
        .a = {.panels = sg_left_panel(&self->input, 0), .no_prefetch = true},
        .b.panels = self->kernel,
        .c = {.data = engine->gates, .stride = engine->gates_stride},
        .task_rows = TASK_TOKENS,
        .task_columns = 4 * SG_UNITS,
        .share_columns = true,
        .slice_depth = sg_even_slice_depth(engine->microkernel, engine->job->inputs),
        .slice_columns = SG_UNITS,
    };
    return sg_run_matmul(engine->job->call, &matmul);
}

static void run_cells(const void *data, const sg_matmul_task *task) {
    const forward *self = data;
    const sg_lstm_engine *engine = &self->engine;
    const sg_lstm_job *job = engine->job;
    const int64_t t = engine->t;
    const int64_t unit = task->rect.column / 4;
    const int units = (int)sg_min(SG_UNITS, job->hidden - unit);
    const sg_rows h_out = sg_lstm_rows(engine, &job->h, t);
    const sg_rows c_out = sg_lstm_rows(engine, &job->c, t);
    const sg_rows next_h_out = sg_lstm_rows(engine, &job->h, sg_min(t + 1, job->time - 1));
    const sg_rows next_c_out = sg_lstm_rows(engine, &job->c, sg_min(t + 1, job->time - 1));
    float update[SG_UNITS];
    for (int64_t b = task->rect.row; b < task->rect.row + task->rect.rows; b++) {
        const sg_lstm_units cell = sg_lstm_cell(engine, b, unit, units, update);
        float *h_before = engine->h + (t * job->batch + b) * engine->padded + unit;
        float *h = h_before + job->batch * engine->padded;
        engine->kernels->cell_forward(&cell, self->bias + 4 * unit, h_before, h);
        if (unit + units == job->hidden) {
            /* The row's spare vector is part of the saved state too. */
            memset(cell.gates + 4 * (engine->padded - unit), 0, SG_VECTOR_BYTES);
        }
        sg_prefetch_row(&next_h_out, b, unit, units);
        sg_prefetch_row(&next_c_out, b, unit, units);
        sg_write_row(&self->h, (t + 1) % 2 * job->batch + b, unit, units, h);
        sg_write_row(&h_out, b, unit, units, h);
        sg_write_row(&c_out, b, unit, units, cell.c);
    }
}

static void lay_out(void *data, sg_workspace *workspace) {
    forward *self = data;
    const sg_lstm_engine *engine = &self->engine;
    const sg_lstm_job *job = engine->job;
    const int64_t own_floats = job->saved == NULL ? sg_lstm_state_floats(job) : 0;
    float *own_state = sg_workspace_take(workspace, own_floats, sizeof(float));
    self->engine = sg_lstm_engine_of(job, job->saved != NULL ? job->saved : own_state);
    const int64_t columns = 4 * engine->padded;
    self->kernel = sg_take_panels(workspace, engine->microkernel, job->inputs, columns);
    self->recurrent_kernel = sg_take_panels(workspace, engine->microkernel, job->hidden, columns);
    self->bias = sg_workspace_take(workspace, columns, sizeof(float));
    self->input = sg_lstm_take_rows(engine, workspace, engine->tokens, job->inputs);
    self->h = sg_lstm_take_rows(engine, workspace, 2 * job->batch, job->hidden);
}

static sg_status run(void *data) {
    forward *self = data;
    sg_lstm_engine *engine = &self->engine;
    const sg_lstm_job *job = engine->job;
    if (job->saved != NULL) {
        sg_advise_huge_pages(job->saved, sg_lstm_state_floats(job) * SG_WORD);
    }
    SG_TRY(sg_parallel_for(job->call, job->hidden, SG_UNITS, pack_units, self));
    SG_TRY(sg_parallel_for(job->call, engine->tokens, TASK_TOKENS, pack_tokens, self));
    SG_TRY(multiply_input(self));

    sg_matmul step = sg_lstm_step_product(engine, job->hidden);
    step.columns = 4 * engine->padded;
    step.b.panels = self->recurrent_kernel;
    step.c.stride = engine->gates_stride;
    step.task_columns = 4 * SG_UNITS;
    step.epilogue = run_cells;
    step.data = self;
    for (engine->t = 0; engine->t < job->time && job->batch > 0; engine->t++) {
        step.a.panels = sg_left_panel(&self->h, engine->t % 2 * job->batch);
        step.c.data = engine->gates + engine->t * job->batch * engine->gates_stride;
        step.backwards = step.b.no_prefetch && engine->t % 2 != 0;
        SG_TRY(sg_run_matmul(job->call, &step));
    }
    return SG_OK;
}

sg_status sg_lstm_native_forward(const sg_lstm_job *job) {
    forward self = {.engine.job = job};
    return sg_with_workspace(job->call, lay_out, run, &self);
}
