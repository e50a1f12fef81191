/* Native soft targets: the plan, the memory, and the loop over chunks.
 *
 * A sixteenth of the budget is for the threads, and at most three for a tile. The rest holds rows
 * of logits, in the saved state or in the workspace. Each also gets a part of the 16 MiB. */
#include "ops/loss/soft/engine.h"

#include "ops/loss/saved.h"

enum {
    FREE_BYTES = 3 << 20,
    TOKEN_STATE_BYTES = 192, /* a token's record, and its place in the engine's other arrays */
    /* Gradients of fewer tokens or entries are multiplied in float32, because the errors of
     * rounding G to bfloat16 would not average out. */
    MIN_BFLOAT16_TOKENS = 32,
    MIN_BFLOAT16_VOCAB = 256,
    /* Enough tokens to make reading the head cheap, and with its gradient to make writing that so.
     */
    BEST_CHUNK = 384,
    BEST_TRAINED_CHUNK = 1152,
    BEST_BLOCK = 768,
    /* Fewer multiply-adds than this are done before a second thread would wake. */
    MIN_THREADED_WORK = 1 << 20,
};

_Static_assert(sizeof(sg_soft_record) <= SG_SOFT_SAVED_LEAST(1) - SG_SOFT_SAVED_LEAST(0),
               "a record must fit a token's room");

/* ---- The plan -------------------------------------------------------------------------------- */

static int64_t row_bytes(const sg_soft_engine *engine) {
    return engine->heads * engine->pitch * (int64_t)sizeof(float);
}

static int64_t weight_columns(const sg_job *job) {
    return sg_present(&job->problem.weight) ? job->hidden : 0;
}

/* The tokens' buffers may take 16 * tokens * hidden bytes and 2 MiB beyond the budget. With a small
 * hidden size, padding and each token's state push them past that. The excess comes out of the
 * budget. */
static int64_t excess_bytes(const sg_soft_engine *engine) {
    const sg_job *student = &engine->job->student;
    const int64_t hidden = weight_columns(student);
    const int64_t of_teacher = engine->heads > 1 ? engine->job->teacher.hidden : 0;
    const int64_t used = TOKEN_STATE_BYTES + 8 * hidden +
                         4 * sg_round_up(hidden, SG_PANEL_MULTIPLE) + 4 * of_teacher;
    const int64_t beyond = sg_max(used - 16 * (student->hidden + of_teacher), 0);
    return sg_max(student->tokens * beyond - 2 * SG_MIB, 0);
}

static int64_t usable_budget(const sg_soft_engine *engine) {
    const int64_t budget = engine->job->student.call->context.memory_budget;
    return sg_min(budget, SG_SIZE_LIMIT) - excess_bytes(engine);
}

static int64_t tile_bytes(const sg_soft_engine *engine) {
    const int64_t hidden = weight_columns(&engine->job->student);
    const int64_t both = engine->heads > 1 ? hidden + engine->job->teacher.hidden : 0;
    const int64_t of_entry = (engine->heads + 1) * engine->block + 2 * hidden;
    return (engine->tile_entries + SG_LANES) * of_entry * 4 + engine->float64_tokens * both * 8;
}

/* Shrinks the longer side of the best tile until it fits. Returns false if even the least is too
 * large. */
static bool fit_tile(sg_soft_engine *engine, int64_t room) {
    const sg_job *student = &engine->job->student;
    engine->block =
        sg_clamp(sg_round_up(student->tokens, SG_PANEL_MULTIPLE), SG_PANEL_MULTIPLE, BEST_BLOCK);
    engine->tile_entries = sg_min(engine->pitch, SG_MAX_TILE_ENTRIES);
    engine->float64_tokens = SG_MAX_FLOAT64_TOKENS;
    while (tile_bytes(engine) > room) {
        int64_t *longer =
            engine->block > engine->tile_entries ? &engine->block : &engine->tile_entries;
        if (*longer > SG_PANEL_MULTIPLE) {
            *longer = sg_round_up(*longer / 2, SG_PANEL_MULTIPLE);
        } else if (engine->float64_tokens > SG_LANES) {
            engine->float64_tokens = SG_LANES;
        } else {
            return false;
        }
    }
    return true;
}

