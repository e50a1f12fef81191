/* The products that turn a step's cells into gradients. Each task owns a block of an output, sums
 * it in the thread's scratch, and only then adds it to what earlier steps left. */
#include "ops/loss/linear/engine.h"
#include "runtime/parallel.h"

static int64_t column_blocks(const sg_job *job) {
    return sg_ceil_div(job->hidden, SG_WIDTH);
}

static sg_region contiguous(const char *data, int64_t bytes) {
    return (sg_region){data, 0, bytes, 1};
}

/* ---- The input's gradient: one part of the slab's tiles, one span, a block of columns ----------
 */

/* Narrower blocks give many threads enough tasks, and change no sum. */
static int input_width(const sg_step *step) {
    const sg_job *job = step->engine->job;
    const int64_t tasks = step->engine->parts * step->spans * column_blocks(job);
    return tasks < (int64_t)3 * job->call->threads ? SG_PANEL_MULTIPLE : SG_WIDTH;
}

static int64_t input_tasks(const sg_step *step) {
    const sg_engine *engine = step->engine;
    const int64_t blocks = sg_ceil_div(engine->job->hidden, input_width(step));
    return engine->input_sums != NULL ? engine->parts * step->spans * blocks : 0;
}

static void *input_sums_at(const sg_engine *engine, int64_t part, int64_t token, int64_t column) {
    const int64_t start = (part * engine->count + token) * engine->job->hidden + column;
    return (char *)engine->input_sums + start * (engine->plan.wide_input_sums ? 8 : 4);
}

static void fold_input_block(const sg_step *step, int64_t part, sg_block block, const float *sums) {
    const sg_engine *engine = step->engine;
    for (int row = 0; row < block.rows; row++, sums += SG_WIDTH) {
        const float keep = step->first_tile > 0 ? engine->states[block.row + row].keep : 0.0F;
        void *to = input_sums_at(engine, part, block.row + row, block.column);
        if (engine->plan.wide_input_sums) {
            engine->kernels->fold_wide(to, sums, keep, block.columns);
        } else {
            engine->kernels->fold(to, sums, keep, block.columns);
        }
    }
}

static void count_span_rounding(const sg_step *step, sg_block span) {
    const sg_engine *engine = step->engine;
    for (int64_t tile = 0; tile < step->tiles; tile++) {
        for (int64_t token = span.row; token < span.row + span.rows; token++) {
            sg_count_rounding(engine->job, &engine->states[token], sg_sums_at(step, tile, token),
                              (int)(token % SG_LANES), 1.0);
        }
    }
}

static void input_task(const void *data, int64_t task, int thread) {
    const sg_step *step = data;
    const sg_engine *engine = step->engine;
    const sg_thread_scratch *scratch = &engine->scratch[thread];
    const sg_job *job = engine->job;
    const sg_matmul *matmul = engine->gradient_matmul;
    const int width = input_width(step);
    const int64_t blocks = sg_ceil_div(job->hidden, width);
    const int64_t column = task % blocks * width;
    const int64_t span = task / blocks % step->spans;
    const int64_t part = task / blocks / step->spans;
    const int64_t first = step->tiles * part / engine->parts;
    const int64_t end = step->tiles * (part + 1) / engine->parts;
    sg_cell cell = sg_cell_at(step, first, span);
    const sg_block block = {cell.first_token, column, cell.tokens,
                            (int)sg_min(width, job->hidden - column)};
    const sg_panels packed = {scratch->operand,
                              sg_words(matmul, SG_TILE) * matmul->panel * SG_WORD};
    if (first == end) {
        memset(scratch->block, 0, sizeof(float) * SG_WIDTH * (size_t)block.rows);
    }
    for (int64_t tile = first; tile < end; tile++) {
        const sg_strip_operands operands = sg_cell_operands(step, &cell);
        sg_pack_right(matmul, &engine->weight,
                      (sg_block){cell.first_entry, column, cell.entries, block.columns}, packed);
        sg_product product = {
            .a = {operands.by_token, SG_WORD, operands.token_step},
            .b = packed,
            .c = scratch->block,
            .c_row = SG_WIDTH,
            .c_vector = SG_LANES,
            .row_scale = engine->plan.online ? sg_factors_at(step, tile, block.row) : NULL,
            .rows = block.rows,
            .columns = block.columns,
            .steps = (int)sg_words(matmul, cell.entries),
            .accumulate = tile > first,
        };
        if (tile + 1 < end) {
            cell = sg_cell_at(step, tile + 1, span);
            product.ahead[0] = sg_weight_region(
                engine, (sg_block){cell.first_entry, column, cell.entries, block.columns});
            product.ahead[1] =
                (sg_region){sg_cell_operands(step, &cell).by_token, operands.token_step,
                            (int64_t)block.rows * SG_WORD, product.steps};
        } else {
            const int64_t size = engine->plan.wide_input_sums ? 8 : 4;
            product.ahead[0] = (sg_region){input_sums_at(engine, part, block.row, column),
                                           job->hidden * size, block.columns * size, block.rows};
        }
        sg_multiply(matmul, &product);
    }
    fold_input_block(step, part, block, scratch->block);
    if (column == 0 && part == 0 && !engine->plan.online) {
        count_span_rounding(step, block);
    }
}

