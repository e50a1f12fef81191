/* Attention on the float32 microkernel, as in FlashAttention.
 *
 * A thread takes one part of a head (attention_tasks.h). It goes through its queries in blocks as
 * wide as a panel, and for each block through tiles of keys. A tile is [keys, queries], and the
 * next products read it, or its transpose, where it lies. The products are too small for the
 * driver's threads, so each is one slice.
 *
 * In backward each query head sums its own gradients of the keys and values. A second loop adds up
 * the heads that share those, in their order. */
#include <float.h>
#include <math.h>

#include "ops/layers/attention_tasks.h"
#include "ops/matmul/slice.h"
#include "runtime/parallel.h"

enum { MOST_QUERIES = SG_PANEL_MULTIPLE };

/* One thread's buffers. `padded` is the width in whole vectors, and `lanes` a panel's columns. */
typedef struct scratch {
    float *keys;         /* [keys, padded] */
    float *values;       /* [keys, padded], in backward */
    sg_panels mixed;     /* [keys, width]: the values in forward, and the keys in backward */
    sg_panels across[2]; /* [width, lanes]: a block's queries, and in backward its upstream */
    sg_panels down[2];   /* [lanes, width]: the same two, in backward */
    float *tiles[2];     /* [SG_TILE_KEYS, lanes]: the scores, and their gradients */
    float *sums;         /* [lanes, padded]: the block's output, or its queries' gradients */
} scratch;

typedef struct engine {
    const sg_attention_job *job;
    const sg_microkernel *microkernel;
    int lanes;
    int64_t padded;
    bool backward;
    sg_attention_tasks tasks;
    int64_t done;               /* queries of each part, in earlier rounds */
    float scales[SG_TILE_KEYS]; /* the scale, once for each row of a product */
    scratch *scratch;           /* [threads] */
    float *key_sums;            /* [batch * heads, 2, keys, padded], in backward */
} engine;

/* A thread's work on one block of queries. */
typedef struct block {
    const engine *engine;
    const scratch *own;
    int64_t batch;
    int64_t head;
    int64_t first; /* query */
    int count;
    sg_attention_part part;
} block;

/* A tensor's matrix for this head, from the block's first query on. */
static sg_rows rows_of(const block *at, const sg_tensor *tensor) {
    if (!sg_present(tensor)) {
        return (sg_rows){0};
    }
    const sg_tensor head = sg_head_of(tensor, at->batch, at->head);
    const sg_rows rows = sg_rows_of(at->engine->job->call->kernels, &head, SG_NONE);
    return sg_rows_from(&rows, at->first);
}

/* The end of the part's keys that the queries before `end` can see. */
static int64_t visible_keys(const block *at, int64_t end) {
    return at->engine->job->attention.causal ? sg_min(end, at->part.end_key) : at->part.end_key;
}

static void load_keys(const block *at) {
    const engine *self = at->engine;
    const sg_attention_job *job = self->job;
    const block shared = {.engine = self, .batch = at->batch, .head = at->head / job->group};
    const sg_rows keys = rows_of(&shared, &job->attention.key);
    const sg_rows values = rows_of(&shared, &job->attention.value);
    const int64_t first = at->part.first_key;
    const sg_rect all = {first, 0, (int)(visible_keys(at, at->part.end_query) - first), job->width};
    for (int64_t row = 0; row < all.rows; row++) {
        const int64_t key = first + row;
        sg_prefetch_later_row(&keys, all, row);
        sg_copy_row(&keys, key, 0, job->width, at->own->keys + key * self->padded);
        if (self->backward) {
            sg_prefetch_later_row(&values, all, row);
            sg_copy_row(&values, key, 0, job->width, at->own->values + key * self->padded);
        }
    }
    if (at->part.writes_queries) {
        sg_pack_right(self->microkernel, self->backward ? &keys : &values, all, &at->own->mixed, 0,
                      0);
    }
}

/* ---- A tile's products ----------------------------------------------------------------------- */

/* tile [keys, queries] = rows [keys, width] @ across */
static sg_slice tile_product(const block *at, float *rows, int which, int keys) {
    const engine *self = at->engine;
    return (sg_slice){
        .a = {.data = (char *)rows, .stride = self->padded * SG_WORD, .step = SG_WORD},
        .b = at->own->across[which],
        .c = at->own->tiles[which],
        .c_row = self->lanes,
        .c_vector = SG_LANES,
        .rows = keys,
        .columns = at->count,
        .steps = self->job->width,
    };
}

