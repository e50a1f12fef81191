/* The statistics of whole rows of logits, from the float32 sums that kernels give for each piece.
 *
 * With x = z - max, and R the sum of exp(x) over all entries but the top one, log p = x - log1p(R).
 * So a confident token's loss and its 1 - p never come from a subtraction. */
#include <math.h>

#include "ops/loss/soft/engine.h"
#include "runtime/parallel.h"

/* The sums of sg_kernels.soft_moments and soft_divergence. */
enum { SUM_EXP, MOMENT, SQUARES, SUM_X };
enum { OF_TEACHER, OF_STUDENT, DIFFERENCE, DIFFERENCE_SQUARES };

typedef struct row {
    const sg_soft_engine *engine;
    const sg_soft_rows *rows;
    int64_t index;
} row;

static float capped(const sg_soft_engine *engine, int head, float logit) {
    const double softcap = engine->head[head].job->problem.softcap;
    return softcap != 0 ? (float)(softcap * tanh(logit / softcap)) : logit;
}

static sg_soft_logits logits_at(const row *self, int head, int64_t entry) {
    const sg_soft_softmax *softmax = &self->engine->records[self->index].softmax[head];
    const float *values = sg_soft_row(self->engine, self->rows, self->index, head);
    return (sg_soft_logits){
        .values = values + (entry - self->rows->first_entry),
        .softcap = (float)self->engine->head[head].job->problem.softcap,
        .max = softmax->max,
        .log_sum = (float)softmax->log_sum,
        .top = (int)sg_clamp(softmax->top - entry, -1, SG_MAX_TILE_ENTRIES),
    };
}

/* The probabilities, smoothed and times the class weights, and zeros up to a whole vector. */
static void read_targets(const row *self, int64_t entry, int count, float *to) {
    const sg_soft_job *job = self->engine->job;
    const sg_rows given = sg_soft_row_of(self->engine, &job->target.probabilities, self->index);
    sg_copy_row(&given, 0, entry, count, to);
    const float kept = (float)(1 - job->target.label_smoothing);
    const float spread = (float)(job->target.label_smoothing / (double)job->student.vocab);
    for (int index = 0; spread != 0 && index < count; index++) {
        to[index] = to[index] * kept + spread;
    }
    if (sg_present(&job->student.problem.class_weight)) {
        float buffer[SG_MAX_TILE_ENTRIES];
        const sg_rows all =
            sg_rows_of(self->engine->kernels, &job->student.problem.class_weight, SG_NONE);
        const float *weights = sg_read_row(&all, 0, entry, count, buffer);
        for (int index = 0; index < count; index++) {
            to[index] *= weights[index];
        }
    }
}

sg_soft_piece sg_soft_piece_at(const sg_soft_engine *engine, const sg_soft_rows *rows,
                               int64_t index, int64_t entry, int count, float *buffer) {
    const row self = {engine, rows, index};
    const sg_soft_target *target = &engine->job->target;
    sg_soft_piece piece = {.student = logits_at(&self, SG_STUDENT, entry), .count = count};
    if (sg_present(&target->probabilities)) {
        read_targets(&self, entry, count, buffer);
        piece.targets = buffer;
    } else if (engine->job->has_teacher) {
        piece.teacher = logits_at(&self, SG_TEACHER, entry);
        piece.teacher_is_gap = engine->records[index].nearly_agrees;
        piece.gap_offset = engine->records[index].gap_offset;
        piece.divergence = (int)target->divergence;
        piece.beta = (float)target->beta;
        piece.rest = (float)(1 - target->beta);
    }
    return piece;
}

static int piece_count(const row *self, int64_t entry) {
    return (int)sg_min(SG_MAX_TILE_ENTRIES, self->rows->entries - entry);
}

static void sum_pieces(const row *self, void (*kernel)(const sg_soft_piece *, double *),
                       double sums[4]) {
    memset(sums, 0, 4 * sizeof *sums);
    for (int64_t entry = 0; entry < self->rows->entries; entry += SG_MAX_TILE_ENTRIES) {
        float buffer[SG_MAX_TILE_ENTRIES];
        const sg_soft_piece piece = sg_soft_piece_at(self->engine, self->rows, self->index, entry,
                                                     piece_count(self, entry), buffer);
        kernel(&piece, sums);
    }
}

/* ---- One softmax ----------------------------------------------------------------------------- */

