/* G, the gradient of a tile's raw logits, and the loops over the tiles. */
#include <math.h>

#include "ops/loss/soft/tile.h"
#include "runtime/parallel.h"

/* ---- Each token's terms ---------------------------------------------------------------------- */

/* The gradient is `total` times the softmax, less the targets, which sum to `total`. `others` is
 * their sum without the top entry's. An id's target is minus its coefficient. */
static void find_terms(const sg_soft_engine *engine, int64_t index, int64_t first) {
    const sg_soft_job *job = engine->job;
    const sg_soft_record *record = &engine->records[index];
    const sg_soft_softmax *softmax = record->softmax;
    const int64_t position = engine->positions[index];
    const double of_loss = sg_coefficient(job->coefficients.loss, position);
    const double of_entropy = sg_coefficient(job->coefficients.entropy, position);
    double total = job->has_teacher ? 0.0 : of_loss * record->total;
    double others = of_loss * record->others;
    const int64_t count = job->target.id_count;
    for (int64_t at = position * count; at < (position + 1) * count; at++) {
        const int64_t id = job->target.ids[at];
        const double target = id >= 0 ? -sg_coefficient(job->coefficients.logprobs, at) : 0.0;
        total += target;
        others += id != softmax->top ? target : 0.0;
    }
    const double scale = sg_scale_at(&job->student, position);
    const double top = exp(-softmax->log_sum);
    const double of_logsumexp =
        2 * job->target.z_loss * of_loss * (softmax->max + softmax->log_sum);
    const double shared = of_logsumexp - of_entropy * (record->entropy - softmax->log_sum);
    engine->terms[index - first] = (sg_soft_terms){
        .constant = (float)(scale * (total + shared) * top),
        .linear = (float)(scale * -of_entropy * top),
        .top_value = (float)(scale * (total * expm1(-softmax->log_sum) + others + shared * top)),
        .of_loss = (float)(scale * (count > 0 ? -1.0 : of_loss)),
        .own_divergence = (float)record->total,
    };
    /* Without a softcap the sum of a row of G is known. With one, the tiles add it up. */
    engine->totals[index - first] = job->student.problem.softcap == 0 ? scale * of_logsumexp : 0.0;
}

static void start_task(const void *data, sg_task task) {
    const sg_soft_tile *tile = data;
    const sg_soft_engine *engine = tile->engine;
    const sg_job *student = &engine->job->student;
    for (int64_t token = task.begin; token < task.end; token++) {
        find_terms(engine, tile->chunk_start + token, tile->chunk_start);
    }
    if (sg_present(&student->gradients.weight)) {
        const sg_rect rect = {tile->chunk_start + task.begin, 0, (int)(task.end - task.begin),
                              (int)student->hidden};
        sg_pack_right(engine->gradient_microkernel, &engine->head->input, rect,
                      &engine->packed_input, task.begin, 0);
    }
}

/* ---- G --------------------------------------------------------------------------------------- */

/* The coefficients of a token's ids as a dense row over the tile's entries, or NULL for zeros. */
static const float *spread_ids(const sg_soft_tile *tile, int64_t index, float *to) {
    const sg_soft_job *job = tile->engine->job;
    const int64_t count = job->coefficients.logprobs != NULL ? job->target.id_count : 0;
    const int64_t first = tile->engine->positions[index] * count;
    const float *found = NULL;
    for (int64_t at = first; at < first + count; at++) {
        const int64_t column = job->target.ids[at] - tile->logits.first_entry;
        if (column < 0 || column >= tile->logits.entries) {
            continue;
        }
        if (found == NULL) {
            found = memset(to, 0, sizeof *to * (size_t)sg_round_up(tile->logits.entries, SG_LANES));
        }
        to[column] += (float)job->coefficients.logprobs[at];
    }
    return found;
}

/* The gradient of a probability is minus its share of log p. */
static void write_target_gradient(const sg_soft_tile *tile, int64_t index,
                                  const sg_soft_piece *piece) {
    const sg_soft_engine *engine = tile->engine;
    const sg_soft_job *job = engine->job;
    const sg_soft_softmax *softmax = engine->records[index].softmax;
    const double softcap = job->student.problem.softcap;
    const double factor = (job->target.label_smoothing - 1) *
                          sg_coefficient(job->coefficients.loss, engine->positions[index]);
    float values[SG_MAX_TILE_ENTRIES];
    for (int column = 0; column < piece->count; column++) {
        const double raw = piece->student.values[column];
        const double z = softcap != 0 ? softcap * tanh(raw / softcap) : raw;
        const double x = column == piece->student.top ? 0.0 : z - softmax->max;
        const double weight = sg_class_weight(&job->student, tile->logits.first_entry + column);
        values[column] = (float)(factor * weight * (x - softmax->log_sum));
    }
    const sg_rows to = sg_soft_row_of(engine, &job->student.gradients.probabilities, index);
    sg_write_row(&to, 0, tile->logits.first_entry, piece->count, values);
}