/* ---- The head's gradients: one tile, and SG_WIDTH columns of the weight or else the bias ----- */

typedef struct head_block {
    sg_block block;
    bool bias;
    sg_rows gradient;
    sg_rows sums;     /* the gradient itself, if that is float32 */
    int64_t sums_row; /* where the block starts in them */
} head_block;

/* For a job that wants one of the two. */
static int64_t head_tasks_per_tile(const sg_job *job) {
    return sg_present(&job->gradients.weight)
               ? column_blocks(job) + sg_present(&job->gradients.bias)
               : 1;
}

/* The bias counts as a weight of one column, whose hidden state is always 1. */
static head_block find_head_block(const sg_step *step, const sg_cell *cell, int64_t index) {
    const sg_engine *engine = step->engine;
    const sg_job *job = engine->job;
    head_block head = {.bias = !sg_present(&job->gradients.weight) || index == column_blocks(job)};
    const int64_t column = head.bias ? 0 : index * SG_WIDTH;
    head.block = (sg_block){cell->first_entry, column, cell->entries,
                            head.bias ? 1 : (int)sg_min(SG_WIDTH, job->hidden - column)};
    const sg_tensor *gradient = head.bias ? &job->gradients.bias : &job->gradients.weight;
    head.gradient = sg_rows_of(engine->kernels, gradient, SG_NONE);
    head.gradient.row_stride = gradient->strides[0];
    head.sums = head.gradient;
    head.sums_row = cell->first_entry;
    if (gradient->dtype != SG_FLOAT32) {
        const sg_tensor sums = sg_matrix(head.bias ? engine->bias_sums : engine->weight_sums,
                                         SG_FLOAT32, job->vocab, head.bias ? 1 : job->hidden);
        head.sums = sg_rows_of(engine->kernels, &sums, SG_NONE);
        if (engine->plan.head_sum_rows < job->vocab) {
            head.sums_row = cell->tile * SG_TILE;
        }
    }
    return head;
}

/* Adds the terms of the tokens whose label is in the tile. An entry's tokens are chained, and
 * summed in float64, because a frequent label can have thousands. */
static void add_targets(const sg_step *step, const head_block *head,
                        const sg_thread_scratch *scratch) {
    static const float ONE = 1.0F;
    const sg_engine *engine = step->engine;
    const sg_block block = head->block;
    int32_t first[SG_TILE];
    memset(first, -1, sizeof first);
    for (int32_t index = (int32_t)step->tokens - 1; index >= 0; index--) {
        const int64_t row = engine->tokens[step->first_token + index].label - block.row;
        if (row >= 0 && row < block.rows) {
            scratch->chains[index] = first[row];
            first[row] = index;
        }
    }
    for (int row = 0; row < block.rows; row++) {
        if (first[row] < 0) {
            continue;
        }
        float *sums = scratch->block + (ptrdiff_t)row * SG_WIDTH;
        double total[SG_WIDTH];
        float buffer[SG_WIDTH];
        engine->kernels->fold_wide(total, sums, 0.0, block.columns);
        for (int32_t index = first[row]; index >= 0; index = scratch->chains[index]) {
            const int64_t token = step->first_token + index;
            const float *input = head->bias ? &ONE
                                            : sg_read_piece(&engine->input, token, block.column,
                                                            block.columns, buffer);
            engine->kernels->add_scaled(total, input, engine->states[token].target, block.columns);
        }
        for (int column = 0; column < block.columns; column++) {
            sums[column] = (float)total[column];
        }
    }
}

