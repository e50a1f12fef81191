/* The native backward: the gates' gradients step by step, then the rest for all steps at once. */
#include "ops/lstm/engine.h"

typedef struct pass {
    sg_lstm_engine engine;
    int64_t input_blocks;
    sg_blocks kernel; /* both transposed, so that their products sum over the gates */
    sg_blocks recurrent_kernel;
    sg_word_rows to_gates; /* a row for each token */
    float *to_h;           /* [batch, padded] */
    float *to_c;
    /* The input's columns and then the earlier h's, with the tokens as their steps. */
    sg_blocks operands;
    int64_t *input_offsets;
    /* For each thread. */
    int64_t tile_floats;
    float *tiles;
    sg_blocks slices;
} pass;

static bool wants_weights(const sg_lstm_job *job) {
    return sg_present(&job->gradients.kernel) || sg_present(&job->gradients.recurrent_kernel);
}

static void pack_transposed(const pass *self, const sg_tensor *tensor, sg_blocks to,
                            int64_t block) {
    const sg_lstm_engine *engine = &self->engine;
    const int panel = engine->matmul->panel;
    const sg_rows rows = sg_lstm_rows(engine, tensor, 0);
    const sg_panels panels = sg_block_panels(engine, to, block);
    for (int at = 0; at < SG_UNITS && block * SG_UNITS + at < tensor->shape[0]; at += SG_LANES) {
        const int64_t row = block * SG_UNITS + at;
        char *vector = panels.data + at / panel * panels.stride + (ptrdiff_t)(at % panel) * SG_WORD;
        sg_pack_right_transposed(engine->matmul, &rows, row,
                                 (int)sg_min(SG_LANES, tensor->shape[0] - row), tensor->shape[1],
                                 vector);
    }
}

/* A block of `operands`: which of the two weights it belongs to, and where in that. */
typedef struct operand_block {
    const sg_tensor *gradient;
    int64_t row;
    int rows;
} operand_block;

static operand_block operand_block_at(const pass *self, int64_t block) {
    const sg_lstm_job *job = self->engine.job;
    const bool input = block < self->input_blocks;
    const int64_t row = (input ? block : block - self->input_blocks) * SG_UNITS;
    return (operand_block){input ? &job->gradients.kernel : &job->gradients.recurrent_kernel, row,
                           (int)sg_min(SG_UNITS, (input ? job->inputs : job->hidden) - row)};
}

static void pack_operands(const pass *self, int64_t block) {
    const sg_lstm_engine *engine = &self->engine;
    const operand_block part = operand_block_at(self, block);
    sg_rows rows = {engine->kernels, (char *)engine->h, NULL, engine->padded, 1, SG_FLOAT32,
                    SG_NONE};
    if (block < self->input_blocks) {
        rows = sg_rows_of(engine->kernels, &engine->job->lstm.input, SG_NONE);
        rows.offsets = self->input_offsets;
    }
    sg_panels panels = sg_block_panels(engine, self->operands, block);
    for (int64_t token = 0; token < engine->tokens; token += SG_PIECE) {
        const int count = (int)sg_min(SG_PIECE, engine->tokens - token);
        sg_pack_right(engine->matmul, &rows, (sg_block){token, part.row, count, part.rows}, panels);
        panels.data += sg_words(engine->matmul, SG_PIECE) * engine->matmul->panel * SG_WORD;
    }
}

static void prepare_task(const void *data, int64_t task, int thread) {
    (void)thread;
    const pass *self = data;
    const sg_lstm_job *job = self->engine.job;
    if (task < self->engine.blocks) {
        pack_transposed(self, &job->lstm.recurrent_kernel, self->recurrent_kernel, task);
        if (sg_present(&job->gradients.recurrent_kernel)) {
            pack_operands(self, self->input_blocks + task);
        }
    }
    if (task < self->input_blocks && sg_present(&job->gradients.input)) {
        pack_transposed(self, &job->lstm.kernel, self->kernel, task);
    }
    if (task < self->input_blocks && sg_present(&job->gradients.kernel)) {
        pack_operands(self, task);
    }
}

