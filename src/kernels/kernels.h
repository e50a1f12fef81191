/* The contract between operations and kernels. A kernel set holds the kernels of one instruction
 * set.
 *
 * A kernel is a leaf: it checks nothing, allocates nothing and starts no thread. In every set a
 * vector is SG_LANES floats, however many registers that takes, so buffers have the same layout on
 * every CPU. A kernel always adds its terms in the same order. */
#ifndef SG_KERNELS_KERNELS_H
#define SG_KERNELS_KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "suregrad.h"

enum {
    SG_LANES = 16,
    /* The vocabulary is cut into ranges of this many entries. A token's softmax is summed range by
     * range, so its loss depends on this number but not on the batch, the budget or the threads. */
    SG_RANGE = 192,
    /* A multiple of every microkernel's `columns`. */
    SG_PANEL_MULTIPLE = 64,
    /* The operands of a matrix product are made of words of this many bytes. A word is one float,
     * or two bfloat16 values that are neighbours along the dimension that is summed over. */
    SG_WORD = 4,
    SG_VECTOR_BYTES = SG_LANES * SG_WORD,
    SG_CACHE_LINE = 64,
};

/* ---- Matrix products ------------------------------------------------------------------------- */

/* Memory to prefetch: `runs` runs of `lines` cache lines, which start `stride` bytes apart. */
typedef struct sg_lines {
    const char *data;
    ptrdiff_t stride;
    int runs;
    int lines;
} sg_lines;

/* A microkernel prefetches one line every so many steps, about the pace at which memory answers. */
enum { SG_STEPS_PER_LINE = 2 };

/* So few rows of a narrow panel leave the CPU idle, because each sum waits for its last step. */
enum { SG_THIN_ROWS = 2 };

/* A microtile is the part of a product that is held in registers:
 *
 *     C[i][j] = (accumulate ? C[i][j] : 0) + row_scale[i] * sum_k A[i][k] * B[k][j]
 *
 * The sum is taken in float32, from zero, in the order of k. Each step adds one word. A matrix
 * instruction adds several steps at once, in an order that is the same for every i and j. */
typedef struct sg_microtile {
    /* [rows, steps] words, at any alignment. Word k of row i is at a + i * a_row + k * a_step. One
     * of the two strides is SG_WORD. */
    const char *a;
    ptrdiff_t a_row;
    ptrdiff_t a_step;
    const char *b; /* [steps, sg_microkernel.columns] words: one contiguous panel */
    /* [rows, vectors, SG_LANES]. Vector j of row i is at c + i * c_row + j * c_vector. */
    float *c;
    ptrdiff_t c_row;
    ptrdiff_t c_vector;
    const float *row_scale; /* [rows], or NULL for ones */
    sg_lines ahead;         /* to prefetch meanwhile; at most steps / SG_STEPS_PER_LINE lines */
    int rows;               /* 1 to sg_microkernel.rows */
    int vectors;            /* 1 to sg_microkernel.columns / SG_LANES */
    int steps;
    bool accumulate;
} sg_microtile;

/* Where pack_logits writes [entries, SG_LANES] values, in the two layouts that the loss's gradient
 * products take as A. With one value a word the layouts are the same, and only by_token is used. */
typedef struct sg_logit_panels {
    char *by_token; /* each token is a row of A; step k starts at k * token_step */
    char *by_entry; /* each entry is a row of A, which starts at entry * entry_row; or NULL */
    ptrdiff_t token_step;
    ptrdiff_t entry_row;
} sg_logit_panels;

/* The microkernel for one dtype: its sizes, and the functions that know its layouts. */
typedef struct sg_microkernel {
    sg_dtype dtype; /* of A and B: SG_FLOAT32 or SG_BFLOAT16. C is always float32. */
    int per_word;   /* values of that dtype in a word */
    int rows;       /* of the microtile */
    int columns;    /* of the microtile, and so of a panel of B */
    /* Tuned to the cache: the most steps to give one microtile, and the most tokens to give one
     * task of the loss. The second is a multiple of SG_PANEL_MULTIPLE. */
    int max_steps;
    int task_tokens;

    void (*multiply)(const sg_microtile *microtile);
    /* Optional, where panels are narrow. The same sums for at most SG_THIN_ROWS rows, but over
     * SG_PANEL_MULTIPLE columns, from panels that are `stride` bytes apart. */
    void (*multiply_thin)(const sg_microtile *microtile, ptrdiff_t stride);
    /* Writes one step of B, `columns` wide, into panels that are `stride` bytes apart, and pads it
     * with zeros to a whole vector. `even` is a row of values of `dtype`. With two values a word,
     * `odd` is the row after it, or NULL for zeros. */
    void (*pack_step)(char *to, ptrdiff_t stride, const void *even, const void *odd, int columns);
    /* Transposes [SG_LANES, words] into SG_LANES neighbouring columns of a panel of B. */
    void (*pack_lanes)(char *to, const uint32_t *const rows[SG_LANES], int words);
    /* Rounds values [rows, SG_LANES] to `dtype` and packs them. sums [SG_LANES] receives each
     * lane's sum of the rounded values. */
    void (*pack_logits)(const float *values, int rows, const sg_logit_panels *to, float *sums);
    /* Repeats the multiply-add instruction on registers alone, to measure the CPU's peak rate. */
    float (*peak)(int rounds);
    int peak_operations; /* in one round */
} sg_microkernel;

