#include "ops/loss/linear/plan.h"

#include "runtime/sizes.h"

enum {
    BEST_BLOCK = 2304,
    /* Enough for many tasks between two meetings of the threads, and about the size of a last-level
     * cache. */
    SLAB_LOGITS = 3 << 20,
    /* A larger chunk keeps more logits and is no faster. */
    BEST_CHUNK = 768,
    LEAST_BLOCK = SG_PANEL_MULTIPLE,
    /* With fewer tokens in a chunk, streaming the head again costs more than recomputing. */
    LEAST_CHUNK = 192,
    /* Also bounds how many tiles a float32 sum runs over. */
    MOST_SLAB_TILES = 32,
    MOST_PARTS = 8,
    TOKEN_STATE_BYTES = 192, /* in the arrays of sg_engine */
};

static int64_t padded_tokens(const sg_job *job) {
    return sg_round_up(sg_max(job->tokens, 1), SG_PANEL_MULTIPLE);
}

static int64_t head_sum_bytes(const sg_job *job, int64_t rows) {
    return sg_mul(sg_mul(sg_min(rows, job->vocab), sg_add(job->hidden, 1)), sizeof(float));
}

static bool any_16_bit(const sg_tensor *weight, const sg_tensor *bias) {
    return sg_is_16_bit(weight->dtype) || sg_is_16_bit(bias->dtype);
}

/* A 16-bit head's gradients are summed in float32 and rounded once. To need sums for only a slab,
 * all tokens go in one chunk; but when tokens outnumber the vocabulary, sums for all of it take
 * less than that chunk would, and come out of the same 16 bytes a hidden value. */
static bool is_narrow(const sg_job *job, const sg_tensor *weight, const sg_tensor *bias) {
    const bool sums_are_free = job->tokens > (int64_t)2 * BEST_BLOCK && job->tokens > job->vocab;
    return any_16_bit(weight, bias) && !sums_are_free;
}

/* What buffers for tokens take beyond 16 bytes a hidden value and 4 MiB, through padding and each
 * token's own state. It comes out of the budget. */
static int64_t excess_bytes(const sg_job *job) {
    const bool narrow = is_narrow(job, &job->problem.weight, &job->problem.bias);
    const int64_t chunk = narrow ? padded_tokens(job) : sg_min(padded_tokens(job), BEST_BLOCK);
    const int64_t columns = sg_round_up(job->hidden, SG_PANEL_MULTIPLE);
    const int64_t value_bytes = job->problem.input.dtype == SG_FLOAT32 ? 12 : 8;
    const int64_t token_bytes =
        sg_add(sg_add(sg_mul(job->hidden, value_bytes), sg_mul(columns, 4)), TOKEN_STATE_BYTES);
    const int64_t allowed = sg_add(sg_mul(sg_mul(job->tokens, job->hidden), 16), 4 * SG_MIB);
    return sg_max(sg_mul(chunk, token_bytes) - allowed, 0);
}

/* What a slab takes for each of its tiles, beyond sums of the head's gradients. */
static int64_t tile_bytes(const sg_matmul *matmul, int64_t block) {
    const int span = (int)sg_min(matmul->span, block);
    const int64_t token_bytes = sizeof(sg_strip_sums) / SG_LANES + sizeof(float);
    return sg_ceil_div(block, span) * sg_cell_bytes(span) + block * token_bytes;
}

/* A slab of one tile. 16-bit head gradients need sums unless one block holds every token. */
static int64_t thinnest_slab_bytes(const sg_job *job, const sg_matmul *matmul, int64_t block,
                                   bool narrow) {
    const int64_t sums = narrow && job->tokens > block ? head_sum_bytes(job, SG_TILE) : 0;
    return sg_add(tile_bytes(matmul, block), sums);
}

static int64_t most_slab_tiles(const sg_plan *plan) {
    return sg_min(sg_min(SLAB_LOGITS / (plan->block * SG_TILE), MOST_SLAB_TILES), plan->tiles);
}

/* Sets the block and the slab, and returns the bytes of the budget that they leave. */
static int64_t plan_slab(const sg_job *job, sg_plan *plan, bool narrow) {
    const int64_t budget = job->call->context.memory_budget - excess_bytes(job);
    const int64_t share = sg_max(budget / 2, plan->least_budget - excess_bytes(job));
    plan->block = sg_min(padded_tokens(job), BEST_BLOCK);
    while (plan->block > LEAST_BLOCK &&
           thinnest_slab_bytes(job, plan->matmul, plan->block, narrow) > share) {
        plan->block = sg_round_up(plan->block / 2, LEAST_BLOCK);
    }
    const int64_t bytes = thinnest_slab_bytes(job, plan->matmul, plan->block, narrow);
    plan->slab_tiles = sg_clamp(share / bytes, 1, most_slab_tiles(plan));
    if (narrow && job->tokens > plan->block) {
        plan->head_sum_rows = sg_min(plan->slab_tiles * SG_TILE, job->vocab);
    }
    return budget - plan->slab_tiles * bytes;
}