/* Whether the mask, which is in the tile, hides all of it. */
static bool is_hidden(const block *at, int keys) {
    for (int key = keys - 1; key >= 0; key--) {
        const float *row = at->own->tiles[0] + (ptrdiff_t)key * at->engine->lanes;
        int seen = 0;
        for (int query = 0; query < at->count; query++) {
            seen |= row[query] != -INFINITY;
        }
        if (seen) {
            return false;
        }
    }
    return true;
}

/* The scores of the tile that starts at `key`. It has no keys if the mask hides them all. */
static sg_scores score(const block *at, int64_t key) {
    const engine *self = at->engine;
    const sg_attention_job *job = self->job;
    const int keys = (int)sg_min(SG_TILE_KEYS, visible_keys(at, at->first + at->count) - key);
    sg_slice slice = tile_product(at, at->own->keys + key * self->padded, 0, keys);
    slice.row_scale = self->scales;
    slice.accumulate = sg_present(&job->attention.mask);
    if (slice.accumulate) {
        sg_rows mask = rows_of(at, &job->attention.mask);
        mask.data = sg_row_address(&mask, 0, key);
        const sg_panels tile = sg_right_panels(self->microkernel, (char *)slice.c, SG_TILE_KEYS);
        sg_pack_right_transposed(self->microkernel, &mask, (sg_rect){0, 0, at->count, keys}, &tile);
        if (is_hidden(at, keys)) {
            return (sg_scores){0};
        }
    }
    sg_multiply_slice(self->microkernel, &slice);
    const int64_t diagonal = job->attention.causal ? at->first - key : SG_TILE_KEYS;
    return (sg_scores){slice.c, diagonal, self->lanes, keys, at->count};
}

/* sums [queries, width] += tile.T @ mixed[key:] */
static void add_to_queries(const block *at, int which, int64_t key, int keys) {
    const engine *self = at->engine;
    const sg_slice slice = {
        .a = sg_right_panels(self->microkernel, (char *)at->own->tiles[which], SG_TILE_KEYS),
        .b = sg_panels_at(self->microkernel, &at->own->mixed, 0, key),
        .c = at->own->sums,
        .c_row = self->padded,
        .c_vector = SG_LANES,
        .row_scale = self->backward ? self->scales : NULL,
        .rows = at->count,
        .columns = self->job->width,
        .steps = keys,
        .accumulate = true,
    };
    sg_multiply_slice(self->microkernel, &slice);
}

/* The keys' sums += the scores' gradients @ queries, and the values' += the weights @ upstream. */
static void add_to_keys(const block *at, int64_t key, int keys) {
    const engine *self = at->engine;
    const sg_attention_job *job = self->job;
    for (int part = 0; part < 2; part++) {
        const int64_t matrix = (at->batch * job->heads + at->head) * 2 + part;
        const sg_slice slice = {
            .a = {(char *)at->own->tiles[1 - part], (ptrdiff_t)self->lanes * SG_WORD, SG_WORD, 0, 0,
                  0, 0},
            .b = at->own->down[part],
            .c = self->key_sums + (matrix * job->keys + key) * self->padded,
            .c_row = self->padded,
            .c_vector = SG_LANES,
            .row_scale = part == 0 ? self->scales : NULL,
            .rows = keys,
            .columns = job->width,
            .steps = at->count,
            .accumulate = true,
        };
        sg_multiply_slice(self->microkernel, &slice);
    }
}

/* ---- A block of queries ---------------------------------------------------------------------- */

static void pack_block(const block *at, const sg_tensor *tensor, int which) {
    const engine *self = at->engine;
    const sg_rows rows = rows_of(at, tensor);
    const sg_rect rect = {0, 0, at->count, self->job->width};
    if (at->part.writes_keys) {
        sg_pack_right(self->microkernel, &rows, rect, &at->own->down[which], 0, 0);
    }
    sg_pack_right_transposed(self->microkernel, &rows, rect, &at->own->across[which]);
    const int64_t later = sg_min(self->lanes, self->job->queries - at->first - at->count);
    for (int64_t row = 0; row < later; row++) {
        sg_prefetch_row(&rows, at->count + row, 0, rect.columns);
    }
}

static void scale_row(const block *at, int query, float factor) {
    float *row = at->own->sums + query * at->engine->padded;
    for (int64_t column = 0; factor != 1.0F && column < at->engine->padded; column++) {
        row[column] *= factor;
    }
}

