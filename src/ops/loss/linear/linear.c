/* The fused linear loss: the loops over chunks and tiles, and the memory that they work in. */
#include "ops/loss/linear/engine.h"
#include "ops/loss/saved.h"

enum {
    /* With fewer tokens, the errors of rounding logit gradients to bfloat16 do not average out.
     * float32 then costs nothing, because reading the head takes longer than the arithmetic. */
    MIN_BFLOAT16_TOKENS = 32,
    /* Fewer multiply-adds than this are done before a second thread would wake. */
    MIN_THREADED_WORK = 1 << 20,
    MANY_THREADS = 64,
};

/* ---- Memory ---------------------------------------------------------------------------------- */

static void lay_out_chunk(sg_engine *engine, sg_workspace *workspace) {
    const sg_job *job = engine->job;
    const sg_plan *plan = &engine->plan;
    const int64_t chunk = plan->chunk;
    engine->tokens = sg_workspace_take(workspace, chunk, sizeof(sg_token));
    engine->offsets = sg_workspace_take(workspace, chunk, sizeof(int64_t));
    engine->records = sg_workspace_take(workspace, chunk, sizeof(sg_record));
    engine->totals = sg_workspace_take(workspace, job->forward ? chunk : 0, sizeof(sg_totals));
    engine->packed_input_t = sg_take_panels(workspace, plan->microkernel, job->hidden, chunk);
    if (!job->backward) {
        return;
    }
    engine->states = sg_workspace_take(workspace, chunk, sizeof(sg_token_state));
    engine->terms = sg_workspace_take(workspace, chunk / SG_LANES, sizeof(sg_gradient_terms));
    /* A chunk has room for at least 64 bfloat16 tokens, which also holds 31 float32 ones. */
    if (sg_present(&job->gradients.weight)) {
        engine->packed_input = sg_take_panels(workspace, plan->microkernel, chunk, job->hidden);
    }
    if (sg_present(&job->gradients.bias)) {
        engine->packed_ones =
            sg_take_panels(workspace, engine->kernels->float32, plan->task_tokens, 1);
        engine->packed_ones.depth = plan->task_tokens;
    }
    if (sg_present(&job->gradients.input)) {
        const int dtype = plan->float64_input_sums ? SG_FLOAT64 : SG_FLOAT32;
        void *sums = sg_workspace_take(workspace, sg_mul(plan->input_sum_rows, job->hidden),
                                       sg_dtype_size(dtype));
        engine->input_sums = sg_rows_at(engine->kernels, sums, dtype, job->hidden);
    }
}

static void lay_out_tile(sg_engine *engine, sg_workspace *workspace) {
    const sg_job *job = engine->job;
    const sg_plan *plan = &engine->plan;
    const int64_t sums = plan->tile_ranges * plan->block;
    const int64_t tasks = plan->tile_ranges * sg_ceil_div(plan->block, plan->task_tokens);
    engine->sums = sg_workspace_take(workspace, sums / SG_LANES, sizeof(sg_softmax_sums));
    engine->factors = sg_workspace_take(workspace, plan->online ? sums : 0, sizeof(float));
    engine->logit_gradients = sg_workspace_take(workspace, job->backward ? tasks : 0,
                                                sg_task_gradient_bytes(plan->task_tokens));
    engine->bias_sums = sg_workspace_take(workspace, plan->head_sum_rows, sizeof(float));
    if (sg_is_16_bit(job->gradients.weight.dtype)) {
        engine->weight_sums =
            sg_workspace_take(workspace, sg_mul(plan->head_sum_rows, job->hidden), sizeof(float));
    }
}

/* What is left of the bound that suregrad.h promises, beside `used` bytes and the kept logits. Some
 * of it is for the caller: 6 of its 16 MiB, and room for a float32 copy of a 16-bit input's
 * gradient. */
static int64_t spare_bytes(const sg_engine *engine, int64_t used) {
    const sg_job *job = engine->job;
    const int64_t elements = sg_mul(job->tokens, job->hidden);
    const int64_t budget = sg_min(job->call->context.memory_budget, SG_SIZE_LIMIT);
    const int64_t token_bytes = sg_mul(elements, engine->plan.float64_input_sums ? 16 : 12);
    return sg_add(sg_add(budget, token_bytes), 10 * SG_MIB) - sg_add(used, engine->kept_bytes);
}