/* The words that hold `values` values, which is also the steps that a sum over them takes. */
static inline int64_t sg_words(const sg_microkernel *microkernel, int64_t values) {
    return (values + microkernel->per_word - 1) / microkernel->per_word;
}

/* ---- The softmax ----------------------------------------------------------------------------- */

/* The logits of SG_LANES tokens over one range of the vocabulary: a row for each entry, and a lane
 * for each token. They arrive raw, which means before the bias, the scale and the softcap. */
typedef struct sg_logits {
    float *values;             /* [SG_RANGE, SG_LANES], of which `rows` rows are in use */
    float *slopes;             /* the same shape, for the softcap's derivative; or NULL */
    const float *bias;         /* [rows], or NULL */
    const float *class_weight; /* [rows] with label smoothing, or else NULL */
    int rows;
    float scale[SG_LANES];
    float softcap;       /* applied only if there are `slopes` */
    int label[SG_LANES]; /* the row of each token's label, or -1 if it is in another range */
} sg_logits;

/* Consecutive logits of one token, for the loss on logits that exist already. The fields are those
 * of sg_logits. Each array is [count], with room to round that up to whole vectors. */
typedef struct sg_logit_row {
    float *values;
    float *slopes;
    float *class_weight;
    const char *ahead; /* to prefetch meanwhile, ahead_step bytes further for each vector */
    ptrdiff_t ahead_step;
    int count;
    int label;
    float scale;
    float softcap;
} sg_logit_row;

/* Each token's sums over one range. z is a logit, e is exp(z - max), and "the others" are all
 * entries except the token's label. */
typedef struct sg_softmax_sums {
    float max[SG_LANES];     /* the largest z of the others; -FLT_MAX at least */
    float sum_exp[SG_LANES]; /* sum of e over the others */
    float moment[SG_LANES];  /* sum of e * (z - max) over the others; with SG_WANT_ENTROPY */
    float smooth[SG_LANES];  /* sum of class_weight * (z - top) over all; with class_weight */
    float weight[SG_LANES];  /* sum of class_weight; with class_weight */
    /* The largest z of all, -FLT_MAX at least, and the first row that holds it; with class_weight
     * or SG_WANT_ARGMAX. */
    float top[SG_LANES];
    float top_row[SG_LANES];
    float exact[SG_LANES];   /* sum of what the kernel left in `values`; with a softcap */
    float rounded[SG_LANES]; /* the same sum after rounding, for pack_logits to fill */
} sg_softmax_sums;

enum { SG_WANT_ENTROPY = 1, SG_WANT_ARGMAX = 2 };

/* Each token's coefficients. With x = z - max, the gradient of a raw logit other than the label's
 * is slope * (exp(x) * (constant + linear * x) - smooth * class_weight). */
typedef struct sg_gradient_terms {
    float max[SG_LANES];
    float constant[SG_LANES];
    float linear[SG_LANES];
    float smooth[SG_LANES];
} sg_gradient_terms;

/* ---- Soft targets ---------------------------------------------------------------------------- */

/* Consecutive logits of one token and one head. With x = z - max, log p is x - log_sum. */
typedef struct sg_soft_logits {
    const float *values; /* before the softcap, and readable up to a whole vector */
    float softcap;       /* 0 for none */
    float max;
    float log_sum;
    int top; /* the column of the row's top entry, where x is 0. It may lie outside the piece. */
} sg_soft_logits;

/* `count` entries of one token's row. */
typedef struct sg_soft_piece {
    sg_soft_logits student;
    const float *targets;   /* [count], and zeros up to a whole vector; or NULL */
    sg_soft_logits teacher; /* without `values` if there is none */
    /* log(t / s) is the teacher's x less the student's, less gap_offset. With teacher_is_gap, its
     * `values` hold that first difference already. */
    bool teacher_is_gap;
    float gap_offset;
    int divergence; /* an sg_divergence */
    float beta;
    float rest; /* 1 - beta, from before beta was rounded */
    int count;
} sg_soft_piece;