static void differentiate_row(const sg_soft_tile *tile, int64_t token, float *out) {
    const sg_soft_engine *engine = tile->engine;
    const sg_job *student = &engine->job->student;
    const sg_soft_rows *logits = &tile->logits;
    const int64_t index = logits->first_token + token;
    float targets[SG_MAX_TILE_ENTRIES];
    sg_soft_piece piece =
        sg_soft_piece_at(engine, logits, index, logits->first_entry, (int)logits->entries, targets);
    if (engine->job->target.id_count > 0) {
        piece.targets = spread_ids(tile, index, targets);
    }
    const float sum =
        engine->kernels->soft_gradient(&piece, &engine->terms[index - tile->chunk_start], out);
    if (student->problem.softcap != 0) {
        engine->totals[index - tile->chunk_start] += sum;
    }
    if (sg_present(&student->gradients.probabilities)) {
        write_target_gradient(tile, index, &piece);
    }
    if (!sg_present(&student->problem.weight) && sg_present(&student->gradients.input)) {
        const sg_rows to = sg_soft_row_of(engine, &student->gradients.input, index);
        sg_write_row(&to, 0, logits->first_entry, piece.count, out);
    }
}

/* A task starts at an even token, because a word of bfloat16 pairs two tokens in G's transpose. */
static void differentiate_task(const void *data, sg_task task) {
    const sg_soft_tile *tile = data;
    const sg_soft_engine *engine = tile->engine;
    const sg_microkernel *microkernel = engine->gradient_microkernel;
    const int count = (int)tile->logits.entries;
    for (int64_t token = task.begin; token < task.end; token++) {
        char *row = tile->by_token.data + token * tile->by_token.stride;
        if (microkernel->dtype == SG_FLOAT32) {
            differentiate_row(tile, token, (float *)row);
            continue;
        }
        float values[SG_MAX_TILE_ENTRIES];
        differentiate_row(tile, token, values);
        engine->kernels->to_bfloat16((uint16_t *)row, values, (int)sg_round_up(count, SG_LANES));
        const bool is_odd = token % 2 == 1;
        if (sg_present(&engine->job->student.gradients.weight) &&
            (is_odd || token + 1 == task.end)) {
            microkernel->pack_step(tile->by_entry.data + token / 2 * tile->by_entry.step,
                                   (ptrdiff_t)microkernel->columns * SG_WORD,
                                   is_odd ? row - tile->by_token.stride : row, is_odd ? row : NULL,
                                   count);
        }
    }
}

/* ---- The loops ------------------------------------------------------------------------------- */

static void place_logit_gradients(sg_soft_tile *tile) {
    const sg_soft_engine *engine = tile->engine;
    const sg_microkernel *microkernel = engine->gradient_microkernel;
    const int64_t stride =
        sg_soft_gradient_stride(engine->tile_entries, sg_dtype_size(microkernel->dtype));
    tile->by_token =
        (sg_panels){.data = engine->logit_gradients, .stride = stride, .step = SG_WORD};
    /* With one value a word, the same words serve both products. Pairs need a second copy. */
    tile->by_entry = (sg_panels){.data = engine->logit_gradients +
                                         (microkernel->per_word > 1 ? engine->block * stride : 0),
                                 .stride = SG_WORD,
                                 .step = sg_soft_gradient_stride(engine->tile_entries, SG_WORD)};
}

/* Goes through the blocks of tokens from `first` up to `end`, for the tile's entries. */
static sg_status run_blocks(sg_soft_tile *tile, const sg_soft_rows *kept, int64_t first,
                            int64_t end) {
    const sg_soft_engine *engine = tile->engine;
    const int64_t entry = tile->logits.first_entry;
    const int64_t entries = tile->logits.entries;
    const int64_t blocks = sg_max(sg_ceil_div(end - first, engine->block), 1);
    const int64_t block = sg_round_up(sg_ceil_div(end - first, blocks), SG_PANEL_MULTIPLE);
    for (; first < end; first += block) {
        const int64_t tokens = sg_min(block, end - first);
        if (kept != NULL) {
            tile->logits = sg_soft_part(engine, kept, first, tokens, entry, entries);
        } else {
            tile->logits = (sg_soft_rows){
                engine->tile_rows, engine->tile_entries, first, tokens, entry, entries};
            SG_TRY(sg_compute_soft_logits(engine, &tile->logits));
            SG_TRY(sg_compute_soft_gaps(engine, &tile->logits));
        }
        SG_TRY(
            sg_parallel_for(engine->job->student.call, tokens, SG_LANES, differentiate_task, tile));
        SG_TRY(sg_multiply_soft_gradients(tile));
    }
    return SG_OK;
}

sg_status sg_differentiate_soft_rows(sg_soft_engine *engine, const sg_soft_rows *kept,
                                     int64_t tokens) {
    const sg_job *student = &engine->job->student;
    const int64_t first = kept->first_token;
    const int64_t split = first + kept->tokens;
    sg_soft_tile tile = {.engine = engine, .chunk_start = first, .chunk_end = first + tokens};
    place_logit_gradients(&tile);
    SG_TRY(sg_parallel_for(student->call, tokens, SG_LANES, start_task, &tile));
    SG_TRY(sg_pack_soft_inputs(engine, split, tile.chunk_end - split));
    for (int64_t entry = 0; entry < student->vocab; entry += engine->tile_entries) {
        tile.logits.first_entry = entry;
        tile.logits.entries = sg_min(engine->tile_entries, student->vocab - entry);
        SG_TRY(sg_centre_soft_tile(&tile));
        SG_TRY(run_blocks(&tile, kept, first, split));
        SG_TRY(run_blocks(&tile, NULL, split, tile.chunk_end));
    }
    return sg_write_soft_input_gradient(&tile);
}