static bool is_first_block(const sg_step *step) {
    return step->engine->done + step->first_token == 0;
}

static bool is_last_block(const sg_step *step) {
    return step->engine->done + step->first_token + step->tokens == step->engine->job->live;
}

static void fold_head_block(const sg_step *step, const head_block *head, float *sums) {
    const sg_block block = head->block;
    for (int row = 0; row < block.rows; row++, sums += SG_WIDTH) {
        if (!is_first_block(step)) {
            float buffer[SG_WIDTH];
            const float *earlier = sg_read_piece(&head->sums, head->sums_row + row, block.column,
                                                 block.columns, buffer);
            step->engine->kernels->fold(sums, earlier, 1.0F, block.columns);
        }
        if (is_last_block(step)) {
            sg_write_piece(&head->gradient, block.row + row, block.column, block.columns, sums);
        } else {
            sg_write_piece(&head->sums, head->sums_row + row, block.column, block.columns, sums);
        }
    }
}

static sg_region destination(const sg_step *step, const head_block *head) {
    const bool direct = is_first_block(step) && is_last_block(step);
    const sg_rows *to = direct ? &head->gradient : &head->sums;
    const int64_t size = sg_dtype_size(to->dtype);
    return (sg_region){
        sg_row_address(to, direct ? head->block.row : head->sums_row, head->block.column),
        to->row_stride * size, head->block.columns * size,
        to->column_stride == 1 ? head->block.rows : 0};
}

static sg_panels column_panels(const sg_engine *engine, const head_block *head, int64_t token) {
    if (head->bias) {
        return (sg_panels){engine->ones, 0};
    }
    const sg_matmul *matmul = engine->gradient_matmul;
    sg_panels panels = engine->by_column;
    panels.data += head->block.column / matmul->panel * panels.stride +
                   sg_words(matmul, token) * matmul->panel * SG_WORD;
    return panels;
}

static void head_task(const void *data, int64_t task, int thread) {
    const sg_step *step = data;
    const sg_engine *engine = step->engine;
    const sg_thread_scratch *scratch = &engine->scratch[thread];
    const sg_matmul *matmul = engine->gradient_matmul;
    const int64_t per_tile = head_tasks_per_tile(engine->job);
    sg_cell cell = sg_cell_at(step, task / per_tile, 0);
    const head_block head = find_head_block(step, &cell, task % per_tile);
    for (int64_t span = 0; span < step->spans; span++) {
        const sg_strip_operands operands = sg_cell_operands(step, &cell);
        sg_product product = {
            .a = {operands.by_entry, operands.entry_row, SG_WORD},
            .b = column_panels(engine, &head, cell.first_token),
            .c = scratch->block,
            .c_row = SG_WIDTH,
            .c_vector = SG_LANES,
            .rows = head.block.rows,
            .columns = head.block.columns,
            .steps = (int)sg_words(matmul, cell.tokens),
            .accumulate = span > 0,
        };
        if (span + 1 < step->spans) {
            cell = sg_cell_at(step, cell.tile, span + 1);
            const sg_panels next = column_panels(engine, &head, cell.first_token);
            product.ahead[0] = (sg_region){next.data, next.stride,
                                           sg_words(matmul, cell.tokens) * matmul->panel * SG_WORD,
                                           sg_ceil_div(head.block.columns, matmul->panel)};
            product.ahead[1] = contiguous(sg_cell_operands(step, &cell).by_entry,
                                          cell.entries * operands.entry_row);
        } else {
            product.ahead[0] = destination(step, &head);
        }
        sg_multiply(matmul, &product);
    }
    add_targets(step, &head, scratch);
    fold_head_block(step, &head, scratch->block);
}

sg_status sg_multiply_gradients(const sg_step *step) {
    const sg_job *job = step->engine->job;
    if (sg_wants_head(job)) {
        SG_TRY(sg_parallel_for(job->call, step->tiles * head_tasks_per_tile(job), head_task, step));
    }
    return sg_parallel_for(job->call, input_tasks(step), input_task, step);
}
