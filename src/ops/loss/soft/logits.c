/* Rows of logits. As for the cross-entropy, their product is taken transposed, so that the head is
 * read where it lies. The epilogue turns it back into a row for each token. */
#include "ops/loss/soft/engine.h"
#include "runtime/parallel.h"

typedef struct product {
    const sg_soft_engine *engine;
    const sg_soft_rows *rows;
    int head;
} product;

sg_rows sg_soft_row_of(const sg_soft_engine *engine, const sg_tensor *tensor, int64_t index) {
    sg_rows row = sg_rows_of(engine->kernels, tensor, SG_NONE);
    row.data = sg_address(tensor, sg_row_offset(tensor, engine->positions[index]));
    return row;
}

static void pack_task(const void *data, sg_task task) {
    const sg_soft_engine *engine = data;
    for (const sg_soft_head *head = engine->head; head < engine->head + engine->heads; head++) {
        sg_rows input = head->input;
        input.offsets += engine->first_packed;
        const sg_rect rect = {task.begin, 0, (int)(task.end - task.begin), (int)head->job->hidden};
        sg_pack_right_transposed(head->microkernel, &input, rect, &head->packed_input_t);
    }
}

sg_status sg_pack_soft_inputs(sg_soft_engine *engine, int64_t first, int64_t tokens) {
    const sg_job *student = &engine->job->student;
    engine->first_packed = first;
    return sg_parallel_for(student->call, sg_present(&student->problem.weight) ? tokens : 0,
                           SG_LANES, pack_task, engine);
}

static void write_rows(const void *data, const sg_matmul_task *task) {
    const product *self = data;
    const sg_soft_engine *engine = self->engine;
    const sg_job *job = engine->head[self->head].job;
    float bias[SG_RANGE];
    const sg_rows all_bias = sg_bias_of(job);
    sg_copy_row(&all_bias, 0, self->rows->first_entry + task->rect.row, task->rect.rows, bias);
    sg_logits logits = {.bias = bias, .rows = task->rect.rows};
    for (int first = 0; first < task->rect.columns; first += SG_LANES) {
        float *to[SG_LANES] = {NULL};
        for (int lane = 0; lane < SG_LANES && first + lane < task->rect.columns; lane++) {
            const int64_t index = self->rows->first_token + task->rect.column + first + lane;
            to[lane] = sg_soft_row(engine, self->rows, index, self->head) + task->rect.row;
            logits.scale[lane] = (float)sg_scale_at(job, engine->positions[index]);
        }
        logits.values = task->sums + first / SG_LANES * task->vector_stride;
        engine->kernels->transpose_logits(&logits, to);
    }
}

static void rows_region(const void *data, const sg_matmul_task *task, sg_region *regions) {
    const product *self = data;
    const sg_soft_rows *rows = self->rows;
    const float *start =
        sg_soft_row(self->engine, rows, rows->first_token + task->rect.column, self->head);
    regions[0] = (sg_region){(const char *)(start + task->rect.row),
                             self->engine->heads * rows->pitch * SG_WORD,
                             (int64_t)task->rect.rows * SG_WORD, task->rect.columns};
}

static sg_status multiply(const product *self) {
    const sg_soft_engine *engine = self->engine;
    const sg_soft_head *head = &engine->head[self->head];
    const sg_microkernel *microkernel = head->microkernel;
    const sg_rows weight = sg_rows_from(&head->weight, self->rows->first_entry);
    const int64_t first = self->rows->first_token - engine->first_packed;
    sg_matmul matmul = {
        .microkernel = microkernel,
        .rows = self->rows->entries,
        .columns = self->rows->tokens,
        .depth = head->job->hidden,
        .a.matrix = &weight,
        .b.panels = sg_panels_at(microkernel, &head->packed_input_t, first, 0),
        .c.by_vector = true,
        .task_rows = SG_RANGE,
        .task_columns = SG_RANGE,
        /* Whole cache lines of each of the head's rows. */
        .slice_depth = (int)sg_round_up(sg_even_slice_depth(microkernel, head->job->hidden),
                                        (int64_t)SG_LANES * microkernel->per_word),
        .epilogue = write_rows,
        .epilogue_regions = rows_region,
        .data = self,
        .scratch = engine->scratch,
    };
    sg_balance_tasks(&matmul, SG_RANGE, head->job->call->threads);
    return sg_run_matmul(head->job->call, &matmul);
}

/* For logits that exist already. */
static void copy_task(const void *data, sg_task task) {
    const product *self = data;
    const sg_soft_head *head = self->engine->head;
    const sg_soft_rows *rows = self->rows;
    for (int64_t index = rows->first_token + task.begin; index < rows->first_token + task.end;
         index++) {
        float *row = sg_soft_row(self->engine, rows, index, SG_STUDENT);
        const float scale = (float)sg_scale_at(head->job, self->engine->positions[index]);
        sg_copy_row(&head->input, index, rows->first_entry, (int)rows->entries, row);
        for (int64_t entry = 0; scale != 1 && entry < rows->entries; entry++) {
            row[entry] *= scale;
        }
    }
}

sg_status sg_compute_soft_logits(const sg_soft_engine *engine, const sg_soft_rows *rows) {
    const sg_job *student = &engine->job->student;
    if (!sg_present(&student->problem.weight)) {
        return sg_parallel_for(student->call, rows->tokens, sg_ceil_div(1 << 16, rows->entries),
                               copy_task, &(product){engine, rows, SG_STUDENT});
    }
    for (int head = 0; head < engine->heads; head++) {
        SG_TRY(multiply(&(product){engine, rows, head}));
    }
    return SG_OK;
}

double sg_precise_soft_logit(const sg_soft_engine *engine, int head, int64_t index, int64_t entry) {
    const sg_soft_head *own = &engine->head[head];
    return sg_scale_at(own->job, engine->positions[index]) *
           sg_precise_logit(own->job, &own->input, index, entry);
}
