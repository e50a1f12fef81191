/* The logits of tokens on which a student nearly agrees with its teacher, summed in float64.
 *
 * The error of a float32 logit, over the gap between the two heads' logits, is the relative error
 * of a divergence's gradient. So the gap is taken before anything is rounded. */
#include <math.h>

#include "ops/loss/soft/engine.h"
#include "runtime/parallel.h"

enum {
    DEPTH = 256,
    VECTORS = SG_MAX_FLOAT64_TOKENS / SG_LANES,
    TASK_ENTRIES = 16 * SG_FLOAT64_ROWS
};

typedef struct batch {
    const sg_soft_engine *engine;
    const sg_soft_rows *rows;
    int64_t indices[SG_MAX_FLOAT64_TOKENS];
    double scales[2][SG_MAX_FLOAT64_TOKENS];
    int count;
} batch;

typedef double microtiles[VECTORS][SG_FLOAT64_ROWS * SG_LANES];

static void pack_task(const void *data, sg_task task) {
    const batch *self = data;
    const sg_soft_head *head = &self->engine->head[task.begin % 2];
    const int64_t first = task.begin / 2 * SG_LANES;
    const int64_t hidden = head->job->hidden;
    double *to = head->float64_input + first * hidden;
    for (int64_t k = 0; k < hidden; k += DEPTH) {
        const int depth = (int)sg_min(DEPTH, hidden - k);
        for (int lane = 0; lane < SG_LANES; lane++) {
            float buffer[DEPTH];
            const int64_t index = self->indices[sg_min(first + lane, self->count - 1)];
            const float *values = sg_read_row(&head->input, index, k, depth, buffer);
            for (int step = 0; step < depth; step++) {
                to[(k + step) * SG_LANES + lane] = values[step];
            }
        }
    }
}

/* The raw logits of `count` entries from `entry` on, for all of the batch's tokens. */
static void multiply(const batch *self, const sg_soft_head *head, int64_t entry, int count,
                     microtiles sums) {
    const int64_t hidden = head->job->hidden;
    memset(sums, 0, sizeof(microtiles));
    for (int64_t k = 0; k < hidden; k += DEPTH) {
        const int depth = (int)sg_min(DEPTH, hidden - k);
        double wide[SG_FLOAT64_ROWS * DEPTH];
        for (int row = 0; row < SG_FLOAT64_ROWS; row++) {
            float buffer[DEPTH];
            const float *values =
                sg_read_row(&head->weight, entry + sg_min(row, count - 1), k, depth, buffer);
            self->engine->kernels->accumulate_float64(wide + (ptrdiff_t)row * depth, values, 0.0,
                                                      depth);
        }
        for (int64_t vector = 0; vector * SG_LANES < self->count; vector++) {
            const double *input = head->float64_input + (vector * hidden + k) * SG_LANES;
            self->engine->kernels->multiply_float64(sums[vector], wide, input, depth);
        }
    }
}

static double capped(const sg_soft_head *head, double logit) {
    const double softcap = head->job->problem.softcap;
    return softcap != 0 ? softcap * tanh(logit / softcap) : logit;
}

static void write_gaps(const batch *self, int64_t column, int count) {
    const sg_soft_engine *engine = self->engine;
    const int64_t entry = self->rows->first_entry + column;
    microtiles sums[2];
    float bias[2][SG_LANES];
    for (int head = 0; head < 2; head++) {
        const sg_rows all_bias = sg_bias_of(engine->head[head].job);
        sg_copy_row(&all_bias, 0, entry, count, bias[head]);
        multiply(self, &engine->head[head], entry, count, sums[head]);
    }
    for (int token = 0; token < self->count; token++) {
        const int64_t index = self->indices[token];
        float *student = sg_soft_row(engine, self->rows, index, SG_STUDENT) + column;
        float *gaps = sg_soft_row(engine, self->rows, index, SG_TEACHER) + column;
        for (int row = 0; row < count; row++) {
            double z[2];
            for (int head = 0; head < 2; head++) {
                const double product =
                    sums[head][token / SG_LANES][row * SG_LANES + token % SG_LANES];
                z[head] = self->scales[head][token] * (product + bias[head][row]);
            }
            student[row] = (float)z[SG_STUDENT];
            const double s = capped(&engine->head[SG_STUDENT], z[SG_STUDENT]);
            const double t = capped(&engine->head[SG_TEACHER], z[SG_TEACHER]);
            /* An entry that the student masks has no probability to speak of in the teacher. */
            const bool is_masked = s < engine->records[index].softmax[SG_STUDENT].max - 1e4;
            gaps[row] = is_masked ? 0.0F : (float)((t - s) - engine->records[index].gap_base);
        }
    }
}

static void gap_task(const void *data, sg_task task) {
    for (int64_t column = task.begin; column < task.end; column += SG_FLOAT64_ROWS) {
        write_gaps(data, column, (int)sg_min(SG_FLOAT64_ROWS, task.end - column));
    }
}

sg_status sg_compute_soft_gaps(const sg_soft_engine *engine, const sg_soft_rows *rows) {
    sg_call *call = engine->job->student.call;
    const int64_t end = rows->first_token + rows->tokens;
    batch self = {.engine = engine, .rows = rows};
    for (int64_t index = rows->first_token; index < end; index++) {
        if (engine->records[index].nearly_agrees) {
            for (int head = 0; head < 2; head++) {
                self.scales[head][self.count] =
                    sg_scale_at(engine->head[head].job, engine->positions[index]);
            }
            self.indices[self.count++] = index;
        }
        if (self.count == engine->float64_tokens || (self.count > 0 && index == end - 1)) {
            SG_TRY(
                sg_parallel_for(call, 2 * sg_ceil_div(self.count, SG_LANES), 1, pack_task, &self));
            SG_TRY(sg_parallel_for(call, rows->entries, TASK_ENTRIES, gap_task, &self));
            self.count = 0;
        }
    }
    return SG_OK;
}