/* The gradient of a logit is top_value at the top entry, and elsewhere
 * exp(x) * (constant + linear * x) - of_loss * target. To both is added of_loss times the gradient
 * of the divergence, and the sum is multiplied by the softcap's slope. */
typedef struct sg_soft_terms {
    float constant;
    float linear;
    float top_value;
    float of_loss;
    float own_divergence; /* KL(s || t), or KL(s || mixture) */
} sg_soft_terms;

enum { SG_FLOAT64_ROWS = 6 };

/* ---- Scanning a tensor ----------------------------------------------------------------------- */

typedef struct sg_values {
    const float *values; /* [count] */
    const char *ahead;   /* to prefetch meanwhile, ahead_step bytes further for each vector */
    int ahead_step;
    int count;
} sg_values;

typedef struct sg_survey {
    float largest; /* the largest magnitude; NaN if any value is */
    float squares; /* the sum of squares */
    int zeros;
} sg_survey;

/* ---- The LSTM's cell ------------------------------------------------------------------------- */

/* Consecutive hidden units of one sequence at one time step. `padded` below is `count` rounded up
 * to whole vectors. */
typedef struct sg_lstm_units {
    float *gates;          /* [4, padded]: i, g, f and o */
    const float *update;   /* [padded]: zoneout's mask, or NULL for ones */
    const float *c_before; /* [padded]: the cell state of the step before */
    float *c;              /* [padded] */
    int count;
} sg_lstm_units;

/* ---- A transformer's layers ------------------------------------------------------------------ */

/* Consecutive hidden units of an MLP, for one token. Each array is padded to whole vectors. */
typedef struct sg_mlp_units {
    int activation;    /* an sg_activation */
    const float *gate; /* or NULL */
    const float *up;
    int count;
} sg_mlp_units;

typedef struct sg_norm_row {
    const float *x;      /* [count] */
    const float *weight; /* [count] */
    double epsilon;
    int count;
    bool centred;
} sg_norm_row;

/* Each array is [2 * pairs]. The flags are those of sg_rotary. */
typedef struct sg_rotary_row {
    const float *x;
    const float *cos;
    const float *sin;
    int pairs;
    bool interleaved;
    bool transposed;
} sg_rotary_row;

/* A tile of attention's scores. Query j sees key i if i <= j + diagonal. */
typedef struct sg_scores {
    float *values; /* [keys, stride], of which `queries` columns are in use, in whole vectors */
    int64_t diagonal;
    int stride;
    int keys;
    int queries;
} sg_scores;

/* What backward knows of each query. Its weights are exp(score - max) * inverse_sum. */
typedef struct sg_query_terms {
    float max[SG_PANEL_MULTIPLE];
    float inverse_sum[SG_PANEL_MULTIPLE];
    float mean_gradient[SG_PANEL_MULTIPLE]; /* of the weights' gradients, under those weights */
} sg_query_terms;

/* ---- A kernel set ---------------------------------------------------------------------------- */

