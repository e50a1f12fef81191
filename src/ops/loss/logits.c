/* The native engine for logits that exist already. It reads each token's row once in forward and
 * once in backward, and keeps only the token's record in between. */
#include "base/sizes.h"
#include "ops/loss/saved.h"
#include "ops/loss/softmax.h"
#include "runtime/parallel.h"
#include "runtime/rows.h"
#include "runtime/workspace.h"

enum {
    CHUNK = 4096,          /* tokens in one parallel loop */
    TASK_LOGITS = 1 << 16, /* a task takes whole rows, with at least this many logits */
    BUFFER = 2048,         /* logits in one call of a kernel */
};

typedef struct row_state {
    sg_token token;
    sg_totals totals;
    sg_record record;
    sg_token_gradient gradient;
} row_state;

typedef struct chunk {
    const sg_job *job;
    row_state *rows; /* [count] */
    int64_t count;
} chunk;

typedef struct row_buffers {
    _Alignas(SG_CACHE_LINE) float values[BUFFER];
    float slopes[BUFFER];
    float class_weight[BUFFER];
} row_buffers;

/* The one row of a tensor that belongs to a token. */
static sg_rows row_of(const sg_job *job, const sg_tensor *tensor, int round_to, sg_token token) {
    sg_rows row = sg_rows_of(job->call->kernels, tensor, round_to);
    row.data = sg_address(tensor, sg_row_offset(tensor, token.position));
    return row;
}

static sg_logit_row read_logits(const sg_job *job, const sg_rows *row, sg_token token,
                                int64_t first, row_buffers *buffers) {
    const int64_t label = token.label;
    const int count = (int)sg_min(BUFFER, job->vocab - first);
    sg_copy_row(row, 0, first, count, buffers->values);
    const float *weights = sg_smoothing_weights(job, first, count, buffers->class_weight);
    if (weights != NULL && weights != buffers->class_weight) {
        memcpy(buffers->class_weight, weights, sizeof *weights * (size_t)count);
    }
    const bool next_is_whole = row->column_stride == 1 && first + count + BUFFER <= job->vocab;
    return (sg_logit_row){
        .values = buffers->values,
        .slopes = job->problem.softcap != 0 ? buffers->slopes : NULL,
        .class_weight = job->smooth ? buffers->class_weight : NULL,
        .ahead = next_is_whole ? sg_row_address(row, 0, first + count) : row->data,
        .ahead_step = next_is_whole ? SG_LANES * sg_dtype_size(row->dtype) : 0,
        .count = count,
        .label = label >= first && label < first + count ? (int)(label - first) : -1,
        .scale = (float)sg_scale_at(job, token.position),
        .softcap = (float)job->problem.softcap,
    };
}

static void summarize_row(const sg_job *job, row_state *state) {
    const sg_rows row = row_of(job, &job->problem.input, (int)job->problem.round_to, state->token);
    row_buffers buffers;
    state->totals = sg_empty_totals();
    for (int64_t first = 0; first < job->vocab; first += BUFFER) {
        const sg_logit_row logits = read_logits(job, &row, state->token, first, &buffers);
        sg_softmax_sums sums;
        job->call->kernels->summarize_row(&logits, sg_wanted_sums(job), &sums);
        sg_add_range(job, &state->totals, &sums, 0, first);
    }
    const float label = *sg_read_row(&row, 0, state->token.label, 1, buffers.values);
    state->record = sg_finish_record(job, state->token, &state->totals, label);
}

static void differentiate_row(const sg_job *job, row_state *state) {
    const sg_rows row = row_of(job, &job->problem.input, (int)job->problem.round_to, state->token);
    const sg_rows gradient = row_of(job, &job->gradients.input, SG_NONE, state->token);
    row_buffers buffers;
    sg_gradient_terms terms;
    sg_set_terms(&terms, 0, &state->record, &state->gradient);
    for (int64_t first = 0; first < job->vocab; first += BUFFER) {
        const sg_logit_row logits = read_logits(job, &row, state->token, first, &buffers);
        job->call->kernels->differentiate_row(&logits, &terms);
        if (logits.label >= 0) {
            logits.values[logits.label] = (float)state->gradient.label;
        }
        sg_write_row(&gradient, 0, first, logits.count, logits.values);
    }
}

static void summarize_task(const void *data, sg_task task) {
    const chunk *self = data;
    for (int64_t row = task.begin; row < task.end; row++) {
        summarize_row(self->job, &self->rows[row]);
    }
}

static void differentiate_task(const void *data, sg_task task) {
    const chunk *self = data;
    for (int64_t row = task.begin; row < task.end; row++) {
        differentiate_row(self->job, &self->rows[row]);
    }
}

static sg_status run_chunk(const chunk *self) {
    const sg_job *job = self->job;
    /* A short row costs as much as a few hundred logits, for its float64 logarithms. */
    const int64_t grain = sg_ceil_div(TASK_LOGITS, sg_max(job->vocab, 256));
    if (job->forward) {
        SG_TRY(sg_parallel_for(job->call, self->count, grain, summarize_task, self));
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
    return sg_parallel_for(job->call, job->backward ? self->count : 0, grain, differentiate_task,
                           self);
}

static void lay_out(void *data, sg_workspace *workspace) {
    chunk *self = data;
    self->rows = sg_workspace_take(workspace, sg_min(CHUNK, self->job->tokens), sizeof(row_state));
}

static sg_status run(void *data) {
    chunk *self = data;
    const sg_job *job = self->job;
    sg_start_saved(job);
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
    return sg_with_workspace(job->call, lay_out, run, &(chunk){.job = job});
}