static int64_t least_budget(sg_soft_engine engine) {
    fit_tile(&engine, 0);
    const int64_t for_tile = sg_ceil_div(sg_max(tile_bytes(&engine) - FREE_BYTES, 1), 3) * 16;
    const int64_t for_row = sg_ceil_div(sg_max(row_bytes(&engine) - FREE_BYTES, 1), 3) * 4;
    return sg_max(for_tile, for_row) + excess_bytes(&engine);
}

static void plan(sg_soft_engine *engine) {
    const sg_job *student = &engine->job->student;
    const int64_t budget = usable_budget(engine);
    const int64_t tokens = sg_max(student->tokens, 1);
    fit_tile(engine, budget / 16 * 3 + 3 + FREE_BYTES);
    int64_t room = budget - budget / 16 - sg_max(tile_bytes(engine) - FREE_BYTES, 0);
    if (student->saved != NULL && sg_present(&student->problem.weight)) {
        const int64_t held = student->saved_size - SG_SOFT_SAVED_LEAST(student->tokens);
        const int64_t usable = student->forward ? sg_min(held, room) : held;
        engine->kept = sg_min(sg_fitting(usable, row_bytes(engine)), tokens);
        room -= engine->kept * row_bytes(engine);
    }
    /* A 16-bit gradient of the head cannot be added to, so it takes all the tokens in one pass. */
    const bool adds = !sg_is_16_bit(student->gradients.weight.dtype) &&
                      !sg_is_16_bit(student->gradients.bias.dtype);
    const int64_t best = sg_wants_head(student) ? BEST_TRAINED_CHUNK : BEST_CHUNK;
    const int64_t fitting = sg_max(sg_fitting(room + FREE_BYTES, row_bytes(engine)), 1);
    /* The tokens that are not kept come first, so they can borrow the room of those that are. */
    engine->borrows_kept_rows = engine->kept >= sg_min(fitting, best);
    engine->chunk =
        sg_min(engine->borrows_kept_rows ? engine->kept : fitting, sg_min(best, tokens));
    engine->gradient_chunk =
        student->forward && (adds || engine->chunk == tokens) ? engine->chunk : tokens;
}

/* ---- Memory ---------------------------------------------------------------------------------- */

static void lay_out_head(sg_soft_engine *engine, sg_soft_head *head, sg_workspace *workspace) {
    const sg_job *student = &engine->job->student;
    const int64_t hidden = weight_columns(head->job);
    const int64_t packed = student->backward ? engine->gradient_chunk : engine->chunk;
    head->offsets = sg_workspace_take(workspace, student->tokens, sizeof(int64_t));
    head->packed_input_t = sg_take_panels(workspace, head->microkernel, hidden, packed);
    const int64_t wide = engine->heads > 1 ? engine->float64_tokens : 0;
    head->float64_input = sg_workspace_take(workspace, wide * hidden, sizeof(double));
}

static void lay_out_gradients(sg_soft_engine *engine, sg_workspace *workspace) {
    const sg_job *student = &engine->job->student;
    const sg_gradients *gradients = &student->gradients;
    const int64_t hidden = weight_columns(student);
    const int64_t chunk = engine->gradient_chunk;
    const int64_t entries = engine->tile_entries;
    engine->terms = sg_workspace_take(workspace, chunk, sizeof(sg_soft_terms));
    engine->totals = sg_workspace_take(workspace, chunk, sizeof(double));
    engine->tile_rows = sg_workspace_take(workspace, engine->block * engine->heads * entries, 4);
    engine->logit_gradients =
        sg_workspace_take(workspace, engine->block, sg_soft_gradient_stride(entries + SG_LANES, 4));
    engine->bias_sums = sg_workspace_take(workspace, entries, sizeof(double));
    if (sg_present(&gradients->weight)) {
        /* The room for 64 bfloat16 tokens also holds the 31 that would be float32 after all. */
        engine->packed_input = sg_take_panels(workspace, engine->gradient_microkernel,
                                              sg_round_up(chunk, SG_PANEL_MULTIPLE), hidden);
    }
    if (sg_is_16_bit(gradients->weight.dtype)) {
        engine->weight_sums = sg_workspace_take(workspace, entries * hidden, sizeof(float));
    }
    if (sg_present(&gradients->input)) {
        engine->input_sums = sg_workspace_take(workspace, sg_mul(chunk, hidden), sizeof(float));
        engine->centre = sg_workspace_take(workspace, hidden, sizeof(float));
        engine->centred_weight = sg_workspace_take(workspace, entries * hidden, sizeof(float));
    }
}

