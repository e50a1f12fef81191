/* The products that turn G into the gradients of the input, the weight and the bias.
 *
 * An offset that all logits share cancels in the input's gradient, but the errors of rounding and
 * summing it would remain. So what the head's rows have in common, their centre, is subtracted for
 * that product, and added back once, times the exact sum of each row of G. */
#include "ops/loss/soft/tile.h"
#include "runtime/parallel.h"

enum { SAMPLED_ROWS = 32 };

static bool wants_input(const sg_soft_engine *engine) {
    const sg_job *student = &engine->job->student;
    return sg_present(&student->gradients.input) && sg_present(&student->problem.weight);
}

/* ---- The input's gradient -------------------------------------------------------------------- */

/* The centre is the mean of some rows, in those columns where it outweighs their spread. */
void sg_find_soft_centre(sg_soft_engine *engine) {
    const sg_job *student = &engine->job->student;
    const int64_t step = sg_ceil_div(student->vocab, SAMPLED_ROWS);
    const double count = (double)sg_ceil_div(student->vocab, step);
    double common = 0.0;
    double all = 0.0;
    for (int64_t column = 0; column < student->hidden; column++) {
        double mean = 0.0;
        double square = 0.0;
        for (int64_t row = 0; row < student->vocab; row += step) {
            float buffer;
            const double value = *sg_read_row(&engine->head->weight, row, column, 1, &buffer);
            mean += value / count;
            square += value * value / count;
        }
        /* Rounded like the operands, it leaves differences that they hold exactly. */
        const double centre = sg_round_to(engine->gradient_microkernel->dtype, mean);
        engine->centre[column] = 2 * mean * mean > square ? (float)centre : 0.0F;
        common += (double)engine->centre[column] * engine->centre[column];
        all += square;
    }
    engine->is_centred = 2 * common > all; /* a smaller one does less harm than the rounding */
}

static void centre_task(const void *data, sg_task task) {
    const sg_soft_tile *tile = data;
    const sg_soft_engine *engine = tile->engine;
    const int hidden = (int)engine->job->student.hidden;
    for (int64_t row = task.begin; row < task.end; row++) {
        float *to = engine->centred_weight + row * hidden;
        const float *from =
            sg_read_row(&engine->head->weight, tile->logits.first_entry + row, 0, hidden, to);
        for (int column = 0; column < hidden; column++) {
            to[column] = from[column] - engine->centre[column];
        }
    }
}

sg_status sg_centre_soft_tile(const sg_soft_tile *tile) {
    const int64_t rows = tile->engine->is_centred ? tile->logits.entries : 0;
    return sg_parallel_for(tile->engine->job->student.call, rows, SG_PANEL_MULTIPLE, centre_task,
                           tile);
}

static sg_rows input_sums_of(const sg_soft_tile *tile) {
    const sg_soft_engine *engine = tile->engine;
    const sg_rows all =
        sg_rows_at(engine->kernels, engine->input_sums, SG_FLOAT32, engine->job->student.hidden);
    return sg_rows_from(&all, tile->logits.first_token - tile->chunk_start);
}

static void add_to_input_sums(const void *data, const sg_matmul_task *task) {
    const sg_soft_tile *tile = data;
    const sg_rows sums = input_sums_of(tile);
    for (int row = 0; row < task->rect.rows; row++) {
        void *to = sg_row_address(&sums, task->rect.row + row, task->rect.column);
        tile->engine->kernels->accumulate(to, task->sums + row * task->row_stride,
                                          tile->logits.first_entry > 0 ? 1.0F : 0.0F,
                                          task->rect.columns);
    }
}

static sg_status multiply_input_gradient(const sg_soft_tile *tile) {
    const sg_soft_engine *engine = tile->engine;
    const sg_job *student = &engine->job->student;
    const sg_rows weight =
        engine->is_centred
            ? sg_rows_at(engine->kernels, engine->centred_weight, SG_FLOAT32, student->hidden)
            : sg_rows_from(&engine->head->weight, tile->logits.first_entry);
    sg_matmul matmul = {
        .microkernel = engine->gradient_microkernel,
        .rows = tile->logits.tokens,
        .columns = student->hidden,
        .depth = tile->logits.entries,
        .a.panels = tile->by_token,
        .b.matrix = &weight,
        .task_rows = SG_RANGE,
        .task_columns = SG_RANGE,
        .slice_depth = SG_RANGE,
        .epilogue = add_to_input_sums,
        .data = tile,
        .scratch = engine->scratch,
    };
    sg_balance_tasks(&matmul, SG_TASK_ROW_MULTIPLE, student->call->threads);
    return sg_run_matmul(student->call, &matmul);
}

static void write_input_task(const void *data, sg_task task) {
    const sg_soft_tile *tile = data;
    const sg_soft_engine *engine = tile->engine;
    const sg_job *student = &engine->job->student;
    for (int64_t token = task.begin; token < task.end; token++) {
        float *sums = engine->input_sums + token * student->hidden;
        for (int64_t column = 0; engine->is_centred && column < student->hidden; column++) {
            sums[column] += (float)(engine->totals[token] * engine->centre[column]);
        }
        const sg_rows to =
            sg_soft_row_of(engine, &student->gradients.input, tile->chunk_start + token);
        sg_write_row(&to, 0, 0, (int)student->hidden, sums);
    }
}

