#include "ops/loss/linear/plan.h"

#include "base/sizes.h"

enum {
    /* About the size of a last-level cache, and enough for many tasks in each product. */
    MAX_TILE_LOGITS = 3 << 20,
    /* This also limits how many ranges are summed in float32. */
    MAX_TILE_RANGES = 32,
    MIN_BLOCK = SG_PANEL_MULTIPLE,
    /* A larger chunk keeps more logits and is no faster. */
    BEST_CHUNK = 768,
    /* With fewer tokens in a chunk, reading the head again for each costs more than recomputing. */
    MIN_CHUNK = 192,
    MAX_SPLITS = 8,
    TOKEN_STATE_BYTES = 192, /* what the arrays of sg_engine hold for each token */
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

/* A 16-bit head's gradients are summed in float32 and rounded once. Returns whether those sums come
 * out of the budget. If so, putting all tokens in one chunk means that only one tile's entries need
 * sums at a time. But when tokens outnumber the entries, sums for the whole head are smaller than
 * that chunk, and fit in the 16 * tokens * hidden bytes that a call may use beyond its budget. */
static bool sums_need_budget(const sg_job *job, const sg_tensor *weight, const sg_tensor *bias) {
    const bool many_tokens = job->tokens > (int64_t)2 * SG_MAX_BLOCK && job->tokens > job->vocab;
    return any_16_bit(weight, bias) && !many_tokens;
}

/* A chunk's buffers may take 16 * tokens * hidden bytes and 4 MiB beyond the budget. Padding and
 * each token's state can push them past that, and the excess comes out of the budget. */
static int64_t excess_bytes(const sg_job *job) {
    const bool one_chunk = sums_need_budget(job, &job->problem.weight, &job->problem.bias);
    const int64_t chunk = one_chunk ? padded_tokens(job) : sg_min(padded_tokens(job), SG_MAX_BLOCK);
    const int64_t columns = sg_round_up(job->hidden, SG_PANEL_MULTIPLE);
    const int64_t value_bytes = job->problem.input.dtype == SG_FLOAT32 ? 12 : 8;
    const int64_t token_bytes =
        sg_add(sg_add(sg_mul(job->hidden, value_bytes), sg_mul(columns, 4)), TOKEN_STATE_BYTES);
    const int64_t allowed = sg_add(sg_mul(sg_mul(job->tokens, job->hidden), 16), 4 * SG_MIB);
    return sg_max(sg_mul(chunk, token_bytes) - allowed, 0);
}

/* The bytes that a tile takes for each of its ranges, without sums of the head's gradients. */
static int64_t range_bytes(const sg_plan *plan, int64_t block) {
    const int task_tokens = (int)sg_min(plan->microkernel->task_tokens, block);
    const int64_t token_bytes = sizeof(sg_softmax_sums) / SG_LANES + sizeof(float);
    return sg_ceil_div(block, task_tokens) * sg_task_gradient_bytes(task_tokens) +
           block * token_bytes;
}

/* The same with those sums, which are not needed if one block holds every token. */
static int64_t range_cost(const sg_job *job, const sg_plan *plan, int64_t block, bool with_sums) {
    const int64_t sums = with_sums && job->tokens > block ? head_sum_bytes(job, SG_RANGE) : 0;
    return sg_add(range_bytes(plan, block), sums);
}

static int64_t max_tile_ranges(const sg_plan *plan) {
    const int64_t in_cache = MAX_TILE_LOGITS / (plan->block * SG_RANGE);
    return sg_min(sg_min(in_cache, MAX_TILE_RANGES), plan->ranges);
}

/* Sizes the tile to fit half of the budget, and returns the bytes that are left. */
static int64_t plan_tile(const sg_job *job, sg_plan *plan, bool with_sums) {
    const int64_t budget = job->call->context.memory_budget - excess_bytes(job);
    const int64_t share = sg_max(budget / 2, plan->least_budget - excess_bytes(job));
    plan->block = sg_min(padded_tokens(job), SG_MAX_BLOCK);
    while (plan->block > MIN_BLOCK && range_cost(job, plan, plan->block, with_sums) > share) {
        plan->block = sg_round_up(plan->block / 2, MIN_BLOCK);
    }
    const int64_t bytes = range_cost(job, plan, plan->block, with_sums);
    plan->tile_ranges = sg_clamp(share / bytes, 1, max_tile_ranges(plan));
    if (with_sums && job->tokens > plan->block) {
        plan->head_sum_rows = sg_min(plan->tile_ranges * SG_RANGE, job->vocab);
    }
    return budget - plan->tile_ranges * bytes;
}

bool sg_can_keep_exponentials(const sg_job *job, const sg_microkernel *gradient_microkernel) {
    return gradient_microkernel->dtype == SG_BFLOAT16 && job->problem.softcap == 0 && !job->entropy;
}

int64_t sg_kept_vector_bytes(const sg_job *job, bool exponentials) {
    const int64_t rows = sg_min(SG_RANGE, job->vocab);
    /* One vector of maxima comes before the exponentials, and a word holds two of those. */
    return (exponentials ? 1 + sg_ceil_div(rows, 2) : rows) * SG_VECTOR_BYTES;
}

/* Sizes the chunk for gradients in forward, and returns the bytes of `room` that are left. A chunk
 * whose logits can all be kept needs no recomputation. But with several chunks, a 16-bit head needs
 * float32 sums for all of its entries. */
static int64_t plan_chunk(const sg_job *job, sg_plan *plan, int64_t room, bool with_sums) {
    const bool exponentials = sg_can_keep_exponentials(job, plan->microkernel);
    /* A chunk is made of groups of SG_PANEL_MULTIPLE tokens. */
    const int64_t group_bytes = sg_mul(plan->ranges, sg_kept_vector_bytes(job, exponentials) *
                                                         (SG_PANEL_MULTIPLE / SG_LANES));
    const int64_t sums =
        with_sums ? head_sum_bytes(job, job->vocab) - head_sum_bytes(job, plan->head_sum_rows) : 0;
    const int64_t fitting = sg_fitting(room - sums, group_bytes) * SG_PANEL_MULTIPLE;
    const int64_t tile_bytes = plan->tile_ranges * range_bytes(plan, plan->block);
    const bool all_fit = sg_mul(padded_tokens(job) / SG_PANEL_MULTIPLE, group_bytes) <= room;
    if (with_sums && (all_fit || fitting < MIN_CHUNK)) {
        plan->chunk = padded_tokens(job);
    } else {
        plan->chunk =
            sg_min(plan->block, fitting >= MIN_CHUNK ? sg_min(fitting, BEST_CHUNK) : SG_MAX_BLOCK);
        plan->block = plan->chunk;
        /* With fewer tokens, the same bytes hold more ranges. */
        plan->tile_ranges =
            sg_min(tile_bytes / range_bytes(plan, plan->block), max_tile_ranges(plan));
        plan->head_sum_rows = with_sums ? job->vocab : 0;
        room -= sums;
    }
    plan->kept_bytes = sg_min(room, sg_mul(plan->chunk / SG_PANEL_MULTIPLE, group_bytes));
    return room - plan->kept_bytes;
}

sg_plan sg_plan_linear(const sg_job *job) {
    const sg_problem *problem = &job->problem;
    const sg_gradients *gradients = &job->gradients;
    const bool gradients_in_forward = job->forward && job->backward;
    sg_plan plan = {
        .microkernel = sg_microkernel_of(job),
        .online = gradients_in_forward && !sg_wants_head(job) && !job->smooth && !job->entropy,
        .float64_input_sums = problem->input.dtype == SG_FLOAT32 && problem->round_to == SG_NONE,
        .ranges = sg_ceil_div(job->vocab, SG_RANGE),
    };
    /* Forward does not know which gradients backward will want, so it leaves room for all of them.
     * For the same reason, every call on a problem has the same least budget. */
    const bool may_need_sums = sums_need_budget(job, &problem->weight, &problem->bias);
    plan.least_budget = sg_add(range_cost(job, &plan, MIN_BLOCK, may_need_sums), excess_bytes(job));
    if (job->call->context.memory_budget < plan.least_budget) {
        return plan;
    }
    const bool with_sums = sums_need_budget(job, &gradients->weight, &gradients->bias);
    int64_t room = plan_tile(job, &plan, gradients_in_forward ? with_sums : may_need_sums);

    plan.chunk = with_sums ? padded_tokens(job) : plan.block;
    if (job->saved != NULL) {
        plan.kept_bytes = sg_min(room, job->saved_size - SG_SAVED_LEAST(job->tokens));
        room -= plan.kept_bytes;
    } else if (gradients_in_forward && !plan.online) {
        room = plan_chunk(job, &plan, room, with_sums);
    }
    if (!with_sums) {
        plan.head_sum_rows = any_16_bit(&gradients->weight, &gradients->bias) ? job->vocab : 0;
    }
    plan.task_tokens = (int)sg_min(plan.microkernel->task_tokens, plan.block);
    /* The input's sums may take 2 MiB, and more only from what is left of the budget. */
    const int64_t spare = 2 * SG_MIB + sg_min(room, 16 * SG_MIB);
    const int64_t row_bytes = sg_mul(job->hidden, plan.float64_input_sums ? 8 : 4);
    plan.input_sum_rows =
        sg_clamp(sg_fitting(spare, row_bytes), plan.chunk, sg_mul(plan.chunk, MAX_SPLITS));
    return plan;
}