static void lay_out(void *data, sg_workspace *workspace) {
    sg_soft_engine *engine = data;
    const sg_job *student = &engine->job->student;
    sg_call *call = student->call;
    engine->positions = sg_workspace_take(workspace, student->tokens, sizeof(int64_t));
    if (student->saved == NULL) {
        engine->records = sg_workspace_take(workspace, student->tokens, sizeof(sg_soft_record));
    }
    if (student->forward && engine->kept < student->tokens && !engine->borrows_kept_rows) {
        engine->chunk_rows = sg_workspace_take(workspace, engine->chunk, row_bytes(engine));
    }
    for (int head = 0; head < engine->heads; head++) {
        lay_out_head(engine, &engine->head[head], workspace);
    }
    if (student->backward) {
        lay_out_gradients(engine, workspace);
    }
    const int64_t sums = (int64_t)SG_RANGE * SG_RANGE;
    const int64_t words =
        SG_RANGE * sg_max(engine->kernels->float32->max_steps + SG_LANES, SG_RANGE);
    const int64_t room = usable_budget(engine) / 16 + FREE_BYTES;
    const bool is_small =
        sg_mul(sg_mul(student->tokens, student->hidden), student->vocab) < MIN_THREADED_WORK;
    call->threads = is_small ? 1 : (int)sg_min(room / ((sums + words) * SG_WORD), call->threads);
    engine->scratch = sg_take_matmul_scratch(workspace, call->threads, sums, words);
}

/* ---- The loop -------------------------------------------------------------------------------- */

static void find_tokens(sg_soft_engine *engine) {
    const sg_job *student = &engine->job->student;
    for (int64_t index = 0, position = -1; index < student->live; index++) {
        position = engine->positions[index] = sg_next_token(student, position + 1).position;
    }
    for (sg_soft_head *head = engine->head; head < engine->head + engine->heads; head++) {
        const sg_problem *problem = &head->job->problem;
        for (int64_t index = 0; index < student->live; index++) {
            head->offsets[index] = sg_row_offset(&problem->input, engine->positions[index]);
        }
        head->input = sg_rows_of(engine->kernels, &problem->input, (int)problem->round_to);
        head->input.offsets = head->offsets;
        if (sg_present(&problem->weight)) {
            head->weight = sg_rows_of(engine->kernels, &problem->weight, (int)problem->round_to);
        }
    }
}

/* Forward decides how many rows are kept, and backward reads that from the saved state. */
static void place_saved(sg_soft_engine *engine) {
    const sg_job *student = &engine->job->student;
    engine->records = (sg_soft_record *)((char *)student->saved + SG_SOFT_SAVED_LEAST(0));
    engine->kept_rows = (float *)((char *)student->saved + SG_SOFT_SAVED_LEAST(student->tokens));
    if (engine->borrows_kept_rows) {
        engine->chunk_rows = engine->kept_rows;
    }
    engine->kept = sg_min(engine->kept, student->forward ? student->live : student->saved->kept);
    const int64_t room = engine->kept;
    /* A word of bfloat16 pairs two tokens, so the first one that is not kept must start a word. */
    engine->kept -= engine->kept < student->live ? engine->kept % 2 : 0;
    if (student->forward) {
        student->saved->kept = engine->kept;
        student->saved->kept_bytes = room * row_bytes(engine);
    }
}