static void add_upstream(const sg_rows *rows, int64_t b, sg_lstm_task task, float *to) {
    float buffer[SG_UNITS];
    if (rows->dtype != SG_NONE) {
        rows->kernels->fold(to, sg_read_piece(rows, b, task.unit, task.units, buffer), 1.0F,
                            task.units);
    }
}

/* What the step before will read and write for these units, which by then has left the cache. */
static void prefetch_earlier(const pass *self, sg_lstm_task task, int64_t b) {
    const sg_lstm_engine *engine = &self->engine;
    const sg_lstm_job *job = engine->job;
    const int64_t token = (engine->t - 1) * job->batch + b;
    const int64_t bytes = (int64_t)task.units * SG_WORD;
    const sg_rows words = sg_values_of(engine, self->to_gates);
    for (int gate = 0; gate < 4; gate++) {
        sg_prefetch_bytes(
            engine->gates + token * engine->gates_row + gate * engine->padded + task.unit, bytes);
        sg_prefetch_bytes(sg_row_address(&words, token, gate * job->hidden + task.unit),
                          bytes / engine->matmul->per_word);
    }
    sg_prefetch_bytes(engine->c + token * engine->padded + task.unit, bytes);
}

static void differentiate_gates(const pass *self, sg_lstm_task task) {
    const sg_lstm_engine *engine = &self->engine;
    const sg_lstm_job *job = engine->job;
    const sg_rows of_h = sg_lstm_rows(engine, &job->h, engine->t);
    const sg_rows of_c = sg_lstm_rows(engine, &job->c, engine->t);
    const sg_rows next_of_h = sg_lstm_rows(engine, &job->h, sg_max(engine->t - 1, 0));
    const sg_rows words = sg_values_of(engine, self->to_gates);
    const int64_t stride = sg_round_up(task.units, SG_LANES);
    float update[SG_UNITS];
    float gates[4 * SG_UNITS];
    for (int64_t b = task.first; b < task.first + task.sequences; b++) {
        const sg_lstm_units cell = sg_lstm_cell(engine, task, b, update);
        float *to_h = self->to_h + b * engine->padded + task.unit;
        float *to_c = self->to_c + b * engine->padded + task.unit;
        if (engine->t > 0) {
            prefetch_earlier(self, task, b);
        }
        sg_lstm_prefetch(&next_of_h, b, task);
        add_upstream(&of_h, b, task, to_h);
        add_upstream(&of_c, b, task, to_c);
        engine->kernels->cell_backward(&cell, to_h, to_c, gates);
        for (int gate = 0; gate < 4; gate++) {
            sg_write_piece(&words, engine->t * job->batch + b, gate * job->hidden + task.unit,
                           task.units, gates + gate * stride);
        }
    }
}

static void write_state(const pass *self, const sg_tensor *tensor, const float *from,
                        sg_lstm_task task) {
    const sg_rows rows = sg_lstm_rows(&self->engine, tensor, 0);
    for (int64_t b = task.first; sg_present(tensor) && b < task.first + task.sequences; b++) {
        sg_write_piece(&rows, b, task.unit, task.units, from + b * self->engine.padded + task.unit);
    }
}

/* Step -1 is the initial state. */
static void step_task(const void *data, int64_t index, int thread) {
    (void)thread;
    const pass *self = data;
    const sg_lstm_engine *engine = &self->engine;
    const sg_lstm_job *job = engine->job;
    const sg_lstm_task task = sg_lstm_task_at(engine, index);
    if (engine->t + 1 < job->time && (engine->t >= 0 || sg_present(&job->gradients.h0))) {
        const sg_product product = {
            .c = self->to_h + task.first * engine->padded + task.unit,
            .c_row = engine->padded,
            .rows = task.sequences,
            .columns = task.units,
            .accumulate = true,
        };
        sg_lstm_multiply(engine, self->to_gates, (engine->t + 1) * job->batch + task.first,
                         self->recurrent_kernel, task.unit / SG_UNITS, product);
    }
    if (engine->t >= 0) {
        differentiate_gates(self, task);
    } else {
        write_state(self, &job->gradients.h0, self->to_h, task);
        write_state(self, &job->gradients.c0, self->to_c, task);
    }
}

