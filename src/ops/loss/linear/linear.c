/* The loops over chunks, slabs and blocks, and the memory that they work in. */
#include "ops/loss/linear/linear.h"

#include "ops/loss/linear/engine.h"
#include "runtime/workspace.h"

enum {
    /* With fewer tokens, the errors of rounding logit gradients to bfloat16 do not average out, and
     * reading the head takes longer than float32 arithmetic does. */
    LEAST_BFLOAT16_TOKENS = 32,
    /* Multiply-adds that are done sooner than a second thread wakes. */
    LEAST_SHARED_WORK = 1 << 20,
};

static void lay_out_chunk(sg_engine *engine, sg_workspace *workspace) {
    const sg_job *job = engine->job;
    const sg_plan *plan = &engine->plan;
    const int64_t chunk = plan->chunk;
    const int64_t step_bytes = (int64_t)plan->matmul->panel * SG_WORD;
    engine->tokens = sg_workspace_take(workspace, chunk, sizeof(sg_token));
    engine->offsets = sg_workspace_take(workspace, chunk, sizeof(int64_t));
    engine->records = sg_workspace_take(workspace, chunk, sizeof(sg_record));
    engine->totals = sg_workspace_take(workspace, job->forward ? chunk : 0, sizeof(sg_totals));
    engine->by_token.stride = sg_mul(sg_words(plan->matmul, job->hidden), step_bytes);
    engine->by_token.data =
        sg_workspace_take(workspace, chunk / plan->matmul->panel, engine->by_token.stride);
    if (!job->backward) {
        return;
    }
    engine->states = sg_workspace_take(workspace, chunk, sizeof(sg_token_state));
    engine->terms = sg_workspace_take(workspace, chunk / SG_LANES, sizeof(sg_strip_terms));
    if (sg_present(&job->gradients.weight)) {
        engine->by_column.stride = sg_mul(sg_words(plan->matmul, chunk), step_bytes);
        engine->by_column.data = sg_workspace_take(
            workspace, sg_ceil_div(job->hidden, plan->matmul->panel), engine->by_column.stride);
    }
    if (sg_present(&job->gradients.bias)) {
        engine->ones = sg_workspace_take(workspace, plan->span, step_bytes);
    }
    if (sg_present(&job->gradients.input)) {
        engine->input_sums = sg_workspace_take(workspace, sg_mul(plan->input_sum_rows, job->hidden),
                                               plan->wide_input_sums ? 8 : 4);
    }
}

static void lay_out_slab(sg_engine *engine, sg_workspace *workspace) {
    const sg_job *job = engine->job;
    const sg_plan *plan = &engine->plan;
    const int64_t tile_tokens = plan->slab_tiles * plan->block;
    const int64_t cells = plan->slab_tiles * sg_ceil_div(plan->block, plan->span);
    engine->sums = sg_workspace_take(workspace, tile_tokens / SG_LANES, sizeof(sg_strip_sums));
    engine->factors = sg_workspace_take(workspace, plan->online ? tile_tokens : 0, sizeof(float));
    engine->cells =
        sg_workspace_take(workspace, job->backward ? cells : 0, sg_cell_bytes(plan->span));
    engine->bias_sums = sg_workspace_take(workspace, plan->head_sum_rows, sizeof(float));
    if (sg_is_16_bit(job->gradients.weight.dtype)) {
        engine->weight_sums =
            sg_workspace_take(workspace, sg_mul(plan->head_sum_rows, job->hidden), sizeof(float));
    }
}

/* Threads get what the rest of the call leaves of the memory bound. Some of the bound stays with
 * the caller: 6 of its 16 MiB, and room for a float32 copy of a 16-bit input gradient. */
static int affordable_threads(const sg_engine *engine, int64_t used, int64_t thread_bytes) {
    const sg_job *job = engine->job;
    const int64_t elements = sg_mul(job->tokens, job->hidden);
    if (sg_mul(elements, job->vocab) < LEAST_SHARED_WORK) {
        return 1;
    }
    const int64_t budget = sg_min(job->call->context.memory_budget, SG_SIZE_LIMIT);
    const int64_t token_bytes = sg_mul(elements, engine->plan.wide_input_sums ? 16 : 12);
    const int64_t bound = sg_add(sg_add(budget, token_bytes), 10 * SG_MIB);
    const int64_t spare = bound - sg_add(used, engine->plan.kept_bytes);
    return (int)sg_clamp(sg_fitting(spare, thread_bytes), 1, job->call->threads);
}

static void lay_out(sg_engine *engine, sg_workspace *workspace) {
    sg_call *call = engine->job->call;
    const sg_plan *plan = &engine->plan;
    lay_out_chunk(engine, workspace);
    lay_out_slab(engine, workspace);

    const int64_t block_bytes = (int64_t)SG_TILE * sg_max(plan->span, SG_WIDTH) * SG_WORD;
    const int64_t operand_bytes =
        (int64_t)SG_TILE * sg_max(plan->matmul->depth, SG_WIDTH) * SG_WORD;
    call->threads =
        affordable_threads(engine, workspace->used, block_bytes + operand_bytes + plan->block * 4);
    engine->scratch = sg_workspace_take(workspace, call->threads, sizeof(sg_thread_scratch));
    for (int thread = 0; thread < call->threads; thread++) {
        sg_thread_scratch scratch;
        scratch.block = sg_workspace_take(workspace, block_bytes, 1);
        scratch.operand = sg_workspace_take(workspace, operand_bytes, 1);
        scratch.chains = sg_workspace_take(workspace, plan->block, sizeof(int32_t));
        if (engine->scratch != NULL) {
            engine->scratch[thread] = scratch;
        }
    }
    if (engine->job->saved == NULL) {
        engine->kept = sg_workspace_take(workspace, plan->kept_bytes, 1);
    }
}

