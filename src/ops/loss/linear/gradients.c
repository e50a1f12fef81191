/* The products that turn G, the gradient of a tile's logits, into the other gradients. Each sums
 * over the tile alone, and its epilogue adds that to what earlier tiles left. */
#include "ops/loss/linear/engine.h"

/* ---- The input's gradient -------------------------------------------------------------------- */

/* A task's part of engine->input_sums. */
static sg_rect input_sums_rect(const sg_tile *tile, const sg_matmul_task *task) {
    sg_rect rect = task->rect;
    rect.row += task->split * tile->engine->count + tile->first_token;
    return rect;
}

static void input_sums_region(const void *data, const sg_matmul_task *task, sg_region *regions) {
    const sg_tile *tile = data;
    regions[0] = sg_region_of(&tile->engine->input_sums, input_sums_rect(tile, task));
}

static void add_to_input_sums(const void *data, const sg_matmul_task *task) {
    const sg_tile *tile = data;
    const sg_engine *engine = tile->engine;
    const sg_rect rect = input_sums_rect(tile, task);
    const sg_token_state *states = engine->states + tile->first_token + task->rect.row;
    for (int row = 0; row < rect.rows; row++) {
        const float beta = tile->first_entry > 0 ? states[row].rescale : 0.0F;
        const float *sums = task->sums + row * task->row_stride;
        void *to = sg_row_address(&engine->input_sums, rect.row + row, rect.column);
        if (engine->plan.float64_input_sums) {
            engine->kernels->accumulate_float64(to, sums, beta, rect.columns);
        } else {
            engine->kernels->accumulate(to, sums, beta, rect.columns);
        }
    }
    /* One task counts each token's rounding, unless the online softmax has done so already. */
    const bool counts = rect.column == 0 && task->split == 0 && !engine->plan.online;
    for (int64_t range = 0; counts && range * SG_RANGE < tile->entries; range++) {
        for (int row = 0; row < rect.rows; row++) {
            sg_count_rounding(tile, range, task->rect.row + row, 1.0);
        }
    }
}

static sg_status multiply_input_gradient(const sg_tile *tile) {
    const sg_engine *engine = tile->engine;
    const sg_job *job = engine->job;
    const sg_rows weight = sg_rows_from(&engine->weight, tile->first_entry);
    sg_matmul matmul = {
        .microkernel = engine->gradient_microkernel,
        .rows = tile->tokens,
        .columns = job->hidden,
        .depth = tile->entries,
        .a.panels = tile->by_token,
        .b.matrix = &weight,
        .task_rows = engine->plan.task_tokens,
        .task_columns = SG_TASK_COLUMNS,
        .slice_depth = SG_RANGE,
        .splits = engine->splits,
        .row_scale = engine->plan.online ? engine->factors : NULL,
        .row_scale_stride = engine->plan.block,
        .epilogue = add_to_input_sums,
        .epilogue_regions = input_sums_region,
        .data = tile,
        .scratch = engine->scratch,
    };
    sg_balance_tasks(&matmul, SG_PANEL_MULTIPLE, job->call->threads);
    return sg_run_matmul(job->call, &matmul);
}

/* ---- The head's gradients -------------------------------------------------------------------- */

/* The gradient of the weight or of the bias. A bias is a weight of one column whose input is 1. */
typedef struct head_product {
    const sg_tile *tile;
    const sg_rows *input; /* [chunk, columns] */
    sg_rows earlier;      /* [entries, columns]: the sums of earlier blocks; absent in the first */
    sg_rows result;       /* [entries, columns]: the same sums, or the gradient in the last block */
} head_product;

/* Adds the terms of the tokens whose label is one of the task's entries. They are summed in
 * float64, because a frequent label can have thousands of them. */