typedef struct sg_kernels {
    const char *name;
    const sg_microkernel *float32;
    const sg_microkernel *bfloat16; /* NULL if the CPU cannot multiply bfloat16 */

    /* Fills `sums`, and replaces each raw logit by slope * e, or by 0 at the label. `wanted` is a
     * mask of SG_WANT_ flags. */
    void (*summarize)(const sg_logits *logits, int wanted, sg_softmax_sums *sums);
    /* Replaces each raw logit by its gradient, or by 0 at the label. Fills sums->exact. */
    void (*differentiate)(const sg_logits *logits, const sg_gradient_terms *terms,
                          sg_softmax_sums *sums);
    /* The same gradients, from exponentials that forward kept. `kept` holds exp(z - max) as
     * bfloat16->pack_logits wrote it by token, with a token_step of one vector. It allows no
     * softcap and no `linear` term, and is NULL if `bfloat16` is. */
    void (*differentiate_kept)(const sg_logits *logits, const sg_gradient_terms *terms,
                               const float *max, const char *kept);

    /* The first two for one token, whose sums and terms are in lane 0. The caller has to write the
     * label's gradient. */
    void (*summarize_row)(const sg_logit_row *row, int wanted, sg_softmax_sums *sums);
    void (*differentiate_row)(const sg_logit_row *row, const sg_gradient_terms *terms);

    /* Adds the bias, which is padded to whole vectors, scales, and writes each lane's logits to its
     * own row, with zeros up to a whole vector. The first row that is NULL ends the lanes. */
    void (*transpose_logits)(const sg_logits *logits, float *const rows[SG_LANES]);
    /* The largest value, or -inf. It may or may not pass over a NaN. */
    float (*largest)(const float *values, int count);
    /* sums [SG_FLOAT64_ROWS, SG_LANES] += a [SG_FLOAT64_ROWS, depth] @ b [depth, SG_LANES] */
    void (*multiply_float64)(double *sums, const double *a, const double *b, int depth);
    /* Each adds to `sums`. The first adds exp(x), exp(x) * x, exp(x)^2 and x, and the second
     * target * x and target, both without the top entry. The third adds the teacher's and the
     * student's KL from the other or from the mixture, then s - t and its square. */
    void (*soft_moments)(const sg_soft_piece *piece, double *sums);
    void (*soft_cross_entropy)(const sg_soft_piece *piece, double *sums);
    void (*soft_divergence)(const sg_soft_piece *piece, double *sums);
    /* Writes the gradients, with zeros up to a whole vector, and returns their sum. */
    float (*soft_gradient)(const sg_soft_piece *piece, const sg_soft_terms *terms, float *out);

    /* Conversions of contiguous arrays, which round to nearest even. */
    void (*from_bfloat16)(float *to, const uint16_t *from, int count);
    void (*from_float16)(float *to, const uint16_t *from, int count);
    void (*to_bfloat16)(uint16_t *to, const float *from, int count);
    void (*to_float16)(uint16_t *to, const float *from, int count);

    /* to = beta * to + from. As in BLAS, `to` may hold anything if beta is 0. */
    void (*accumulate)(float *to, const float *from, float beta, int count);
    void (*accumulate_float64)(double *to, const float *from, double beta, int count);
    /* to += factor * from, and the dot product, both in float64. */
    void (*add_scaled)(double *to, const float *from, double factor, int count);
    double (*dot)(const float *a, const float *b, int count);

    void (*survey)(const sg_values *input, sg_survey *sums);
    /* to = a - b. Returns how many pairs differ in their bits, counting 0 and -0 as equal. */
    int (*subtract)(float *to, const float *a, const float *b, int count);

    /* Adds bias [4, padded] to the gates, activates them in place, and writes c and h [padded]. */
    void (*cell_forward)(const sg_lstm_units *cell, const float *bias, const float *h_before,
                         float *h);
    /* Takes the gradients of this step's h and c [padded], and writes grad_gates [4, padded]. It
     * leaves in grad_h and grad_c the gradients of the step before, except for what reaches that
     * step's h through the gates. It does not change `cell`. */
    void (*cell_backward)(const sg_lstm_units *cell, float *grad_h, float *grad_c,
                          float *grad_gates);

    /* Their results may overwrite the units. The second finds the gradient of `hidden` there, and
     * replaces it by the value. */
    void (*units_forward)(const sg_mlp_units *units, float *hidden);
    void (*units_backward)(const sg_mlp_units *units, float *hidden, float *grad_gate,
                           float *grad_up);
    void (*normalize)(const sg_norm_row *row, const float *bias, float *out);
    /* Adds to grad_weight, unless that is NULL. */
    void (*normalize_backward)(const sg_norm_row *row, const float *upstream, double *grad_weight,
                               float *grad_x);
    void (*rotate)(const sg_rotary_row *row, float *out);
    /* Updates each query's running `max` and `sum`, and replaces its scores by exp(score - max).
     * `rescale` receives the factor for what was summed under the earlier max. */
    void (*attend)(const sg_scores *tile, float *max, float *sum, float *rescale);
    /* Replaces the scores by the weights, and the weights' gradients by the scores'. */
    void (*attend_backward)(const sg_scores *tile, const sg_query_terms *terms, float *gradients);
} sg_kernels;

/* The microkernel for operands of `dtype`. What the CPU cannot multiply is widened to float32. */
static inline const sg_microkernel *sg_microkernel_for(const sg_kernels *kernels, int64_t dtype) {
    return dtype == SG_BFLOAT16 && kernels->bfloat16 != NULL ? kernels->bfloat16 : kernels->float32;
}

extern const sg_kernels sg_kernels_generic;
extern const sg_kernels sg_kernels_avx2;
extern const sg_kernels sg_kernels_avx512;
extern const sg_kernels sg_kernels_avx512bf16;
extern const sg_kernels sg_kernels_amx;
extern const sg_kernels sg_kernels_neon;
extern const sg_kernels sg_kernels_neonbf16;

#endif