/* The size of the fewest equal pieces, none above `most`, that hold `count` tokens. */
static int64_t even_share(int64_t count, int64_t most) {
    return sg_round_up(sg_ceil_div(count, sg_ceil_div(count, most)), SG_PANEL_MULTIPLE);
}

/* Decides how many tiles are kept, or for a backward call, finds out. */
static void place_kept_logits(sg_engine *engine, int64_t chunk) {
    const sg_job *job = engine->job;
    sg_saved *saved = job->saved;
    const int64_t tokens = saved != NULL ? job->live : sg_min(chunk, job->live);
    engine->kept_strips = sg_ceil_div(tokens, SG_LANES);
    engine->kept_exponentials = saved == NULL || job->forward
                                    ? sg_can_keep_exponentials(job, engine->gradient_matmul)
                                    : saved->kept_exponentials != 0;
    const int64_t tile_bytes =
        sg_mul(engine->kept_strips, sg_kept_strip_bytes(job, engine->kept_exponentials));
    engine->kept_tiles =
        sg_min(engine->plan.tiles, sg_fitting(engine->plan.kept_bytes, tile_bytes));
    if (saved == NULL) {
        return;
    }
    engine->kept = (char *)saved + SG_SAVED_LEAST(job->tokens);
    if (job->forward) {
        saved->kept_tiles = engine->kept_tiles;
        saved->kept_exponentials = engine->kept_exponentials;
    } else if (engine->kept_exponentials && engine->kernels->differentiate_kept == NULL) {
        engine->kept_tiles = 0; /* forward ran on another kernel set */
    } else {
        const int64_t held = sg_fitting(job->saved_size - SG_SAVED_LEAST(job->tokens), tile_bytes);
        engine->kept_tiles = sg_min(saved->kept_tiles, held);
    }
}

static sg_status forward_step(const sg_step *step) {
    SG_TRY(sg_summarize_logits(step));
    return step->engine->plan.online ? sg_multiply_gradients(step) : SG_OK;
}

static sg_status backward_step(const sg_step *step) {
    SG_TRY(sg_differentiate_logits(step));
    return sg_multiply_gradients(step);
}

static sg_status sweep(const sg_engine *engine, sg_status (*run)(const sg_step *)) {
    const sg_plan *plan = &engine->plan;
    const int64_t block = even_share(engine->count, plan->block);
    sg_step step = {.engine = engine};
    for (; step.first_tile < plan->tiles; step.first_tile += plan->slab_tiles) {
        step.tiles = sg_min(plan->slab_tiles, plan->tiles - step.first_tile);
        for (step.first_token = 0; step.first_token < engine->count; step.first_token += block) {
            step.tokens = sg_min(block, engine->count - step.first_token);
            step.spans = sg_ceil_div(step.tokens, plan->span);
            SG_TRY(run(&step));
        }
    }
    return SG_OK;
}

static sg_status run_chunk(sg_engine *engine, int64_t count) {
    const sg_job *job = engine->job;
    SG_TRY(sg_start_chunk(engine, count));
    if (job->forward) {
        SG_TRY(sweep(engine, forward_step));
        SG_TRY(sg_finish_stats(engine));
    }
    if (!job->backward) {
        return SG_OK;
    }
    sg_find_token_gradients(engine);
    if (!engine->plan.online) {
        SG_TRY(sweep(engine, backward_step));
    }
    return sg_present(&job->gradients.input) ? sg_write_input_gradient(engine) : SG_OK;
}

static void fill_ones(const sg_engine *engine) {
    const uint32_t one = engine->gradient_matmul->per_word == 2 ? 0x3F803F80U : 0x3F800000U;
    for (int word = 0; word < engine->plan.span * engine->plan.matmul->panel; word++) {
        memcpy(engine->ones + (ptrdiff_t)word * SG_WORD, &one, SG_WORD);
    }
}

static sg_status run(sg_engine *engine) {
    const sg_job *job = engine->job;
    const sg_problem *problem = &job->problem;
    engine->gradient_matmul =
        job->live < LEAST_BFLOAT16_TOKENS ? engine->kernels->float32 : engine->plan.matmul;
    engine->input = sg_rows_of(engine->kernels, &problem->input, (int)problem->round_to);
    engine->input.offsets = engine->offsets;
    engine->weight = sg_rows_of(engine->kernels, &problem->weight, (int)problem->round_to);
    if (engine->ones != NULL) {
        fill_ones(engine);
    }
    const int64_t chunk = even_share(job->live, engine->plan.chunk);
    place_kept_logits(engine, chunk);
    for (; engine->done < job->live; engine->done += chunk) {
        engine->kept_first_strip = job->saved != NULL ? engine->done / SG_LANES : 0;
        SG_TRY(run_chunk(engine, sg_min(chunk, job->live - engine->done)));
    }
    return SG_OK;
}

sg_status sg_run_linear(sg_job *job) {
    sg_call *call = job->call;
    sg_engine engine = {.job = job, .kernels = call->kernels, .plan = sg_plan_linear(job)};
    call->context.least_budget = engine.plan.least_budget;
    if (call->context.memory_budget < engine.plan.least_budget) {
        return SG_FAIL(call, SG_ERROR_BUDGET,
                       "memory_budget is %lld bytes, which is too small. The least that would do "
                       "is %lld bytes.",
                       (long long)call->context.memory_budget, (long long)engine.plan.least_budget);
    }
    sg_workspace workspace = {0};
    lay_out(&engine, &workspace);
    sg_status status = sg_workspace_acquire(call, &workspace);
    if (workspace.base != NULL && job->live > 0) {
        lay_out(&engine, &workspace);
        status = run(&engine);
    }
    sg_workspace_release(&workspace);
    return status;
}
