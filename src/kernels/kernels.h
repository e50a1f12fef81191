/* The contract between operations and kernels.
 *
 * A kernel is a leaf: it checks nothing, allocates nothing and starts no thread. Every kernel set
 * works on vectors of SG_LANES floats, however many registers that takes, so buffers have one
 * layout everywhere. No lane affects another, and the order of every sum is fixed. */
#ifndef SG_KERNELS_KERNELS_H
#define SG_KERNELS_KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    SG_LANES = 16,
    /* Vocabulary entries in a tile. A token's sums are taken tile by tile, so its loss depends on
     * this number but not on the batch, the budget or the threads. */
    SG_TILE = 192,
    /* A multiple of every kernel's panel width. */
    SG_PANEL_MULTIPLE = 64,
    /* Bytes in a word of a product's operands: one float, or two bfloat16 values that follow each
     * other along the dimension that is summed over. */
    SG_WORD = 4,
    SG_CACHE_LINE = 64,
};

/* ---- Matrix products ------------------------------------------------------------------------- */

/* Memory to prefetch: `runs` runs of `lines` cache lines. */
typedef struct sg_lines {
    const char *data;
    ptrdiff_t stride;
    int runs;
    int lines;
} sg_lines;

/* A prefetch is issued every so many steps, which is about the pace at which memory answers. */
enum { SG_STEPS_PER_LINE = 2 };

/* C[i][j] = (accumulate ? C[i][j] : 0) + row_scale[i] * sum_k A[i][k] * B[k][j], where the sum is
 * taken in float32, from zero, in the order of k. */
typedef struct sg_micro_product {
    const char *a; /* word k of row i is at a + i * a_row + k * a_step, at any alignment */
    ptrdiff_t a_row;
    ptrdiff_t a_step;
    const char *b; /* a panel: `steps` rows of sg_matmul.panel words */
    float *c;      /* vector j of row i is at c + i * c_row + j * c_vector */
    ptrdiff_t c_row;
    ptrdiff_t c_vector;
    const float *row_scale; /* NULL: ones */
    sg_lines ahead;         /* at most steps / SG_STEPS_PER_LINE lines */
    int rows;               /* 1 to sg_matmul.rows */
    int vectors;            /* 1 to sg_matmul.panel / SG_LANES */
    int steps;
    bool accumulate;
} sg_micro_product;

/* Where a strip goes as the A operand of the two gradient products. Either may be NULL. */
typedef struct sg_strip_operands {
    char *by_token; /* words run along the vocabulary; lane t of step k: k * token_step + t words */
    char *by_entry; /* words run along the tokens; entry v starts at v * entry_row */
    ptrdiff_t token_step;
    ptrdiff_t entry_row;
} sg_strip_operands;

typedef struct sg_matmul {
    void (*multiply)(const sg_micro_product *product);
    /* Writes `rows` vectors as operands, and gives each lane's sum of the values as rounded. */
    void (*emit)(const float *values, int rows, const sg_strip_operands *to, float *sums);
    /* Writes `columns` values as one step of panels that are `stride` bytes apart, padded with
     * zeros to a whole vector. Pairs take their second value from `odd`, or 0 if that is NULL. */
    void (*pack_step)(char *to, ptrdiff_t stride, const void *even, const void *odd, int columns);
    /* Writes the first `words` words of SG_LANES rows as one vector in each step of a panel. */
    void (*pack_lanes)(char *to, const uint32_t *const rows[SG_LANES], int words);
    /* Repeats the multiply-add instruction on registers alone. */
    float (*peak)(int rounds);
    int peak_operations; /* in one round */
    int per_word;        /* values in a word: 1 or 2 */
    int rows;            /* of the register tile */
    int panel;           /* columns of the register tile */
    int depth;           /* most words of the hidden size that are summed in registers */
    int span;            /* most tokens in a task; a multiple of SG_PANEL_MULTIPLE */
} sg_matmul;

/* ---- Strips: the logits of SG_LANES tokens over one tile, a vector for each entry ------------ */

typedef struct sg_strip {
    float *values;             /* SG_TILE vectors, of which `rows` are in use */
    float *slopes;             /* as many again: the softcap's derivative; NULL without a softcap */
    const float *bias;         /* one for each row, or NULL */
    const float *class_weight; /* one for each row; NULL unless labels are smoothed */
    int rows;
    float scale;
    float softcap;
    int target[SG_LANES]; /* the row of each lane's label, or -1 if it is in another tile */
} sg_strip;

/* With z the logits, e = exp(z - max), and "others" the entries but the target: */
typedef struct sg_strip_sums {
    float max[SG_LANES];     /* of the others; -FLT_MAX at least */
    float mass[SG_LANES];    /* sum of e over the others */
    float moment[SG_LANES];  /* sum of e * (z - max) over the others; with SG_WANT_ENTROPY */
    float smooth[SG_LANES];  /* sum of class_weight * (z - top) over all; with class_weight */
    float weight[SG_LANES];  /* sum of class_weight; with class_weight */
    float top[SG_LANES];     /* the largest of all, -FLT_MAX at least; for `smooth` or the argmax */
    float top_row[SG_LANES]; /* the first row that holds it */
    float exact[SG_LANES];   /* sum of the values left in the strip; with a softcap */
    float rounded[SG_LANES]; /* for sg_matmul.emit to fill */
} sg_strip_sums;

