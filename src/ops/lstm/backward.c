/* The native LSTM's backward:
 *
 *   1. Pack the operands.
 *   2. For each time step from the last, grad_h += grad_gates[t + 1] @ recurrent_kernel.T. The
 *      epilogue differentiates the cell, which gives grad_gates[t].
 *   3. The input's gradient is grad_gates @ kernel.T, for all time steps at once.
 *   4. The gradients of both kernels are [input, h].T @ grad_gates. */
#include "ops/lstm/engine.h"

typedef struct backward {
    sg_lstm_engine engine;
    sg_panels kernel_t;           /* [4 * hidden, inputs] */
    sg_panels recurrent_kernel_t; /* [4 * hidden, hidden] */
    sg_rows grad_gates;           /* [tokens, 4 * hidden], with the columns in the caller's order */
    float *grad_h;                /* [batch, padded] */
    float *grad_c;                /* [batch, padded] */
    /* [tokens, input_columns + h_columns]: each token's input, padded to whole vectors, and the h
     * of the step before. Either part is left out if its kernel needs no gradient. */
    sg_panels operands;
    int64_t input_columns;
    int64_t h_columns;
    int64_t *input_offsets; /* [tokens] */
    const sg_matmul_scratch *scratch;
} backward;

/* Packs what belongs to SG_UNITS of the hidden units, and to as many columns of the input. */
static void pack_task(const void *data, sg_task task) {
    const backward *self = data;
    const sg_lstm_engine *engine = &self->engine;
    const sg_lstm_job *job = engine->job;
    const sg_microkernel *microkernel = engine->microkernel;
    const int64_t first = task.begin;
    const int units = (int)sg_clamp(job->hidden - first, 0, SG_UNITS);
    const int inputs = (int)sg_clamp(job->inputs - first, 0, SG_UNITS);
    const int gates = (int)(4 * job->hidden);
    const sg_rows recurrent_kernel = sg_lstm_rows(engine, &job->lstm.recurrent_kernel, 0);
    sg_pack_right_transposed(microkernel, &recurrent_kernel, (sg_rect){first, 0, units, gates},
                             &self->recurrent_kernel_t);
    if (sg_present(&job->gradients.input)) {
        const sg_rows kernel = sg_lstm_rows(engine, &job->lstm.kernel, 0);
        sg_pack_right_transposed(microkernel, &kernel, (sg_rect){first, 0, inputs, gates},
                                 &self->kernel_t);
    }
    if (self->input_columns > 0) {
        sg_rows input = sg_rows_of(engine->kernels, &job->lstm.input, SG_NONE);
        input.offsets = self->input_offsets;
        sg_pack_right(microkernel, &input, (sg_rect){0, first, (int)engine->tokens, inputs},
                      &self->operands, 0, first);
    }
    if (self->h_columns > 0) {
        const sg_rows h = sg_rows_at(engine->kernels, engine->h, SG_FLOAT32, engine->padded);
        sg_pack_right(microkernel, &h, (sg_rect){0, first, (int)engine->tokens, units},
                      &self->operands, 0, self->input_columns + first);
    }
}

/* ---- The time steps -------------------------------------------------------------------------- */

/* Prefetches what these units will read and write for `token`, one time step from now. */
SG_INLINE void prefetch_token(const backward *self, int64_t token, int64_t unit, int units) {
    const sg_lstm_engine *engine = &self->engine;
    const sg_rows gates = sg_rows_at(NULL, engine->gates, SG_FLOAT32, engine->gates_stride);
    const sg_rows c = sg_rows_at(NULL, engine->c, SG_FLOAT32, engine->padded);
    sg_prefetch_row(&gates, token, 4 * unit, 4 * units);
    sg_prefetch_row(&c, token, unit, units);
    for (int gate = 0; gate < 4; gate++) {
        sg_prefetch_row(&self->grad_gates, token, gate * engine->job->hidden + unit, units);
    }
}

static void differentiate_cells(const void *data, const sg_matmul_task *task) {
    const backward *self = data;
    const sg_lstm_engine *engine = &self->engine;
    const sg_lstm_job *job = engine->job;
    const int64_t unit = task->rect.column;
    const int units = task->rect.columns;
    const sg_rows upstream_h = sg_lstm_rows(engine, &job->h, engine->t);
    const sg_rows upstream_c = sg_lstm_rows(engine, &job->c, engine->t);
    const sg_rows next_upstream_h = sg_lstm_rows(engine, &job->h, sg_max(engine->t - 1, 0));
    const int64_t padded_units = sg_round_up(units, SG_LANES);
    float update[SG_UNITS];
    float grad_gates[4 * SG_UNITS];
    for (int64_t b = task->rect.row; b < task->rect.row + task->rect.rows; b++) {
        const int64_t token = engine->t * job->batch + b;
        const sg_lstm_units cell = sg_lstm_cell(engine, b, unit, units, update);
        float *grad_h = self->grad_h + b * engine->padded + unit;
        float *grad_c = self->grad_c + b * engine->padded + unit;
        if (engine->t > 0) {
            prefetch_token(self, token - job->batch, unit, units);
        }
        sg_prefetch_row(&next_upstream_h, b, unit, units);
        sg_add_row(&upstream_h, b, unit, units, grad_h);
        sg_add_row(&upstream_c, b, unit, units, grad_c);
        engine->kernels->cell_backward(&cell, grad_h, grad_c, grad_gates);
        for (int gate = 0; gate < 4; gate++) {
            sg_write_row(&self->grad_gates, token, gate * job->hidden + unit, units,
                         grad_gates + gate * padded_units);
        }
    }
}