static void input_task(const void *data, int64_t index, int thread) {
    const pass *self = data;
    const sg_lstm_engine *engine = &self->engine;
    const sg_lstm_job *job = engine->job;
    const int64_t block = index % self->input_blocks;
    const int64_t first = index / self->input_blocks * SG_BATCH_SPAN;
    const sg_product product = {
        .c = self->tiles + thread * self->tile_floats,
        .c_row = SG_UNITS,
        .rows = (int)sg_min(SG_BATCH_SPAN, engine->tokens - first),
        .columns = (int)sg_min(SG_UNITS, job->inputs - block * SG_UNITS),
    };
    sg_lstm_multiply(engine, self->to_gates, first, self->kernel, block, product);
    for (int row = 0; row < product.rows; row++) {
        const sg_rows to = sg_lstm_rows(engine, &job->gradients.input, (first + row) / job->batch);
        sg_write_piece(&to, (first + row) % job->batch, block * SG_UNITS, product.columns,
                       product.c + (ptrdiff_t)row * SG_UNITS);
    }
}

/* Adds the products of some tokens' operands, which are read across their panels. */
static void add_to_weights(const pass *self, sg_block tokens, sg_panels slice, float *tile) {
    const sg_lstm_engine *engine = &self->engine;
    const sg_matmul *matmul = engine->matmul;
    const ptrdiff_t step = (ptrdiff_t)matmul->panel * SG_WORD;
    sg_product product = {.b = slice, .c_row = SG_UNITS, .c_vector = SG_LANES};
    product.columns = tokens.columns;
    product.steps = (int)sg_words(matmul, tokens.rows);
    product.accumulate = tokens.row > 0;
    const sg_rows gates = sg_values_of(engine, self->to_gates);
    const int64_t next = tokens.row + tokens.rows;
    product.ahead[1] = (sg_region){
        sg_row_address(&gates, next, tokens.column), self->to_gates.stride,
        tokens.columns * sg_dtype_size(gates.dtype), sg_min(tokens.rows, engine->tokens - next)};
    for (int64_t block = 0; block < self->input_blocks + engine->blocks; block++) {
        const operand_block part = operand_block_at(self, block);
        const sg_panels panels = sg_block_panels(engine, self->operands, block);
        for (int row = 0; sg_present(part.gradient) && row < part.rows; row += matmul->panel) {
            const char *start = panels.data + row / matmul->panel * panels.stride;
            product.a = (sg_left){start + tokens.row / matmul->per_word * step, SG_WORD, step};
            product.c = tile + (block * SG_UNITS + row) * SG_UNITS;
            product.rows = (int)sg_min(matmul->panel, part.rows - row);
            product.ahead[0] =
                (sg_region){product.a.data + panels.stride, 0, product.steps * step, 1};
            sg_multiply(matmul, &product);
            product.ahead[1] = (sg_region){0};
        }
    }
}

static void add_to_bias(const sg_rows *gates, sg_block tokens, double *sums) {
    float buffer[SG_UNITS];
    for (int row = 0; row < tokens.rows; row++) {
        const float *values =
            sg_read_piece(gates, tokens.row + row, tokens.column, tokens.columns, buffer);
        gates->kernels->fold_wide(sums, values, 1.0, tokens.columns);
    }
}

/* SG_UNITS columns of all three parameters' gradients. */
static void weights_task(const void *data, int64_t index, int thread) {
    const pass *self = data;
    const sg_lstm_engine *engine = &self->engine;
    const sg_lstm_job *job = engine->job;
    const sg_rows gates = sg_values_of(engine, self->to_gates);
    const sg_panels slice = sg_block_panels(engine, self->slices, thread);
    const int64_t span = self->slices.steps * engine->matmul->per_word;
    float *tile = self->tiles + thread * self->tile_floats;
    double sums[SG_UNITS] = {0};
    sg_block tokens = {.column = index * SG_UNITS};
    tokens.columns = (int)sg_min(SG_UNITS, 4 * job->hidden - tokens.column);
    if (engine->tokens == 0) {
        memset(tile, 0, sizeof *tile * (size_t)self->tile_floats);
    }
    for (; tokens.row < engine->tokens; tokens.row += span) {
        tokens.rows = (int)sg_min(span, engine->tokens - tokens.row);
        if (wants_weights(job)) {
            sg_pack_right(engine->matmul, &gates, tokens, slice);
            add_to_weights(self, tokens, slice, tile);
        }
        add_to_bias(&gates, tokens, sums);
    }
    for (int64_t block = 0; block < self->input_blocks + engine->blocks; block++) {
        const operand_block part = operand_block_at(self, block);
        const sg_rows to = sg_lstm_rows(engine, part.gradient, 0);
        for (int row = 0; sg_present(part.gradient) && row < part.rows; row++) {
            sg_write_piece(&to, part.row + row, tokens.column, tokens.columns,
                           tile + (block * SG_UNITS + row) * SG_UNITS);
        }
    }
    const sg_tensor *bias = &job->gradients.bias;
    for (int column = 0; sg_present(bias) && column < tokens.columns; column++) {
        sg_write_float(bias, (tokens.column + column) * bias->strides[0], sums[column]);
    }
}