/* Clears the ends of the kept rows, and an odd row's room, so that no byte is left over there. */
static void clear_padding(const sg_soft_engine *engine) {
    const sg_job *student = &engine->job->student;
    const int64_t rows = student->saved->kept_bytes / row_bytes(engine) * engine->heads;
    for (int64_t row = 0; row < rows; row++) {
        const int64_t used = row < engine->kept * engine->heads ? student->vocab : 0;
        memset(engine->kept_rows + row * engine->pitch + used, 0,
               sizeof(float) * (size_t)(engine->pitch - used));
    }
}

/* Goes through the tokens from `first` up to `end` in equal chunks. */
static sg_status run_chunks(sg_soft_engine *engine, int64_t first, int64_t end) {
    const sg_job *student = &engine->job->student;
    const int64_t most = engine->chunk;
    if (first == end) {
        return SG_OK;
    }
    const int64_t even = sg_ceil_div(end - first, sg_ceil_div(end - first, most));
    const int64_t step = sg_min(sg_round_up(even, SG_LANES), most);
    for (; first < end; first += step) {
        float *data = first < engine->kept
                          ? engine->kept_rows + first * engine->heads * engine->pitch
                          : engine->chunk_rows;
        const sg_soft_rows rows = {data, engine->pitch, first, sg_min(step, end - first),
                                   0,    student->vocab};
        SG_TRY(sg_pack_soft_inputs(engine, first, rows.tokens));
        SG_TRY(sg_compute_soft_logits(engine, &rows));
        SG_TRY(sg_summarize_soft_rows(engine, &rows));
        if (student->backward && engine->gradient_chunk == engine->chunk) {
            SG_TRY(sg_differentiate_soft_rows(engine, &rows, rows.tokens));
        }
    }
    return SG_OK;
}

static sg_status run(void *data) {
    sg_soft_engine *engine = data;
    const sg_job *student = &engine->job->student;
    sg_start_saved(student);
    if (student->saved != NULL) {
        place_saved(engine);
    }
    if (student->live == 0) {
        return SG_OK;
    }
    find_tokens(engine);
    if (student->live < MIN_BFLOAT16_TOKENS) {
        engine->gradient_microkernel = engine->kernels->float32;
    }
    if (sg_present(&student->gradients.input) && sg_present(&student->problem.weight)) {
        sg_find_soft_centre(engine);
    }
    if (student->forward) {
        SG_TRY(run_chunks(engine, engine->kept, student->live));
        SG_TRY(run_chunks(engine, 0, engine->kept));
    }
    if (student->forward && student->saved != NULL) {
        clear_padding(engine);
    }
    if (!student->backward || (student->forward && engine->gradient_chunk == engine->chunk)) {
        return SG_OK;
    }
    const sg_soft_rows kept = {engine->kept_rows, engine->pitch, 0, engine->kept, 0,
                               student->vocab};
    return sg_differentiate_soft_rows(engine, &kept, student->live);
}

sg_status sg_run_soft_native(sg_job *student) {
    const sg_soft_job *job = student->objective;
    sg_call *call = student->call;
    sg_soft_engine engine = {.job = job,
                             .kernels = call->kernels,
                             .head = {{.job = student}, {.job = &job->teacher}},
                             .heads = 1 + job->has_teacher,
                             .pitch = sg_round_up(student->vocab, SG_PANEL_MULTIPLE)};
    for (int head = 0; head < engine.heads; head++) {
        engine.head[head].microkernel = sg_microkernel_of(engine.head[head].job);
    }
    engine.gradient_microkernel =
        student->vocab < MIN_BFLOAT16_VOCAB ? call->kernels->float32 : engine.head->microkernel;
    SG_TRY(sg_check_budget(call, least_budget(engine)));
    plan(&engine);
    return sg_with_workspace(call, lay_out, run, &engine);
}