sg_status sg_write_soft_input_gradient(const sg_soft_tile *tile) {
    const int64_t tokens = wants_input(tile->engine) ? tile->chunk_end - tile->chunk_start : 0;
    return sg_parallel_for(tile->engine->job->student.call, tokens, SG_LANES, write_input_task,
                           tile);
}

/* ---- The head's gradients -------------------------------------------------------------------- */

typedef struct weight_product {
    sg_rows earlier; /* [entries, hidden]: the sums of earlier blocks; absent in the first */
    sg_rows result;  /* [entries, hidden]: the same sums, or the gradient in the last block */
} weight_product;

static void add_to_weight(const void *data, const sg_matmul_task *task) {
    const weight_product *product = data;
    const sg_rect rect = task->rect;
    for (int row = 0; row < rect.rows; row++) {
        float *sums = task->sums + row * task->row_stride;
        sg_add_row(&product->earlier, rect.row + row, rect.column, rect.columns, sums);
        sg_write_row(&product->result, rect.row + row, rect.column, rect.columns, sums);
    }
}

static void weight_region(const void *data, const sg_matmul_task *task, sg_region *regions) {
    const weight_product *product = data;
    regions[0] = sg_region_of(
        product->earlier.dtype != SG_NONE ? &product->earlier : &product->result, task->rect);
}

static bool is_last_block(const sg_soft_tile *tile) {
    return tile->logits.first_token + tile->logits.tokens == tile->chunk_end;
}

static sg_status multiply_weight_gradient(const sg_soft_tile *tile) {
    const sg_soft_engine *engine = tile->engine;
    const sg_job *student = &engine->job->student;
    sg_rows gradient = sg_rows_of(engine->kernels, &student->gradients.weight, SG_NONE);
    gradient = sg_rows_from(&gradient, tile->logits.first_entry);
    /* A float32 gradient holds its own sums. */
    const sg_rows sums =
        gradient.dtype == SG_FLOAT32
            ? gradient
            : sg_rows_at(engine->kernels, engine->weight_sums, SG_FLOAT32, student->hidden);
    const weight_product product = {tile->logits.first_token > 0 ? sums : (sg_rows){0},
                                    is_last_block(tile) ? gradient : sums};
    sg_matmul matmul = {
        .microkernel = engine->gradient_microkernel,
        .rows = tile->logits.entries,
        .columns = student->hidden,
        .depth = tile->logits.tokens,
        .a.panels = tile->by_entry,
        .b.panels = sg_panels_at(engine->gradient_microkernel, &engine->packed_input, 0,
                                 tile->logits.first_token - tile->chunk_start),
        .task_rows = SG_RANGE,
        .task_columns = SG_RANGE,
        .slice_depth = sg_even_slice_depth(engine->gradient_microkernel, tile->logits.tokens),
        .epilogue = add_to_weight,
        .epilogue_regions = weight_region,
        .data = &product,
        .scratch = engine->scratch,
    };
    sg_balance_tasks(&matmul, SG_TASK_ROW_MULTIPLE, student->call->threads);
    return sg_run_matmul(student->call, &matmul);
}

/* The sums of G's columns, in float64. */
static void bias_task(const void *data, sg_task task) {
    const sg_soft_tile *tile = data;
    const sg_soft_engine *engine = tile->engine;
    const sg_tensor *gradient = &engine->job->student.gradients.bias;
    const int dtype = engine->gradient_microkernel->dtype;
    const sg_rows rows = sg_rows_at(engine->kernels, tile->by_token.data, dtype,
                                    tile->by_token.stride / sg_dtype_size(dtype));
    const int count = (int)(task.end - task.begin);
    double *sums = engine->bias_sums + task.begin;
    for (int64_t token = 0; token < tile->logits.tokens; token++) {
        float buffer[SG_RANGE];
        const double earlier = tile->logits.first_token + token > tile->chunk_start ? 1.0 : 0.0;
        engine->kernels->accumulate_float64(
            sums, sg_read_row(&rows, token, task.begin, count, buffer), earlier, count);
    }
    for (int column = 0; is_last_block(tile) && column < count; column++) {
        const int64_t at = (tile->logits.first_entry + task.begin + column) * gradient->strides[0];
        sg_write_float(gradient, at,
                       sums[column] + (tile->chunk_start > 0 ? sg_read_float(gradient, at) : 0.0));
    }
}

sg_status sg_multiply_soft_gradients(const sg_soft_tile *tile) {
    const sg_job *student = &tile->engine->job->student;
    if (sg_present(&student->gradients.weight)) {
        SG_TRY(multiply_weight_gradient(tile));
    }
    if (sg_present(&student->gradients.bias)) {
        SG_TRY(sg_parallel_for(student->call, tile->logits.entries, SG_RANGE, bias_task, tile));
    }
    return wants_input(tile->engine) ? multiply_input_gradient(tile) : SG_OK;
}