static void forward_block(const block *at) {
    const sg_attention_job *job = at->engine->job;
    float max[MOST_QUERIES];
    float sum[MOST_QUERIES] = {0};
    float rescale[MOST_QUERIES];
    for (int query = 0; query < MOST_QUERIES; query++) {
        max[query] = -FLT_MAX;
    }
    for (int64_t key = 0; key < visible_keys(at, at->first + at->count); key += SG_TILE_KEYS) {
        const sg_scores tile = score(at, key);
        if (tile.keys > 0) {
            job->call->kernels->attend(&tile, max, sum, rescale);
            for (int query = 0; key > 0 && query < at->count; query++) {
                scale_row(at, query, rescale[query]);
            }
            add_to_queries(at, 0, key, tile.keys);
        }
    }
    const sg_rows statistics = rows_of(at, &job->statistics);
    for (int query = 0; query < at->count; query++) {
        scale_row(at, query, sum[query] == 0.0F ? 0.0F : 1.0F / sum[query]);
        sg_write_row(&statistics, query, 0, 2, (const float[]){max[query], sum[query]});
    }
}

static void read_terms(const block *at, sg_query_terms *terms) {
    const sg_attention_job *job = at->engine->job;
    const sg_rows statistics = rows_of(at, &job->statistics);
    const sg_rows output = rows_of(at, &job->output);
    const sg_rows upstream = rows_of(at, &job->upstream);
    float *buffers = at->own->sums;
    memset(terms, 0, sizeof *terms);
    for (int query = 0; query < at->count; query++) {
        sg_prefetch_later_row(&output, (sg_rect){0, 0, at->count, job->width}, query);
        const float *both = sg_read_row(&statistics, query, 0, 2, buffers);
        terms->max[query] = both[0];
        terms->inverse_sum[query] = both[1] == 0.0F ? 0.0F : 1.0F / both[1];
        terms->mean_gradient[query] = (float)job->call->kernels->dot(
            sg_read_row(&output, query, 0, job->width, buffers),
            sg_read_row(&upstream, query, 0, job->width, buffers + job->width), job->width);
    }
}

static void backward_block(const block *at, const sg_query_terms *terms) {
    const engine *self = at->engine;
    const sg_attention_job *job = self->job;
    const int64_t end = visible_keys(at, at->first + at->count);
    for (int64_t key = at->part.first_key; key < end; key += SG_TILE_KEYS) {
        const sg_scores tile = score(at, key);
        if (tile.keys == 0) {
            continue;
        }
        const sg_slice slice = tile_product(at, at->own->values + key * self->padded, 1, tile.keys);
        sg_multiply_slice(self->microkernel, &slice);
        job->call->kernels->attend_backward(&tile, terms, slice.c);
        if (at->part.writes_queries) {
            add_to_queries(at, 1, key, tile.keys);
        }
        if (at->part.writes_keys) {
            add_to_keys(at, key, tile.keys);
        }
    }
}

static void run_block(const block *at) {
    const engine *self = at->engine;
    const sg_attention_job *job = self->job;
    sg_query_terms terms;
    pack_block(at, &job->attention.query, 0);
    if (self->backward) {
        pack_block(at, &job->upstream, 1);
        read_terms(at, &terms);
    }
    memset(at->own->sums, 0, sizeof(float) * (size_t)(at->count * self->padded));
    if (self->backward) {
        backward_block(at, &terms);
    } else {
        forward_block(at);
    }
    const sg_rows result = rows_of(at, self->backward ? &job->gradients.query : &job->output);
    for (int query = 0; at->part.writes_queries && query < at->count; query++) {
        sg_prefetch_later_row(&result, (sg_rect){0, 0, at->count, job->width}, query);
        sg_write_row(&result, query, 0, job->width, at->own->sums + query * self->padded);
    }
}

/* ---- Tasks ----------------------------------------------------------------------------------- */

static void run_part(const void *data, sg_task task) {
    const engine *self = data;
    const sg_attention_job *job = self->job;
    sg_attention_part part = sg_attention_part_of(job, &self->tasks, task.begin);
    part.first_query += self->done;
    part.end_query = sg_min(part.end_query, part.first_query + self->tasks.round);
    if (self->done > 0 && part.first_query >= part.end_query) {
        return;
    }
    block at = {.engine = self,
                .own = &self->scratch[task.thread],
                .batch = part.head / job->heads,
                .head = part.head % job->heads,
                .first = part.first_query,
                .part = part};
    load_keys(&at);
    for (int which = 0; part.writes_keys && self->done == 0 && which < 2; which++) {
        const int64_t row = (2 * part.head + which) * job->keys + part.first_key;
        const int64_t size = (part.end_key - part.first_key) * self->padded;
        memset(self->key_sums + row * self->padded, 0, sizeof(float) * (size_t)size);
    }
    for (; at.first < part.end_query; at.first += at.count) {
        at.count = (int)sg_min(self->lanes, part.end_query - at.first);
        run_block(&at);
    }
}