/* Takes scratch for as many threads as fit. Kept logits give up to a sixteenth of their room to
 * MANY_THREADS, however many there are, so that the results do not depend on that. */
static void lay_out_threads(sg_engine *engine, sg_workspace *workspace) {
    const sg_job *job = engine->job;
    const sg_plan *plan = &engine->plan;
    const int64_t sums = SG_RANGE * sg_max(plan->task_tokens, SG_TASK_COLUMNS);
    const int64_t words = SG_RANGE * sg_max(plan->microkernel->max_steps, SG_TASK_COLUMNS);
    const int64_t thread_bytes = (sums + words) * SG_WORD;
    engine->kept_bytes = plan->kept_bytes;
    if (job->saved == NULL) {
        const int64_t lacking = MANY_THREADS * thread_bytes - spare_bytes(engine, workspace->used);
        engine->kept_bytes -= sg_clamp(lacking, 0, plan->kept_bytes / 16);
    }
    const int64_t fitting = sg_fitting(spare_bytes(engine, workspace->used), thread_bytes);
    const bool is_small = sg_mul(sg_mul(job->tokens, job->hidden), job->vocab) < MIN_THREADED_WORK;
    job->call->threads = is_small ? 1 : (int)sg_clamp(fitting, 1, job->call->threads);
    engine->scratch = sg_take_matmul_scratch(workspace, job->call->threads, sums, words);
}

static void lay_out(void *data, sg_workspace *workspace) {
    sg_engine *engine = data;
    lay_out_chunk(engine, workspace);
    lay_out_tile(engine, workspace);
    lay_out_threads(engine, workspace);
    if (engine->job->saved == NULL) {
        engine->kept = sg_workspace_take(workspace, engine->kept_bytes, 1);
    }
}

/* Decides how many ranges of logits are kept. A backward call reads that from the saved state. */
static void place_kept_logits(sg_engine *engine, int64_t chunk) {
    const sg_job *job = engine->job;
    sg_saved *saved = job->saved;
    const int64_t tokens = saved != NULL ? job->live : sg_min(chunk, job->live);
    engine->kept_vectors = sg_ceil_div(tokens, SG_LANES);
    engine->kept_exponentials = saved == NULL || job->forward
                                    ? sg_can_keep_exponentials(job, engine->gradient_microkernel)
                                    : saved->kept_exponentials != 0;
    const int64_t range_bytes =
        sg_mul(engine->kept_vectors, sg_kept_vector_bytes(job, engine->kept_exponentials));
    engine->kept_ranges = sg_min(engine->plan.ranges, sg_fitting(engine->kept_bytes, range_bytes));
    if (saved == NULL) {
        return;
    }
    engine->kept = (char *)saved + SG_SAVED_LEAST(job->tokens);
    if (job->forward) {
        saved->kept = engine->kept_ranges;
        saved->kept_exponentials = engine->kept_exponentials;
        saved->kept_bytes = engine->kept_ranges * range_bytes;
        if (engine->kept_ranges == engine->plan.ranges) {
            /* The vocabulary's last range may not fill its room. */
            memset(engine->kept + saved->kept_bytes - range_bytes, 0, (size_t)range_bytes);
        }
    } else if (engine->kept_exponentials && engine->kernels->differentiate_kept == NULL) {
        engine->kept_ranges = 0; /* forward ran on a kernel set with bfloat16, and this has none */
    } else {
        const int64_t held = sg_fitting(job->saved_size - SG_SAVED_LEAST(job->tokens), range_bytes);
        engine->kept_ranges = sg_min(saved->kept, held);
    }
}

