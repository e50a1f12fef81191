/* The state of one native call with soft targets, which the files of this folder share.
 *
 * 1. logits.c computes whole rows of logits for a chunk of tokens: the student's and the teacher's.
 * 2. rows.c takes each row's top entry, then its normaliser, then its loss.
 * 3. Where a student nearly agrees with its teacher, float32 logits cannot resolve their gap.
 *    float64.c computes those tokens' logits again, and puts the gap in the teacher's row.
 * 4. gradients.c goes through the vocabulary a tile at a time. It reads the rows that were kept,
 *    recomputes the others, and multiplies out G, the gradient of the tile's logits.
 *
 * Rows hold the logits after the bias and the scale, but before the softcap. A token's `index`
 * counts the live tokens. */
#ifndef SG_OPS_LOSS_SOFT_ENGINE_H
#define SG_OPS_LOSS_SOFT_ENGINE_H

#include "ops/loss/soft/job.h"
#include "ops/matmul/sizing.h"

enum {
    SG_STUDENT = 0,
    SG_TEACHER = 1,
    SG_MAX_TILE_ENTRIES = 8 * SG_RANGE, /* also the entries in one call of a kernel */
    SG_MAX_FLOAT64_TOKENS = 64,
};

/* One head's softmax for one token. The fields but the first are those of sg_soft_logits. */
typedef struct sg_soft_softmax {
    float top_logit; /* before the softcap */
    float max;
    double log_sum;
    int64_t top;
} sg_soft_softmax;

/* What backward needs to know of a token. */
typedef struct sg_soft_record {
    sg_soft_softmax softmax[2];
    double entropy;
    /* With probabilities, the sums of the weighted targets: of all entries but the top one, and of
     * all. With a teacher, `total` is KL(s || t) or KL(s || mixture), the student's own term. */
    double others;
    double total;
    /* If `nearly_agrees`, the teacher's row holds its logit less the student's, less `gap_base`. */
    double gap_base;
    float gap_offset;
    bool nearly_agrees;
} sg_soft_record;

/* The logits of `tokens` tokens from index `first_token` on, and of `entries` entries. */
typedef struct sg_soft_rows {
    float *data; /* [tokens, heads, pitch] */
    int64_t pitch;
    int64_t first_token;
    int64_t tokens;
    int64_t first_entry;
    int64_t entries;
} sg_soft_rows;

typedef struct sg_soft_head {
    const sg_job *job;
    const sg_microkernel *microkernel;
    sg_rows weight;           /* [vocab, hidden] */
    sg_rows input;            /* [live, hidden], where they lie in the caller's tensor */
    int64_t *offsets;         /* [live], for input.offsets */
    sg_panels packed_input_t; /* [hidden, the tokens from engine.first_packed on] */
    double *float64_input;    /* [float64_tokens / SG_LANES, hidden, SG_LANES] */
} sg_soft_head;

typedef struct sg_soft_engine {
    const sg_soft_job *job;
    const sg_kernels *kernels;
    sg_soft_head head[2];
    int heads;
    const sg_microkernel *gradient_microkernel;
    const sg_matmul_scratch *scratch;

    /* The plan. It depends on the shapes and the budget, and not on the data or the threads. */
    int64_t pitch;
    int64_t kept;           /* the first tokens, whose rows are in the saved state */
    int64_t chunk;          /* tokens whose rows the workspace holds */
    int64_t gradient_chunk; /* tokens whose gradients are summed in one pass over the vocabulary */
    int64_t block;          /* a tile's tokens */
    int64_t tile_entries;
    int64_t float64_tokens;
    bool borrows_kept_rows; /* chunk_rows lies in the saved state */

    int64_t *positions;      /* [live] */
    sg_soft_record *records; /* [live] */
    float *kept_rows;        /* [kept, heads, pitch] */
    float *chunk_rows;       /* [chunk, heads, pitch] */
    int64_t first_packed;

    /* For the gradients. */
    sg_soft_terms *terms;   /* [gradient_chunk] */
    double *totals;         /* [gradient_chunk]: the sum of each token's row of G */
    sg_panels packed_input; /* [gradient_chunk, hidden] */
    float *input_sums;      /* [gradient_chunk, hidden] */
    float *tile_rows;       /* [block, heads, tile_entries]: logits that were not kept */
    char *logit_gradients;  /* G [block, tile_entries], and in bfloat16 a copy for its transpose */
    float *weight_sums;     /* [tile_entries, hidden], for a 16-bit gradient */
    double *bias_sums;      /* [tile_entries] */
    float *centre;          /* [hidden]: what the head's rows have in common */
    float *centred_weight;  /* [tile_entries, hidden]: a tile's rows less that */
    bool is_centred;
} sg_soft_engine;

static inline float *sg_soft_row(const sg_soft_engine *engine, const sg_soft_rows *rows,
                                 int64_t index, int head) {
    return rows->data + ((index - rows->first_token) * engine->heads + head) * rows->pitch;
}

/* The tokens from `first` on, and the entries from `entry` on, of whole rows. */
static inline sg_soft_rows sg_soft_part(const sg_soft_engine *engine, const sg_soft_rows *rows,
                                        int64_t first, int64_t tokens, int64_t entry,
                                        int64_t entries) {
    float *data = sg_soft_row(engine, rows, first, SG_STUDENT) + entry;
    return (sg_soft_rows){data, rows->pitch, first, tokens, entry, entries};
}

/* The one row of a [..., vocab] tensor that belongs to a token. */
sg_rows sg_soft_row_of(const sg_soft_engine *engine, const sg_tensor *tensor, int64_t index);

/* logits.c. The first readies some tokens for the second, whose rows start a multiple of
 * SG_PANEL_MULTIPLE tokens after them. The third gives one logit, summed in float64. */
sg_status sg_pack_soft_inputs(sg_soft_engine *engine, int64_t first, int64_t tokens);
sg_status sg_compute_soft_logits(const sg_soft_engine *engine, const sg_soft_rows *rows);
double sg_precise_soft_logit(const sg_soft_engine *engine, int head, int64_t index, int64_t entry);

/* float64.c: overwrites the rows of those tokens that nearly agree. */
sg_status sg_compute_soft_gaps(const sg_soft_engine *engine, const sg_soft_rows *rows);

/* rows.c. The first fills in the records of whole rows, and reports their statistics. The second
 * describes `count` of a token's entries from `entry` on, and may put targets in `buffer`. */
sg_status sg_summarize_soft_rows(const sg_soft_engine *engine, const sg_soft_rows *rows);
sg_soft_piece sg_soft_piece_at(const sg_soft_engine *engine, const sg_soft_rows *rows,
                               int64_t index, int64_t entry, int count, float *buffer);

/* gradients.c. The first is called once. The second adds the gradients of `tokens` tokens, which
 * start with those in `kept`. */
void sg_find_soft_centre(sg_soft_engine *engine);
sg_status sg_differentiate_soft_rows(sg_soft_engine *engine, const sg_soft_rows *kept,
                                     int64_t tokens);

/* Bytes from one row of G to the next. It is no power of two, so that rows share no cache set. */
static inline int64_t sg_soft_gradient_stride(int64_t entries, int64_t value_bytes) {
    return entries * value_bytes + SG_CACHE_LINE;
}

#endif