static void write_state_gradients(const void *data, const sg_matmul_task *task) {
    const backward *self = data;
    const sg_lstm_engine *engine = &self->engine;
    const sg_rows h0 = sg_lstm_rows(engine, &engine->job->gradients.h0, 0);
    const sg_rows c0 = sg_lstm_rows(engine, &engine->job->gradients.c0, 0);
    const sg_rect rect = task->rect;
    for (int64_t b = rect.row; b < rect.row + rect.rows; b++) {
        const int64_t at = b * engine->padded + rect.column;
        sg_write_row(&h0, b, rect.column, rect.columns, self->grad_h + at);
        sg_write_row(&c0, b, rect.column, rect.columns, self->grad_c + at);
    }
}

static sg_status run_steps(backward *self) {
    sg_lstm_engine *engine = &self->engine;
    const sg_lstm_job *job = engine->job;
    memset(self->grad_h, 0, sizeof(float) * (size_t)(job->batch * engine->padded));
    memset(self->grad_c, 0, sizeof(float) * (size_t)(job->batch * engine->padded));
    sg_matmul step = sg_lstm_step_product(engine, 4 * job->hidden);
    step.columns = job->hidden;
    step.b.panels = self->recurrent_kernel_t;
    step.c = (sg_output){self->grad_h, engine->padded, .accumulate = true, .no_prefetch = true};
    step.task_columns = SG_UNITS;
    step.data = self;
    /* Step -1 is the initial state. The last step has no later gates to multiply. */
    for (engine->t = job->time - 1; engine->t >= -1 && job->batch > 0; engine->t--) {
        const bool wanted = engine->t >= 0 || sg_present(&job->gradients.h0);
        step.depth = wanted && engine->t + 1 < job->time ? 4 * job->hidden : 0;
        step.a.panels = sg_left_panel(&self->grad_gates, (engine->t + 1) * job->batch);
        step.epilogue = engine->t >= 0 ? differentiate_cells : write_state_gradients;
        step.backwards = step.b.no_prefetch && engine->t % 2 != 0;
        SG_TRY(sg_run_matmul(job->call, &step));
    }
    return SG_OK;
}

/* ---- The input's gradient -------------------------------------------------------------------- */

static void write_input_gradient(const void *data, const sg_matmul_task *task) {
    const sg_lstm_engine *engine = data;
    const sg_lstm_job *job = engine->job;
    for (int row = 0; row < task->rect.rows; row++) {
        const int64_t token = task->rect.row + row;
        const sg_rows to = sg_lstm_rows(engine, &job->gradients.input, token / job->batch);
        sg_write_row(&to, token % job->batch, task->rect.column, task->rect.columns,
                     task->sums + row * task->row_stride);
    }
}

static sg_status multiply_input_gradient(const backward *self) {
    const sg_lstm_engine *engine = &self->engine;
    const sg_matmul matmul = {
        .microkernel = engine->microkernel,
        .rows = engine->tokens,
        .columns = engine->job->inputs,
        .depth = 4 * engine->job->hidden,
        .a = {.panels = sg_left_panel(&self->grad_gates, 0), .no_prefetch = true},
        .b.panels = self->kernel_t,
        .task_rows = SG_TASK_SEQUENCES,
        .task_columns = SG_UNITS,
        .slice_depth = sg_even_slice_depth(engine->microkernel, 4 * engine->job->hidden),
        .epilogue = write_input_gradient,
        .data = engine,
        .scratch = self->scratch,
    };
    return sg_run_matmul(engine->job->call, &matmul);
}

/* ---- The parameters' gradients --------------------------------------------------------------- */

/* The bias's gradient is the sum of grad_gates over the tokens, taken in float64. */
static void write_bias_gradient(const backward *self, int64_t column, int columns) {
    const sg_tensor *bias = &self->engine.job->gradients.bias;
    const sg_rect rect = {0, column, (int)self->engine.tokens, columns};
    double sums[SG_UNITS] = {0};
    float buffer[SG_UNITS];
    for (int64_t token = 0; token < rect.rows; token++) {
        sg_prefetch_later_row(&self->grad_gates, rect, token);
        const float *values = sg_read_row(&self->grad_gates, token, column, columns, buffer);
        self->engine.kernels->accumulate_float64(sums, values, 1.0, columns);
    }
    for (int index = 0; index < columns; index++) {
        sg_write_float(bias, (column + index) * bias->strides[0], sums[index]);
    }
}