/* The first of the largest values. */
static int64_t find_top(const row *self, const float *values) {
    int64_t top = 0;
    float max = -INFINITY;
    for (int64_t entry = 0; entry < self->rows->entries; entry += SG_MAX_TILE_ENTRIES) {
        const float largest =
            self->engine->kernels->largest(values + entry, piece_count(self, entry));
        if (largest > max) {
            max = largest;
            top = entry;
        }
    }
    while (top + 1 < self->rows->entries && values[top] < max) {
        top++;
    }
    return top;
}

static void normalize(const row *self, int head, double moments[4]) {
    const sg_soft_engine *engine = self->engine;
    sg_soft_softmax *softmax = &engine->records[self->index].softmax[head];
    float *values = sg_soft_row(engine, self->rows, self->index, head);
    const int64_t top = find_top(self, values);
    /* The top logit's error is a confident token's relative error. A huge one is left as it is,
     * because the others, which are as inexact, might then exceed it by far. */
    if (sg_present(&engine->head[head].job->problem.weight) && fabsf(values[top]) < 1e4F) {
        values[top] = (float)sg_precise_soft_logit(engine, head, self->index, top);
    }
    *softmax = (sg_soft_softmax){values[top], capped(engine, head, values[top]), 0.0, top};
    memset(moments, 0, 4 * sizeof *moments);
    for (int64_t entry = 0; entry < self->rows->entries; entry += SG_MAX_TILE_ENTRIES) {
        const sg_soft_piece piece = {.student = logits_at(self, head, entry),
                                     .count = piece_count(self, entry)};
        engine->kernels->soft_moments(&piece, moments);
    }
    /* A row whose largest logit is not finite has no softmax. */
    softmax->log_sum = isfinite(softmax->max) ? log1p(moments[SUM_EXP]) : NAN;
}

static double logprob(const row *self, float logit) {
    const sg_soft_softmax *softmax = self->engine->records[self->index].softmax;
    const double x = (double)capped(self->engine, SG_STUDENT, logit) - softmax->max;
    return (x > 0 ? 0.0 : x) - softmax->log_sum;
}

static void report_ids(const row *self) {
    const sg_soft_job *job = self->engine->job;
    const int64_t position = self->engine->positions[self->index];
    const float *values = sg_soft_row(self->engine, self->rows, self->index, SG_STUDENT);
    const int64_t count = job->stats.logprobs != NULL ? job->target.id_count : 0;
    for (int64_t at = position * count; at < (position + 1) * count; at++) {
        job->stats.logprobs[at] =
            job->target.ids[at] >= 0 ? logprob(self, values[job->target.ids[at]]) : 0.0;
    }
    if (job->stats.top_k == 0) {
        return;
    }
    enum { GROUP = 128 }; /* most such groups hold no value that is large enough */
    sg_top_k top = sg_start_top_k(job, position);
    for (int64_t first = 0; first < self->rows->entries; first += GROUP) {
        const int some = (int)sg_min(GROUP, self->rows->entries - first);
        if (top.size == top.k &&
            self->engine->kernels->largest(values + first, some) <= top.values[0]) {
            continue;
        }
        for (int64_t entry = first; entry < first + some; entry++) {
            if (top.size < top.k || values[entry] > top.values[0]) {
                sg_offer(&top, values[entry], entry);
            }
        }
    }
    sg_finish_top_k(&top);
    for (int64_t rank = 0; rank < top.k; rank++) {
        top.values[rank] = logprob(self, (float)top.values[rank]);
    }
}

/* ---- The losses ------------------------------------------------------------------------------ */

static double cross_entropy(const row *self) {
    sg_soft_record *record = &self->engine->records[self->index];
    double sums[4];
    float at_top[SG_LANES];
    sum_pieces(self, self->engine->kernels->soft_cross_entropy, sums);
    read_targets(self, record->softmax->top, 1, at_top);
    record->others = sums[1];
    record->total = sums[1] + at_top[0];
    return record->total * record->softmax->log_sum - sums[0];
}

/* Whether the logits' rounding errors would cost the gradient its bound of 2e-5. They grow with the
 * largest logit, and again with a common offset, which is in every partial sum of a product. */
