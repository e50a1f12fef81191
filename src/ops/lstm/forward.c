/* The native forward: the input's product for all steps at once, then one step after another. */
#include "ops/lstm/engine.h"

typedef struct pass {
    sg_lstm_engine engine;
    sg_blocks kernel; /* block 4 * u + gate holds that gate of the units' block u */
    sg_blocks recurrent_kernel;
    float *bias;        /* laid out like a row of the gates */
    sg_word_rows input; /* a row for each token */
    sg_word_rows h;     /* two time steps, in turns */
} pass;

static void pack_gate(const pass *self, const sg_tensor *tensor, sg_blocks to, int64_t block) {
    const sg_lstm_engine *engine = &self->engine;
    const int64_t hidden = engine->job->hidden;
    const sg_rows rows = sg_lstm_rows(engine, tensor, 0);
    const int64_t unit = block / 4 * SG_UNITS;
    sg_panels panels = sg_block_panels(engine, to, block);
    sg_block piece = {0, block % 4 * hidden + unit, 0, (int)sg_min(SG_UNITS, hidden - unit)};
    for (; piece.row < tensor->shape[0]; piece.row += SG_PIECE) {
        piece.rows = (int)sg_min(SG_PIECE, tensor->shape[0] - piece.row);
        sg_pack_right(engine->matmul, &rows, piece, panels);
        panels.data += sg_words(engine->matmul, SG_PIECE) * engine->matmul->panel * SG_WORD;
    }
}

/* A pair of bfloat16 values may lack its second, which must then be 0. */
static void clear_last_word(sg_word_rows words, int64_t row) {
    memset(words.data + row * words.stride + (words.steps - 1) * SG_WORD, 0, SG_WORD);
}

static void prepare_units(const pass *self, int64_t block) {
    const sg_lstm_engine *engine = &self->engine;
    const sg_lstm *lstm = &engine->job->lstm;
    const int64_t hidden = engine->job->hidden;
    const int64_t unit = block * SG_UNITS;
    const int units = (int)sg_min(SG_UNITS, hidden - unit);
    const sg_rows bias = sg_lstm_rows(engine, &lstm->bias, 0);
    for (int gate = 0; gate < 4; gate++) {
        pack_gate(self, &lstm->kernel, self->kernel, 4 * block + gate);
        pack_gate(self, &lstm->recurrent_kernel, self->recurrent_kernel, 4 * block + gate);
        sg_lstm_read(&bias, 0, gate * hidden + unit, units,
                     self->bias + gate * engine->padded + unit);
    }
    const sg_rows h0 = sg_lstm_rows(engine, &lstm->h0, 0);
    const sg_rows c0 = sg_lstm_rows(engine, &lstm->c0, 0);
    const sg_rows words = sg_values_of(engine, self->h);
    for (int64_t b = 0; b < engine->job->batch; b++) {
        const int64_t at = b * engine->padded + unit;
        sg_lstm_read(&h0, b, unit, units, engine->h + at);
        sg_lstm_read(&c0, b, unit, units, engine->c + at);
        if (unit + units == hidden) {
            clear_last_word(self->h, b);
            clear_last_word(self->h, engine->job->batch + b);
        }
        sg_write_piece(&words, b, unit, units, engine->h + at);
    }
}

static void copy_input(const pass *self, int64_t span) {
    const sg_lstm_engine *engine = &self->engine;
    const sg_lstm_job *job = engine->job;
    const sg_rows to = sg_values_of(engine, self->input);
    const int64_t end = sg_min(engine->tokens, (span + 1) * SG_TOKEN_SPAN);
    float buffer[SG_PIECE];
    for (int64_t token = span * SG_TOKEN_SPAN; token < end; token++) {
        const sg_rows from = sg_lstm_rows(engine, &job->lstm.input, token / job->batch);
        clear_last_word(self->input, token);
        for (int64_t column = 0; column < job->inputs; column += SG_PIECE) {
            const int count = (int)sg_min(SG_PIECE, job->inputs - column);
            const float *values = sg_read_piece(&from, token % job->batch, column, count, buffer);
            sg_write_piece(&to, token, column, count, values);
        }
    }
}

static void prepare_task(const void *data, int64_t task, int thread) {
    (void)thread;
    const pass *self = data;
    if (task < self->engine.blocks) {
        prepare_units(self, task);
    } else {
        copy_input(self, task - self->engine.blocks);
    }
}

/* The four gates of a block of units, for some tokens from `token` on. */
static void multiply_gates(const sg_lstm_engine *engine, sg_word_rows a, int64_t first, sg_blocks b,
                           sg_lstm_task task, bool accumulate) {
    for (int gate = 0; gate < 4; gate++) {
        sg_product product = {
            .c = engine->gates + task.first * engine->gates_row + gate * engine->padded + task.unit,
            .c_row = engine->gates_row,
            .rows = task.sequences,
            .columns = task.units,
            .accumulate = accumulate,
        };
        /* The next gate's sums, or the first of the next units. */
        const float *next = product.c + (gate < 3 ? engine->padded : SG_UNITS - 3 * engine->padded);
        product.ahead[1] = (sg_region){(const char *)next, engine->gates_row * SG_WORD,
                                       (int64_t)task.units * SG_WORD, task.sequences};
        sg_lstm_multiply(engine, a, first, b, task.unit / SG_UNITS * 4 + gate, product);
    }
}