/* An iteration is one tile of the keys, or of the values, of one key head. */
static void add_heads(const void *data, sg_task task) {
    const engine *self = data;
    const sg_attention_job *job = self->job;
    const int64_t tiles = sg_ceil_div(job->keys, SG_TILE_KEYS);
    const int64_t first = task.begin % tiles * SG_TILE_KEYS;
    const int64_t which = task.begin / tiles % 2;
    const int64_t head = task.begin / tiles / 2 * job->group;
    const int64_t size = job->keys * self->padded;
    const block at = {
        .engine = self, .batch = head / job->heads, .head = head % job->heads / job->group};
    const sg_rows result = rows_of(&at, which == 0 ? &job->gradients.key : &job->gradients.value);
    for (int64_t key = first; key < sg_min(first + SG_TILE_KEYS, job->keys); key++) {
        float *sums = self->key_sums + (2 * head + which) * size + key * self->padded;
        for (int64_t other = 1; other < job->group; other++) {
            job->call->kernels->accumulate(sums, sums + 2 * other * size, 1.0F, job->width);
        }
        sg_write_row(&result, key, 0, job->width, sums);
    }
}

static scratch take_scratch(const engine *self, sg_workspace *workspace) {
    const sg_attention_job *job = self->job;
    const int64_t size = job->keys * self->padded;
    scratch own;
    own.keys = sg_workspace_take(workspace, size, sizeof(float));
    own.values = sg_workspace_take(workspace, self->backward ? size : 0, sizeof(float));
    own.mixed = sg_take_panels(workspace, self->microkernel, job->keys, job->width);
    for (int which = 0; which < 2; which++) {
        own.across[which] = sg_take_panels(workspace, self->microkernel, job->width, self->lanes);
        own.down[which] = sg_take_panels(workspace, self->microkernel, self->lanes, job->width);
        own.tiles[which] =
            sg_workspace_take(workspace, (int64_t)SG_TILE_KEYS * self->lanes, sizeof(float));
    }
    own.sums = sg_workspace_take(workspace, self->lanes * self->padded, sizeof(float));
    return own;
}

static void lay_out(void *data, sg_workspace *workspace) {
    engine *self = data;
    const sg_attention_job *job = self->job;
    self->scratch = sg_workspace_take(workspace, job->call->threads, sizeof(scratch));
    for (int thread = 0; thread < job->call->threads; thread++) {
        const scratch own = take_scratch(self, workspace);
        if (self->scratch != NULL) {
            self->scratch[thread] = own;
        }
    }
    const int64_t heads = self->backward ? job->batch * job->heads : 0;
    self->key_sums =
        sg_workspace_take(workspace, sg_mul(heads, 2 * job->keys * self->padded), sizeof(float));
}

static sg_status run(void *data) {
    engine *self = data;
    const sg_attention_job *job = self->job;
    for (; self->done < sg_max(job->queries, 1); self->done += self->tasks.round) {
        SG_TRY(sg_parallel_for(job->call, self->tasks.count, 1, run_part, self));
    }
    const int64_t matrices = self->backward ? job->batch * job->heads / job->group * 2 : 0;
    return sg_parallel_for(job->call, matrices * sg_ceil_div(job->keys, SG_TILE_KEYS), 1, add_heads,
                           self);
}

sg_status sg_attention_native(const sg_attention_job *job) {
    const sg_microkernel *microkernel = job->call->kernels->float32;
    engine self = {.job = job,
                   .microkernel = microkernel,
                   .lanes = microkernel->columns,
                   .padded = sg_round_up(job->width, SG_LANES),
                   .backward = sg_present(&job->upstream),
                   .tasks = sg_cut_attention(job, microkernel->columns)};
    for (int row = 0; row < SG_TILE_KEYS; row++) {
        self.scales[row] = (float)job->attention.scale;
    }
    return sg_with_workspace(job->call, lay_out, run, &self);
}