static bool needs_float64(const row *self, const double moments[4], double difference_squares) {
    const sg_soft_softmax *softmax = self->engine->records[self->index].softmax;
    const sg_problem *problem = &self->engine->job->student.problem;
    const double largest = fmaxf(fabsf(softmax[SG_STUDENT].max), fabsf(softmax[SG_TEACHER].max));
    const double mean = softmax->max + moments[SUM_X] / (double)self->rows->entries;
    double least_gap = (largest + 1) / 100 + (fabs(mean) < 1e4 ? fabs(mean) : largest) / 50;
    if (sg_is_16_bit(problem->round_to) || sg_is_16_bit(problem->input.dtype)) {
        least_gap /= 16; /* its gradients have a wider bound, and only the loss is at stake */
    }
    /* The norm of s - t if every gap were 1. Logits that are the same to the bit have none. */
    const double top = exp(-softmax->log_sum);
    const double unit = top * top * (moments[SQUARES] + pow(top * moments[SUM_EXP], 2));
    return difference_squares > 0 && difference_squares < least_gap * least_gap * unit &&
           largest < 1e4;
}

static double divergence(const row *self, const double moments[4]) {
    const sg_soft_engine *engine = self->engine;
    const sg_soft_target *target = &engine->job->target;
    sg_soft_record *record = &engine->records[self->index];
    const sg_soft_softmax *student = &record->softmax[SG_STUDENT];
    const sg_soft_softmax *teacher = &record->softmax[SG_TEACHER];
    double sums[4];
    if (record->nearly_agrees) {
        /* gap_base came from the float32 rows. This is what makes the teacher's sum 1. */
        record->gap_offset = 0.0F;
        sum_pieces(self, engine->kernels->soft_divergence, sums);
        record->gap_offset = (float)log1p(-sums[DIFFERENCE]);
    } else {
        normalize(self, SG_TEACHER, sums);
        record->gap_offset = (float)(teacher->log_sum - student->log_sum);
    }
    sum_pieces(self, engine->kernels->soft_divergence, sums);
    const double beta = target->divergence == SG_DIVERGENCE_JSD ? target->beta : 0.5;
    const double mixed = beta * sums[OF_TEACHER] + (1 - beta) * sums[OF_STUDENT];
    const double loss = target->divergence == SG_DIVERGENCE_JSD ? mixed : 2 * mixed;
    record->total = sums[OF_STUDENT];
    if (!record->nearly_agrees && loss < 1e3 &&
        needs_float64(self, moments, sums[DIFFERENCE_SQUARES])) {
        record->nearly_agrees = true;
        record->gap_base =
            ((double)teacher->max - student->max) + (teacher->log_sum - student->log_sum);
    }
    return loss;
}

static void summarize(const row *self) {
    const sg_soft_job *job = self->engine->job;
    sg_soft_record *record = &self->engine->records[self->index];
    const sg_soft_softmax *softmax = record->softmax;
    double moments[4];
    normalize(self, SG_STUDENT, moments);
    record->entropy = softmax->log_sum - moments[MOMENT] / (1 + moments[SUM_EXP]);
    const double logsumexp = softmax->max + softmax->log_sum;
    sg_soft_values values = {
        .loss = job->target.z_loss * logsumexp * logsumexp,
        .entropy = record->entropy,
        .mean_logit = softmax->max + moments[SUM_X] / (double)job->student.vocab,
        .log_sum_squares = log1p(moments[SQUARES]) - 2 * softmax->log_sum,
        .argmax = softmax->top,
    };
    if (job->has_teacher) {
        values.loss += divergence(self, moments);
    } else if (sg_present(&job->target.probabilities)) {
        values.loss += cross_entropy(self);
    }
    sg_report_soft_values(job, self->engine->positions[self->index], &values);
    report_ids(self);
}

static void first_task(const void *data, sg_task task) {
    row self = *(const row *)data;
    for (int64_t token = task.begin; token < task.end; token++) {
        self.index = self.rows->first_token + token;
        memset(&self.engine->records[self.index], 0, sizeof(sg_soft_record));
        summarize(&self);
    }
}

static void second_task(const void *data, sg_task task) {
    row self = *(const row *)data;
    for (int64_t token = task.begin; token < task.end; token++) {
        self.index = self.rows->first_token + token;
        if (self.engine->records[self.index].nearly_agrees) {
            summarize(&self);
        }
    }
}

sg_status sg_summarize_soft_rows(const sg_soft_engine *engine, const sg_soft_rows *rows) {
    sg_call *call = engine->job->student.call;
    const row all = {engine, rows, 0};
    /* A short row costs as much as a few hundred logits, for its float64 logarithms. */
    const int64_t grain = sg_ceil_div(1 << 16, sg_max(rows->entries, 256));
    SG_TRY(sg_parallel_for(call, rows->tokens, grain, first_task, &all));
    if (!engine->job->has_teacher) {
        return SG_OK;
    }
    SG_TRY(sg_compute_soft_gaps(engine, rows));
    return sg_parallel_for(call, rows->tokens, grain, second_task, &all);
}