static void input_task(const void *data, int64_t index, int thread) {
    (void)thread;
    const pass *self = data;
    const sg_lstm_engine *engine = &self->engine;
    const int64_t spans = sg_ceil_div(engine->tokens, SG_TOKEN_SPAN);
    sg_lstm_task task = {.unit = index / spans * SG_UNITS, .first = index % spans * SG_TOKEN_SPAN};
    task.units = (int)sg_min(SG_UNITS, engine->job->hidden - task.unit);
    task.sequences = (int)sg_min(SG_TOKEN_SPAN, engine->tokens - task.first);
    multiply_gates(engine, self->input, task.first, self->kernel, task, false);
}

static void step_task(const void *data, int64_t index, int thread) {
    (void)thread;
    const pass *self = data;
    const sg_lstm_engine *engine = &self->engine;
    const sg_lstm_job *job = engine->job;
    const int64_t t = engine->t;
    const sg_lstm_task task = sg_lstm_task_at(engine, index);
    sg_lstm_task tokens = task;
    tokens.first += t * job->batch;
    multiply_gates(engine, self->h, t % 2 * job->batch + task.first, self->recurrent_kernel, tokens,
                   true);

    const sg_rows words = sg_values_of(engine, self->h);
    const sg_rows h_out = sg_lstm_rows(engine, &job->h, t);
    const sg_rows c_out = sg_lstm_rows(engine, &job->c, t);
    const sg_rows next_h_out = sg_lstm_rows(engine, &job->h, sg_min(t + 1, job->time - 1));
    const sg_rows next_c_out = sg_lstm_rows(engine, &job->c, sg_min(t + 1, job->time - 1));
    float update[SG_UNITS];
    for (int64_t b = task.first; b < task.first + task.sequences; b++) {
        const sg_lstm_units cell = sg_lstm_cell(engine, task, b, update);
        const float *before = engine->h + (t * job->batch + b) * engine->padded + task.unit;
        float *h = engine->h + ((t + 1) * job->batch + b) * engine->padded + task.unit;
        engine->kernels->cell_forward(&cell, self->bias + task.unit, before, h);
        sg_lstm_prefetch(&next_h_out, b, task);
        sg_lstm_prefetch(&next_c_out, b, task);
        sg_write_piece(&words, (t + 1) % 2 * job->batch + b, task.unit, task.units, h);
        if (sg_present(&job->h)) {
            sg_write_piece(&h_out, b, task.unit, task.units, h);
        }
        if (sg_present(&job->c)) {
            sg_write_piece(&c_out, b, task.unit, task.units, cell.c);
        }
    }
}

static void lay_out(pass *self, const sg_lstm_job *job, sg_workspace *workspace) {
    const int64_t own = job->saved == NULL ? sg_lstm_state_floats(job) : 0;
    float *state = sg_workspace_take(workspace, own, sizeof(float));
    self->engine = sg_lstm_engine_of(job, job->saved != NULL ? job->saved : state);
    const sg_lstm_engine *engine = &self->engine;
    self->kernel = sg_take_blocks(engine, workspace, 4 * engine->blocks, job->inputs);
    self->recurrent_kernel = sg_take_blocks(engine, workspace, 4 * engine->blocks, job->hidden);
    self->bias = sg_workspace_take(workspace, 4 * engine->padded, sizeof(float));
    self->input = sg_take_word_rows(engine, workspace, engine->tokens, job->inputs);
    self->h = sg_take_word_rows(engine, workspace, 2 * job->batch, job->hidden);
}

static sg_status compute(pass *self) {
    sg_lstm_engine *engine = &self->engine;
    sg_call *call = engine->job->call;
    const int64_t spans = sg_ceil_div(engine->tokens, SG_TOKEN_SPAN);
    SG_TRY(sg_parallel_for(call, engine->blocks + spans, prepare_task, self));
    SG_TRY(sg_parallel_for(call, engine->blocks * spans, input_task, self));
    for (engine->t = 0; engine->t < engine->job->time && engine->tokens > 0; engine->t++) {
        SG_TRY(sg_parallel_for(call, engine->blocks * engine->spans, step_task, self));
    }
    return SG_OK;
}

sg_status sg_lstm_native_forward(const sg_lstm_job *job) {
    pass self;
    sg_workspace workspace = {0};
    lay_out(&self, job, &workspace);
    sg_status status = sg_workspace_acquire(job->call, &workspace);
    if (status == SG_OK && !job->call->context.dry_run) {
        lay_out(&self, job, &workspace);
        if (job->saved != NULL) {
            sg_advise_huge_pages(job->saved, sg_lstm_state_floats(job) * SG_WORD);
        }
        status = compute(&self);
    }
    sg_workspace_release(&workspace);
    return status;
}
