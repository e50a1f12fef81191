#include "ops/layers/attention_tasks.h"

#include "base/sizes.h"

enum {
    TASKS_A_THREAD = 8, /* under a causal mask they are unequal, so each thread needs several */
    /* The time of backward, in products a tile: whole, and cut in two with the packing that adds.
     */
    WHOLE_PRODUCTS = 5,
    CUT_PRODUCTS = 9,
    /* A task's multiply-adds in each product of one round. It loads its keys again for every round,
     * which costs little beside this many queries. */
    ROUND_WORK = 1 << 29,
    LEAST_ROUND = 512,
};

sg_attention_tasks sg_cut_attention(const sg_attention_job *job, int block) {
    const int64_t heads = sg_max(job->batch * job->heads, 1);
    const int64_t threads = job->call->threads;
    const int64_t wanted = threads > 1 ? sg_ceil_div(TASKS_A_THREAD * threads, heads) : 1;
    sg_attention_tasks tasks = {
        .block = block, .query_parts = sg_clamp(sg_ceil_div(job->queries, block), 1, wanted)};
    if (sg_present(&job->upstream)) {
        tasks.key_parts = sg_clamp(sg_ceil_div(job->keys, SG_TILE_KEYS), 1, wanted);
        if (WHOLE_PRODUCTS * sg_round_up(heads, threads) <= CUT_PRODUCTS * heads) {
            tasks.query_parts = 1;
            tasks.key_parts = 0;
        }
    }
    tasks.round =
        sg_round_up(sg_max(sg_fitting(ROUND_WORK, job->keys * job->width), LEAST_ROUND), block);
    tasks.count = job->batch * job->heads * (tasks.query_parts + tasks.key_parts);
    return tasks;
}

/* Where part `index` of `parts` starts, if `size` is shared out in whole units. */
static int64_t start_of(int64_t index, int64_t parts, int64_t size, int unit) {
    return sg_min(sg_ceil_div(size, unit) * index / parts * unit, size);
}

sg_attention_part sg_attention_part_of(const sg_attention_job *job, const sg_attention_tasks *tasks,
                                       int64_t index) {
    const int64_t parts = tasks->query_parts + tasks->key_parts;
    sg_attention_part part = {
        .head = index / parts, .end_query = job->queries, .end_key = job->keys};
    index %= parts;
    /* Under a causal mask early keys and late queries take longest, so those go first. */
    if (index < tasks->key_parts) {
        part.first_key = start_of(index, tasks->key_parts, job->keys, SG_TILE_KEYS);
        part.end_key = start_of(index + 1, tasks->key_parts, job->keys, SG_TILE_KEYS);
        part.first_query = job->attention.causal ? part.first_key / tasks->block * tasks->block : 0;
        part.writes_keys = true;
        return part;
    }
    index = parts - 1 - index;
    part.first_query = start_of(index, tasks->query_parts, job->queries, tasks->block);
    part.end_query = start_of(index + 1, tasks->query_parts, job->queries, tasks->block);
    part.writes_queries = true;
    part.writes_keys = sg_present(&job->upstream) && tasks->key_parts == 0;
    return part;
}