bool sg_can_keep_exponentials(const sg_job *job, const sg_matmul *gradient_matmul) {
    return gradient_matmul->per_word == 2 && job->problem.softcap == 0 && !job->entropy;
}

int64_t sg_kept_strip_bytes(const sg_job *job, bool exponentials) {
    const int64_t rows = sg_min(SG_TILE, job->vocab);
    /* Exponentials come in pairs of rows, after one vector of the maxima that they refer to. */
    return (exponentials ? 1 + sg_ceil_div(rows, 2) : rows) * SG_LANES * SG_WORD;
}

/* Forward and backward in one call. A chunk whose logits all fit needs no recomputation, but the
 * head's gradients must then be summed over chunks, which takes float32. Returns the room left. */
static int64_t plan_chunks(const sg_job *job, sg_plan *plan, int64_t room) {
    const bool exponentials = sg_can_keep_exponentials(job, plan->matmul);
    const int64_t group_bytes = sg_mul(plan->tiles, sg_kept_strip_bytes(job, exponentials) *
                                                        (SG_PANEL_MULTIPLE / SG_LANES));
    const bool narrow = is_narrow(job, &job->gradients.weight, &job->gradients.bias);
    const int64_t sums =
        narrow ? head_sum_bytes(job, job->vocab) - head_sum_bytes(job, plan->head_sum_rows) : 0;
    const int64_t fitting = sg_fitting(room - sums, group_bytes) * SG_PANEL_MULTIPLE;
    const int64_t slab_bytes = plan->slab_tiles * tile_bytes(plan->matmul, plan->block);
    const bool all_fit = sg_mul(padded_tokens(job) / SG_PANEL_MULTIPLE, group_bytes) <= room;
    if (narrow && (all_fit || fitting < LEAST_CHUNK)) {
        plan->chunk = padded_tokens(job);
    } else {
        plan->chunk =
            sg_min(plan->block, fitting >= LEAST_CHUNK ? sg_min(fitting, BEST_CHUNK) : BEST_BLOCK);
        plan->block = plan->chunk;
        /* The narrower block leaves room for a longer slab. */
        plan->slab_tiles =
            sg_min(slab_bytes / tile_bytes(plan->matmul, plan->block), most_slab_tiles(plan));
        plan->head_sum_rows = narrow ? job->vocab : 0;
        room -= sums;
    }
    plan->kept_bytes = sg_min(room, sg_mul(plan->chunk / SG_PANEL_MULTIPLE, group_bytes));
    return room - plan->kept_bytes;
}

static bool is_bfloat16(const sg_problem *problem) {
    if (problem->round_to != SG_NONE) {
        return problem->round_to == SG_BFLOAT16;
    }
    return problem->input.dtype == SG_BFLOAT16 && problem->weight.dtype == SG_BFLOAT16;
}

sg_plan sg_plan_linear(const sg_job *job) {
    const sg_problem *problem = &job->problem;
    const sg_gradients *gradients = &job->gradients;
    sg_plan plan = {
        .matmul = sg_matmul_for(job->call->kernels, is_bfloat16(problem)),
        .online =
            job->forward && job->backward && !sg_wants_head(job) && !job->smooth && !job->entropy,
        .wide_input_sums = problem->input.dtype == SG_FLOAT32 && problem->round_to == SG_NONE,
        .tiles = sg_ceil_div(job->vocab, SG_TILE),
    };
    /* One least budget serves every call on a problem, and forward leaves room for any backward. */
    const bool narrow_head = is_narrow(job, &problem->weight, &problem->bias);
    plan.least_budget =
        sg_add(thinnest_slab_bytes(job, plan.matmul, LEAST_BLOCK, narrow_head), excess_bytes(job));
    if (job->call->context.memory_budget < plan.least_budget) {
        return plan;
    }
    const bool narrow = is_narrow(job, &gradients->weight, &gradients->bias);
    int64_t room = plan_slab(job, &plan, job->forward && job->backward ? narrow : narrow_head);

    plan.chunk = narrow ? padded_tokens(job) : plan.block;
    if (job->saved != NULL) {
        plan.kept_bytes = sg_min(room, job->saved_size - SG_SAVED_LEAST(job->tokens));
        room -= plan.kept_bytes;
    } else if (job->forward && job->backward && !plan.online) {
        room = plan_chunks(job, &plan, room);
    }
    if (!narrow) {
        plan.head_sum_rows = any_16_bit(&gradients->weight, &gradients->bias) ? job->vocab : 0;
    }
    plan.span = (int)sg_min(plan.matmul->span, plan.block);
    /* Beyond 2 MiB, parts are paid for by what is left of the budget. */
    const int64_t spare = 2 * SG_MIB + sg_min(room, 16 * SG_MIB);
    const int64_t spare_rows = sg_fitting(spare, sg_mul(job->hidden, plan.wide_input_sums ? 8 : 4));
    plan.input_sum_rows = sg_clamp(spare_rows, plan.chunk, sg_mul(plan.chunk, MOST_PARTS));
    return plan;
}
