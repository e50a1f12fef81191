#include "ops/loss/logits.h"

#include "ops/loss/softmax.h"
#include "ops/matmul/rows.h"
#include "runtime/parallel.h"
#include "runtime/sizes.h"
#include "runtime/workspace.h"

enum {
    CHUNK = 4096,          /* tokens between two meetings of the threads */
    TASK_LOGITS = 1 << 16, /* at least, in whole rows */
    PIECE = 4 * SG_PIECE,
};

typedef struct row_state {
    sg_token token;
    sg_totals totals;
    sg_record record;
    sg_token_gradient gradient;
} row_state;

typedef struct chunk {
    const sg_job *job;
    row_state *rows;
    int64_t count;
    int64_t rows_per_task;
} chunk;

typedef struct piece_buffers {
    _Alignas(SG_CACHE_LINE) float values[PIECE];
    float slopes[PIECE];
    float class_weight[PIECE];
} piece_buffers;

/* The one row of a tensor that belongs to a token. */
static sg_rows row_of(const sg_job *job, const sg_tensor *tensor, int round_to, sg_token token) {
    sg_rows row = sg_rows_of(job->call->kernels, tensor, round_to);
    row.data = sg_address(tensor, sg_row_offset(tensor, token.position));
    return row;
}

static void keep_in(float *buffer, const float *values, int count) {
    if (values != buffer) {
        memcpy(buffer, values, sizeof *values * (size_t)count);
    }
}

static sg_piece read_piece(const sg_job *job, const sg_rows *row, int64_t label, int64_t first,
                           piece_buffers *buffers) {
    const int count = (int)sg_min(PIECE, job->vocab - first);
    for (int done = 0; done < count; done += SG_PIECE) {
        const int some = (int)sg_min(SG_PIECE, count - done);
        float *values = buffers->values + done;
        keep_in(values, sg_read_piece(row, 0, first + done, some, values), some);
        if (job->smooth) {
            float *weights = buffers->class_weight + done;
            keep_in(weights, sg_smoothing_weights(job, first + done, some, weights), some);
        }
    }
    const bool next_is_whole = row->column_stride == 1 && first + count + PIECE <= job->vocab;
    return (sg_piece){
        .values = buffers->values,
        .slopes = job->problem.softcap != 0 ? buffers->slopes : NULL,
        .class_weight = job->smooth ? buffers->class_weight : NULL,
        .ahead = next_is_whole ? sg_row_address(row, 0, first + count) : row->data,
        .ahead_step = next_is_whole ? SG_LANES * sg_dtype_size(row->dtype) : 0,
        .count = count,
        .target = label >= first && label < first + count ? (int)(label - first) : -1,
        .scale = (float)job->problem.logit_scale,
        .softcap = (float)job->problem.softcap,
    };
}

static void summarize_row(const sg_job *job, row_state *state) {
    const sg_rows row = row_of(job, &job->problem.input, (int)job->problem.round_to, state->token);
    piece_buffers buffers;
    state->totals = sg_empty_totals();
    for (int64_t first = 0; first < job->vocab; first += PIECE) {
        const sg_piece piece = read_piece(job, &row, state->token.label, first, &buffers);
        sg_strip_sums sums;
        job->call->kernels->summarize_piece(&piece, sg_wanted_sums(job), &sums);
        sg_add_tile(job, &state->totals, &sums, 0, first);
    }
    const float target = *sg_read_piece(&row, 0, state->token.label, 1, buffers.values);
    state->record = sg_finish_record(job, &state->totals, target);
}

static void differentiate_row(const sg_job *job, row_state *state) {
    const sg_rows row = row_of(job, &job->problem.input, (int)job->problem.round_to, state->token);
    const sg_rows gradient = row_of(job, &job->gradients.input, SG_NONE, state->token);
    piece_buffers buffers;
    sg_strip_terms terms;
    sg_set_terms(&terms, 0, &state->record, &state->gradient);
    for (int64_t first = 0; first < job->vocab; first += PIECE) {
        const sg_piece piece = read_piece(job, &row, state->token.label, first, &buffers);
        job->call->kernels->differentiate_piece(&piece, &terms);
        if (piece.target >= 0) {
            piece.values[piece.target] = (float)state->gradient.target;
        }
        for (int done = 0; done < piece.count; done += SG_PIECE) {
            sg_write_piece(&gradient, 0, first + done, (int)sg_min(SG_PIECE, piece.count - done),
                           piece.values + done);
        }
    }
}

typedef struct pass {
    const chunk *rows;
    void (*run)(const sg_job *job, row_state *state);
} pass;

static void pass_task(const void *data, int64_t task, int thread) {
    (void)thread;
    const pass *self = data;
    const chunk *rows = self->rows;
    const int64_t end = sg_min(rows->count, (task + 1) * rows->rows_per_task);
    for (int64_t row = task * rows->rows_per_task; row < end; row++) {
        self->run(rows->job, &rows->rows[row]);
    }
}

static sg_status for_each_row(const chunk *rows, void (*run)(const sg_job *, row_state *)) {
    const pass self = {rows, run};
    return sg_parallel_for(rows->job->call, sg_ceil_div(rows->count, rows->rows_per_task),
                           pass_task, &self);
}

static sg_status run_chunk(const chunk *self) {
    const sg_job *job = self->job;
    if (job->forward) {
        SG_TRY(for_each_row(self, summarize_row));
    }
    for (row_state *row = self->rows; row < self->rows + self->count; row++) {
        if (job->forward) {
            sg_report_token(job, row->token, &row->totals, &row->record);
        } else {
            row->record = sg_saved_records(job)[row->token.position];
        }
        if (job->backward) {
            row->gradient = sg_differentiate_token(job, row->token, &row->record);
        }
    }
    return job->backward ? for_each_row(self, differentiate_row) : SG_OK;
}

static sg_status run(chunk *self) {
    const sg_job *job = self->job;
    sg_token token = {-1, -1};
    for (int64_t done = 0; done < job->live; done += CHUNK) {
        self->count = sg_min(CHUNK, job->live - done);
        for (int64_t row = 0; row < self->count; row++) {
            token = self->rows[row].token = sg_next_token(job, token.position + 1);
        }
        SG_TRY(run_chunk(self));
    }
    return SG_OK;
}

sg_status sg_run_logits(sg_job *job) {
    /* A short row costs as much as a few hundred logits, for its float64 logarithms. */
    chunk self = {.job = job, .rows_per_task = sg_ceil_div(TASK_LOGITS, sg_max(job->vocab, 256))};
    sg_workspace workspace = {0};
    sg_workspace_take(&workspace, sg_min(CHUNK, job->tokens), sizeof(row_state));
    sg_status status = sg_workspace_acquire(job->call, &workspace);
    if (workspace.base != NULL) {
        self.rows = sg_workspace_take(&workspace, sg_min(CHUNK, job->tokens), sizeof(row_state));
        status = run(&self);
    }
    sg_workspace_release(&workspace);
    return status;
}