static void lay_out(pass *self, const sg_lstm_job *job, sg_workspace *workspace) {
    self->engine = sg_lstm_engine_of(job, job->saved);
    const sg_lstm_engine *engine = &self->engine;
    const int64_t gates = 4 * job->hidden;
    const int threads = job->call->threads;
    self->input_blocks = sg_ceil_div(job->inputs, SG_UNITS);
    const int64_t blocks = self->input_blocks + engine->blocks;
    const bool wants_input = sg_present(&job->gradients.input);
    self->kernel = sg_take_blocks(engine, workspace, wants_input ? self->input_blocks : 0, gates);
    self->recurrent_kernel = sg_take_blocks(engine, workspace, engine->blocks, gates);
    self->to_gates = sg_take_word_rows(engine, workspace, engine->tokens, gates);
    self->to_h = sg_workspace_take(workspace, job->batch * engine->padded, sizeof(float));
    self->to_c = sg_workspace_take(workspace, job->batch * engine->padded, sizeof(float));
    self->operands =
        sg_take_blocks(engine, workspace, wants_weights(job) ? blocks : 0, engine->tokens);
    self->input_offsets = sg_workspace_take(workspace, engine->tokens, sizeof(int64_t));
    self->tile_floats = sg_max(blocks * SG_UNITS, SG_BATCH_SPAN) * SG_UNITS;
    self->tiles = sg_workspace_take(workspace, sg_mul(threads, self->tile_floats), sizeof(float));
    const int64_t span = (int64_t)engine->matmul->depth * engine->matmul->per_word;
    self->slices = sg_take_blocks(engine, workspace, threads, span);
}

static sg_status compute(pass *self) {
    sg_lstm_engine *engine = &self->engine;
    const sg_lstm_job *job = engine->job;
    sg_call *call = job->call;
    for (int64_t token = 0; token < engine->tokens; token++) {
        self->input_offsets[token] = sg_offset(&job->lstm.input, 2, token);
    }
    memset(self->to_h, 0, sizeof(float) * (size_t)(job->batch * engine->padded));
    memset(self->to_c, 0, sizeof(float) * (size_t)(job->batch * engine->padded));
    SG_TRY(sg_parallel_for(call, sg_max(engine->blocks, self->input_blocks), prepare_task, self));
    for (engine->t = job->time - 1; engine->t >= -1 && job->batch > 0; engine->t--) {
        SG_TRY(sg_parallel_for(call, engine->blocks * engine->spans, step_task, self));
    }
    if (sg_present(&job->gradients.input)) {
        const int64_t spans = sg_ceil_div(engine->tokens, SG_BATCH_SPAN);
        SG_TRY(sg_parallel_for(call, spans * self->input_blocks, input_task, self));
    }
    if (wants_weights(job) || sg_present(&job->gradients.bias)) {
        SG_TRY(sg_parallel_for(call, sg_ceil_div(4 * job->hidden, SG_UNITS), weights_task, self));
    }
    return SG_OK;
}

sg_status sg_lstm_native_backward(const sg_lstm_job *job) {
    pass self;
    sg_workspace workspace = {0};
    lay_out(&self, job, &workspace);
    sg_status status = sg_workspace_acquire(job->call, &workspace);
    if (status == SG_OK && !job->call->context.dry_run) {
        lay_out(&self, job, &workspace);
        status = compute(&self);
    }
    sg_workspace_release(&workspace);
    return status;
}