static void add_label_terms(const head_product *product, const sg_matmul_task *task) {
    const sg_tile *tile = product->tile;
    const sg_engine *engine = tile->engine;
    const sg_rect rect = task->rect;
    /* A linked list of each entry's tokens, which ends in -1. */
    int16_t first[SG_RANGE];
    int16_t next[SG_MAX_BLOCK];
    memset(first, -1, sizeof first);
    for (int64_t index = tile->tokens - 1; index >= 0; index--) {
        const int64_t label = engine->tokens[tile->first_token + index].label;
        const int64_t row = label - tile->first_entry - rect.row;
        if (row >= 0 && row < rect.rows) {
            next[index] = first[row];
            first[row] = (int16_t)index;
        }
    }
    for (int row = 0; row < rect.rows; row++) {
        if (first[row] < 0) {
            continue;
        }
        float *sums = task->sums + row * task->row_stride;
        double total[SG_TASK_COLUMNS];
        float buffer[SG_TASK_COLUMNS];
        engine->kernels->accumulate_float64(total, sums, 0.0, rect.columns);
        for (int index = first[row]; index >= 0; index = next[index]) {
            const int64_t token = tile->first_token + index;
            const float *input =
                sg_read_row(product->input, token, rect.column, rect.columns, buffer);
            engine->kernels->add_scaled(total, input, engine->states[token].label, rect.columns);
        }
        for (int column = 0; column < rect.columns; column++) {
            sums[column] = (float)total[column];
        }
    }
}

static void add_to_head(const void *data, const sg_matmul_task *task) {
    const head_product *product = data;
    const sg_rect rect = task->rect;
    add_label_terms(product, task);
    for (int row = 0; row < rect.rows; row++) {
        float *sums = task->sums + row * task->row_stride;
        sg_add_row(&product->earlier, rect.row + row, rect.column, rect.columns, sums);
        sg_write_row(&product->result, rect.row + row, rect.column, rect.columns, sums);
    }
}

static void head_region(const void *data, const sg_matmul_task *task, sg_region *regions) {
    const head_product *product = data;
    const bool adds = product->earlier.dtype != SG_NONE;
    regions[0] = sg_region_of(adds ? &product->earlier : &product->result, task->rect);
}

static sg_status multiply_head_gradient(const sg_tile *tile, bool bias) {
    const sg_engine *engine = tile->engine;
    const sg_job *job = engine->job;
    const sg_tensor *tensor = bias ? &job->gradients.bias : &job->gradients.weight;
    const int64_t columns = bias ? 1 : job->hidden;
    sg_rows gradient = sg_rows_of(engine->kernels, tensor, SG_NONE);
    gradient.row_stride = tensor->strides[0];
    gradient = sg_rows_from(&gradient, tile->first_entry);
    /* A float32 gradient holds its own sums. */
    sg_rows sums = gradient;
    if (tensor->dtype != SG_FLOAT32) {
        float *data = bias ? engine->bias_sums : engine->weight_sums;
        sums = sg_rows_at(engine->kernels, data, SG_FLOAT32, columns);
        if (engine->plan.head_sum_rows == job->vocab) {
            sums = sg_rows_from(&sums, tile->first_entry);
        }
    }
    const int64_t tokens_before = engine->done + tile->first_token;
    const head_product product = {
        .tile = tile,
        .input = bias ? &engine->ones : &engine->input,
        .earlier = tokens_before > 0 ? sums : (sg_rows){0},
        .result = tokens_before + tile->tokens < job->live ? sums : gradient,
    };
    sg_matmul matmul = {
        .microkernel = engine->gradient_microkernel,
        .rows = tile->entries,
        .columns = columns,
        .depth = tile->tokens,
        .a.panels = tile->by_entry,
        .b.panels = bias ? engine->packed_ones
                         : sg_panels_at(engine->gradient_microkernel, &engine->packed_input, 0,
                                        tile->first_token),
        .task_rows = SG_RANGE,
        .task_columns = SG_TASK_COLUMNS,
        .slice_depth = engine->plan.task_tokens,
        .epilogue = add_to_head,
        .epilogue_regions = head_region,
        .data = &product,
        .scratch = engine->scratch,
    };
    sg_balance_tasks(&matmul, SG_TASK_ROW_MULTIPLE, job->call->threads);
    return sg_run_matmul(job->call, &matmul);
}

sg_status sg_multiply_gradients(const sg_tile *tile) {
    const sg_gradients *gradients = &tile->engine->job->gradients;
    if (sg_present(&gradients->weight)) {
        SG_TRY(multiply_head_gradient(tile, false));
    }
    if (sg_present(&gradients->bias)) {
        SG_TRY(multiply_head_gradient(tile, true));
    }
    return sg_present(&gradients->input) ? multiply_input_gradient(tile) : SG_OK;
}