static void write_parameter_gradients(const void *data, const sg_matmul_task *task) {
    const backward *self = data;
    const sg_lstm_job *job = self->engine.job;
    const sg_rect rect = task->rect;
    const sg_rows kernel = sg_lstm_rows(&self->engine, &job->gradients.kernel, 0);
    const sg_rows recurrent = sg_lstm_rows(&self->engine, &job->gradients.recurrent_kernel, 0);
    for (int64_t row = 0; row < sg_min(job->inputs, self->input_columns); row++) {
        sg_write_row(&kernel, row, rect.column, rect.columns, task->sums + row * task->row_stride);
    }
    for (int64_t row = 0; row < self->h_columns; row++) {
        sg_write_row(&recurrent, row, rect.column, rect.columns,
                     task->sums + (self->input_columns + row) * task->row_stride);
    }
    if (sg_present(&job->gradients.bias)) {
        write_bias_gradient(self, rect.column, rect.columns);
    }
}

/* A task has all rows, so that each slice of grad_gates is packed only once. If neither kernel
 * needs a gradient, the product is one row of zeros, and only its epilogue has work to do. */
static sg_status multiply_parameter_gradients(const backward *self) {
    const sg_lstm_engine *engine = &self->engine;
    const int rows = (int)(self->input_columns + self->h_columns);
    const sg_matmul matmul = {
        .microkernel = engine->microkernel,
        .rows = sg_max(rows, 1),
        .columns = 4 * engine->job->hidden,
        .depth = rows > 0 ? engine->tokens : 0,
        .a.panels = self->operands,
        .b.matrix = &self->grad_gates,
        .task_rows = (int)sg_max(rows, 1),
        .task_columns = SG_UNITS,
        .slice_depth = engine->microkernel->max_steps * engine->microkernel->per_word,
        .epilogue = write_parameter_gradients,
        .data = self,
        .scratch = self->scratch,
    };
    return sg_run_matmul(engine->job->call, &matmul);
}

/* ---- The pass -------------------------------------------------------------------------------- */

static void lay_out(void *data, sg_workspace *workspace) {
    backward *self = data;
    const sg_lstm_engine *engine = &self->engine;
    const sg_lstm_job *job = engine->job;
    const sg_microkernel *microkernel = engine->microkernel;
    const int64_t gates = 4 * job->hidden;
    const int64_t inputs = sg_present(&job->gradients.input) ? job->inputs : 0;
    const int64_t columns = self->input_columns + self->h_columns;
    self->kernel_t = sg_take_panels(workspace, microkernel, gates, inputs);
    self->recurrent_kernel_t = sg_take_panels(workspace, microkernel, gates, job->hidden);
    self->grad_gates = sg_lstm_take_rows(engine, workspace, engine->tokens, gates);
    self->grad_h = sg_workspace_take(workspace, job->batch * engine->padded, sizeof(float));
    self->grad_c = sg_workspace_take(workspace, job->batch * engine->padded, sizeof(float));
    self->operands = sg_take_panels(workspace, microkernel, engine->tokens, columns);
    self->input_offsets = sg_workspace_take(workspace, engine->tokens, sizeof(int64_t));
    self->scratch = sg_take_matmul_scratch(workspace, job->call->threads,
                                           sg_max(columns, SG_TASK_SEQUENCES) * SG_UNITS,
                                           (int64_t)microkernel->max_steps * SG_UNITS);
}

static sg_status run(void *data) {
    backward *self = data;
    const sg_lstm_job *job = self->engine.job;
    for (int64_t token = 0; token < self->engine.tokens; token++) {
        self->input_offsets[token] = sg_offset(&job->lstm.input, 2, token);
    }
    SG_TRY(sg_parallel_for(job->call, sg_max(job->inputs, job->hidden), SG_UNITS, pack_task, self));
    SG_TRY(run_steps(self));
    if (sg_present(&job->gradients.input)) {
        SG_TRY(multiply_input_gradient(self));
    }
    return multiply_parameter_gradients(self);
}

sg_status sg_lstm_native_backward(const sg_lstm_job *job) {
    backward self = {
        .engine = sg_lstm_engine_of(job, job->saved),
        .input_columns =
            sg_present(&job->gradients.kernel) ? sg_round_up(job->inputs, SG_LANES) : 0,
        .h_columns = sg_present(&job->gradients.recurrent_kernel) ? job->hidden : 0,
    };
    return sg_with_workspace(job->call, lay_out, run, &self);
}