/* Describes engine->logit_gradients as the two left operands. Each task has a part of its own. */
static void place_logit_gradients(sg_tile *tile) {
    const sg_microkernel *microkernel = tile->engine->gradient_microkernel;
    const int task_tokens = tile->engine->plan.task_tokens;
    const ptrdiff_t task_bytes = sg_task_gradient_bytes(task_tokens);
    const ptrdiff_t range_bytes = sg_ceil_div(tile->tokens, task_tokens) * task_bytes;
    tile->by_token = (sg_panels){.data = tile->engine->logit_gradients,
                                 .stride = SG_WORD,
                                 .step = (ptrdiff_t)(task_tokens + SG_LANES) * SG_WORD,
                                 .width = task_tokens,
                                 .panel_stride = task_bytes,
                                 .depth = SG_RANGE,
                                 .depth_stride = range_bytes};
    /* With one value a word, the same words serve both products. Pairs need a second copy. */
    const int64_t first_copy = microkernel->per_word > 1 ? sg_words(microkernel, SG_RANGE) : 0;
    tile->by_entry =
        (sg_panels){.data = tile->by_token.data + first_copy * tile->by_token.step,
                    .stride = (sg_words(microkernel, task_tokens) + SG_LANES) * SG_WORD,
                    .step = SG_WORD,
                    .width = SG_RANGE,
                    .panel_stride = range_bytes,
                    .depth = task_tokens,
                    .depth_stride = task_bytes};
}

/* ---- The loops ------------------------------------------------------------------------------- */

static sg_status for_each_tile(const sg_engine *engine, sg_status (*run)(const sg_tile *),
                               bool with_gradients) {
    const int64_t block = sg_even_part(engine->count, engine->plan.block, SG_PANEL_MULTIPLE);
    const int64_t entries = engine->plan.tile_ranges * SG_RANGE;
    sg_tile tile = {.engine = engine};
    for (; tile.first_entry < engine->job->vocab; tile.first_entry += entries) {
        tile.entries = sg_min(entries, engine->job->vocab - tile.first_entry);
        for (tile.first_token = 0; tile.first_token < engine->count; tile.first_token += block) {
            tile.tokens = sg_min(block, engine->count - tile.first_token);
            place_logit_gradients(&tile);
            SG_TRY(run(&tile));
            SG_TRY(with_gradients ? sg_multiply_gradients(&tile) : SG_OK);
        }
    }
    return SG_OK;
}

static sg_status run_chunk(sg_engine *engine, int64_t count) {
    const sg_job *job = engine->job;
    SG_TRY(sg_start_chunk(engine, count));
    if (job->forward) {
        SG_TRY(for_each_tile(engine, sg_summarize_tile, engine->plan.online));
        SG_TRY(sg_finish_stats(engine));
    }
    if (!job->backward) {
        return SG_OK;
    }
    sg_find_token_gradients(engine);
    if (!engine->plan.online) {
        SG_TRY(for_each_tile(engine, sg_differentiate_tile, true));
    }
    return sg_present(&job->gradients.input) ? sg_write_input_gradient(engine) : SG_OK;
}

static sg_status run(void *data) {
    static const float ONE = 1.0F;
    sg_engine *engine = data;
    const sg_job *job = engine->job;
    const sg_problem *problem = &job->problem;
    sg_start_saved(job);
    if (job->live == 0) {
        return SG_OK;
    }
    engine->gradient_microkernel =
        job->live < MIN_BFLOAT16_TOKENS ? engine->kernels->float32 : engine->plan.microkernel;
    engine->input = sg_rows_of(engine->kernels, &problem->input, (int)problem->round_to);
    engine->input.offsets = engine->offsets;
    engine->weight = sg_rows_of(engine->kernels, &problem->weight, (int)problem->round_to);
    engine->ones = sg_rows_at(engine->kernels, (void *)&ONE, SG_FLOAT32, 0);
    if (sg_present(&job->gradients.bias)) {
        const sg_rect rect = {0, 0, (int)sg_min(engine->plan.task_tokens, job->live), 1};
        sg_pack_right(engine->gradient_microkernel, &engine->ones, rect, &engine->packed_ones, 0,
                      0);
    }
    const int64_t chunk = sg_even_part(job->live, engine->plan.chunk, SG_PANEL_MULTIPLE);
    place_kept_logits(engine, chunk);
    for (; engine->done < job->live; engine->done += chunk) {
        engine->kept_first_vector = job->saved != NULL ? engine->done / SG_LANES : 0;
        SG_TRY(run_chunk(engine, sg_min(chunk, job->live - engine->done)));
    }
    return SG_OK;
}

sg_status sg_run_linear(sg_job *job) {
    sg_call *call = job->call;
    sg_engine engine = {.job = job, .kernels = call->kernels, .plan = sg_plan_linear(job)};
    SG_TRY(sg_check_budget(call, engine.plan.least_budget));
    return sg_with_workspace(call, lay_out, run, &engine);
}