enum { SG_WANT_ENTROPY = 1, SG_WANT_ARGMAX = 2 };

/* With x = z - max, the gradient of a product other than the target's is
 * slope * (exp(x) * (constant + linear * x) - smooth * class_weight). */
typedef struct sg_strip_terms {
    float max[SG_LANES];
    float constant[SG_LANES];
    float linear[SG_LANES];
    float smooth[SG_LANES];
} sg_strip_terms;

/* ---- Pieces: consecutive logits of one token ------------------------------------------------- */

/* The fields mean what those of a strip do. Each array has room for whole vectors. */
typedef struct sg_piece {
    float *values;
    float *slopes;
    float *class_weight; /* one for each value */
    const char *ahead;   /* prefetched, ahead_step bytes further for each vector */
    ptrdiff_t ahead_step;
    int count;
    int target;
    float scale;
    float softcap;
} sg_piece;

/* ---- Consecutive values of a tensor that is scanned ------------------------------------------ */

typedef struct sg_values {
    const float *values;
    const char *ahead; /* prefetched, ahead_step bytes further for each vector */
    int ahead_step;
    int count;
} sg_values;

typedef struct sg_survey {
    float largest; /* magnitude; NaN if any value is */
    float squares;
    int zeros;
} sg_survey;

/* ---- Consecutive units of one sequence of an LSTM, at one time step -------------------------- */

/* Each array has room for whole vectors. */
typedef struct sg_lstm_units {
    float *gates; /* i, g, f and o, `gate_stride` apart */
    ptrdiff_t gate_stride;
    const float *update; /* NULL: ones */
    const float *c_before;
    float *c;
    int count;
} sg_lstm_units;

/* ---- A kernel set ---------------------------------------------------------------------------- */

typedef struct sg_kernels {
    const char *name;
    const sg_matmul *float32;
    const sg_matmul *bfloat16; /* NULL if the CPU cannot multiply bfloat16 */

    /* Turns a strip of products into slope * e, with 0 at the target, and fills `sums`. */
    void (*summarize)(const sg_strip *strip, int wanted, sg_strip_sums *sums);
    /* Turns a strip of products into their gradients, with 0 at the target. Fills sums->exact. */
    void (*differentiate)(const sg_strip *strip, const sg_strip_terms *terms, sg_strip_sums *sums);
    /* The same without `linear` or a softcap, from the e that bfloat16->emit wrote by token at a
     * step of one vector. `max` is the one that e was taken from. Set only with `bfloat16`. */
    void (*differentiate_kept)(const sg_strip *strip, const sg_strip_terms *terms, const float *max,
                               const char *kept);

    /* The same for a piece, with sums and terms in lane 0. The target's gradient is left unset. */
    void (*summarize_piece)(const sg_piece *piece, int wanted, sg_strip_sums *sums);
    void (*differentiate_piece)(const sg_piece *piece, const sg_strip_terms *terms);

    /* Contiguous conversions. Narrowing rounds to nearest even. */
    void (*from_bfloat16)(float *to, const uint16_t *from, int count);
    void (*from_float16)(float *to, const uint16_t *from, int count);
    void (*to_bfloat16)(uint16_t *to, const float *from, int count);
    void (*to_float16)(uint16_t *to, const float *from, int count);

    /* to = keep * to + from, where a `keep` of 0 does not read `to`. */
    void (*fold)(float *to, const float *from, float keep, int count);
    void (*fold_wide)(double *to, const float *from, double keep, int count);
    /* to += factor * from, and the dot product, both in float64. */
    void (*add_scaled)(double *to, const float *from, double factor, int count);
    double (*dot)(const float *a, const float *b, int count);

    void (*survey)(const sg_values *block, sg_survey *sums);
    /* to = a - b. Returns how many pairs differ in their bits, two zeros aside. */
    int (*subtract)(float *to, const float *a, const float *b, int count);

    /* Adds `bias`, laid out like the gates, activates them in place, and writes c and h. */
    void (*cell_forward)(const sg_lstm_units *cell, const float *bias, const float *h_before,
                         float *h);
    /* Only reads `cell`. Turns the gradients of h and c into what of them reaches the step before
     * directly, and writes those of the four gates, `count` rounded up to vectors apart. */
    void (*cell_backward)(const sg_lstm_units *cell, float *to_h, float *to_c, float *to_gates);
} sg_kernels;

static inline const sg_matmul *sg_matmul_for(const sg_kernels *kernels, bool bfloat16) {
    return bfloat16 && kernels->bfloat16 != NULL ? kernels->bfloat16 : kernels->float32;
}

extern const sg_kernels sg_kernels_generic;
extern const sg_kernels sg_kernels_avx2;
extern const sg_kernels sg_kernels_avx512;
extern const sg_kernels sg_kernels_avx512bf16;
extern const sg_kernels sg_kernels_neon;

#endif
