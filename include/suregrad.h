/* suregrad: fused training kernels whose gradients can be trusted.
 *
 * Every function returns a status, never aborts or prints, and may be called from any thread, each
 * with its own sg_context. A call that fails leaves its outputs untouched, except a cancelled one,
 * which leaves them unspecified. Inputs are never written, and outputs must not overlap them.
 *
 * Threads are OpenMP's, which ends the process if it cannot start one. So a call first tries
 * whether the system has room for those that it adds, and otherwise runs on fewer, with the same
 * results. That leaves two ways for OpenMP to abort, both only at a limit on threads or memory:
 * other code takes the room between the trial and the start; or OpenMP ends idle threads between
 * calls, as it may after a smaller parallel region of the caller's, and their room is then taken.
 * With sg_context.threads = 1, OpenMP starts none.
 *
 * Start each struct from its sg_*_default() function. That records the struct's size, so a program
 * keeps working when a later library adds fields. */
#ifndef SUREGRAD_H
#define SUREGRAD_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(_WIN32) && defined(SG_BUILD_SHARED)
#define SG_API __declspec(dllexport)
#elif defined(__GNUC__) && !defined(_WIN32)
#define SG_API __attribute__((visibility("default")))
#else
#define SG_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

#define SG_VERSION "0.2.0"

/* ---- Status ---------------------------------------------------------------------------------- */

typedef enum sg_status {
    SG_OK = 0,
    SG_ERROR_VALUE = 1,     /* a shape, pointer or option is not valid */
    SG_ERROR_DTYPE = 2,     /* a tensor's dtype is not valid here */
    SG_ERROR_LABEL = 3,     /* a label is outside the vocabulary */
    SG_ERROR_BUDGET = 4,    /* memory_budget is below sg_context.least_budget */
    SG_ERROR_MEMORY = 5,    /* an allocation failed, or the caller's workspace is too small */
    SG_ERROR_OVERFLOW = 6,  /* a size is beyond its limit, or beyond the address space */
    SG_ERROR_ISA = 7,       /* the kernel set is unknown, or this CPU lacks it */
    SG_ERROR_CANCELLED = 8, /* sg_context.cancel returned nonzero */
} sg_status;

/* A short description of the status. sg_context.message has the details. */
SG_API const char *sg_status_string(sg_status status);

/* The version of the library that is loaded, such as "0.2.0". */
SG_API const char *sg_version(void);

/* ---- Tensors --------------------------------------------------------------------------------- */

typedef enum sg_dtype {
    SG_NONE = 0, /* marks a tensor as absent, so a zeroed sg_tensor is absent */
    SG_FLOAT32 = 1,
    SG_BFLOAT16 = 2,
    SG_FLOAT16 = 3,
    SG_FLOAT64 = 4,
    SG_INT32 = 5,
    SG_INT64 = 6,
} sg_dtype;

#define SG_MAX_DIMS 8

/* The most tokens in a call, the largest hidden size, and the largest vocabulary or number of
 * classes. Their products may be larger: a tensor only has to stay below 2^62 bytes, counted both
 * by its elements and by the reach of its strides. Beyond any limit, SG_ERROR_OVERFLOW comes before
 * anything is read. */
#define SG_MAX_SIZE ((int64_t)INT32_MAX)

/* A view of the caller's memory. Strides count elements. Those of an input may be zero or
 * negative; those of an output must give every element its own address.
 *
 * An output that shares a byte with an input, another output, saved state or the workspace gives
 * SG_ERROR_VALUE, except in a dry run. Views that only interleave, such as columns, share none. */
typedef struct sg_tensor {
    void *data;
    int32_t dtype; /* an sg_dtype */
    int32_t ndim;
    int64_t shape[SG_MAX_DIMS];
    int64_t strides[SG_MAX_DIMS];
} sg_tensor;

/* A contiguous vector. */
static inline sg_tensor sg_vector(const void *data, sg_dtype dtype, int64_t size) {
    sg_tensor tensor = {(void *)data, (int32_t)dtype, 1, {size}, {1}};
    return tensor;
}

/* A contiguous row-major matrix. */
static inline sg_tensor sg_matrix(const void *data, sg_dtype dtype, int64_t rows, int64_t columns) {
    sg_tensor tensor = {(void *)data, (int32_t)dtype, 2, {rows, columns}, {columns, 1}};
    return tensor;
}

/* ---- Context: how a call runs, and what it reports ------------------------------------------- */

typedef enum sg_backend {
    SG_BACKEND_NATIVE = 0,    /* vector kernels and threads; float32, bfloat16 and float16 */
    SG_BACKEND_REFERENCE = 1, /* plain float64 loops; any float dtype; ignores memory_budget */
} sg_backend;

#define SG_DEFAULT_MEMORY_BUDGET ((int64_t)256 << 20)

/* Every function accepts NULL for its context, which means the defaults. */
typedef struct sg_context {
    size_t struct_size;
    int32_t backend; /* an sg_backend */
    int32_t threads; /* 0: OpenMP's default. Results do not depend on it. */
    /* A kernel set's name. NULL: the one in the SUREGRAD_ISA variable, or else the best. */
    const char *isa;
    /* Bytes for logits and whatever else grows with the vocabulary. Workspace and saved state
     * together stay within memory_budget + 16 * tokens * D bytes + 16 MiB. */
    int64_t memory_budget;
    /* Scratch memory of any alignment. NULL: the call allocates and frees its own. */
    void *workspace;
    int64_t workspace_size;
    /* Polled on the calling thread about 20 times a second. Nonzero ends the call. */
    int (*cancel)(void *cancel_data);
    void *cancel_data;
    /* Nonzero: check the arguments, set the fields below and compute nothing. */
    int64_t dry_run;

    /* Set by each call. The sizes depend on shapes, dtypes, options and threads, not on data. */
    int64_t workspace_needed;
    int64_t least_budget;
    char message[256]; /* what went wrong and how to mend it; empty after success */

    /* Nonzero, the default: saved state holds a hash of a sample of the tensors' values, and
     * backward refuses it if its own differ. Set 0 in either call if they differ on purpose, as
     * when an activation was compressed meanwhile. Shapes, labels and options must always agree. */
    int64_t check_values;
    /* Set by sg_forward and sg_soft_forward: the bytes at the end of `saved` that they left alone,
     * and that backward will not need. Every byte before those has been written. */
    int64_t saved_unused;
} sg_context;

static inline sg_context sg_context_default(void) {
    sg_context context;
    memset(&context, 0, sizeof context);
    context.struct_size = sizeof context;
    context.memory_budget = SG_DEFAULT_MEMORY_BUDGET;
    context.check_values = 1;
    return context;
}

/* ---- The problem: logits and their labels ---------------------------------------------------- */

/* z = logit_scale * (input @ weight.T + bias), then z = softcap * tanh(z / softcap) if softcap.
 * The positions of target, counted in row-major order, are the tokens. */
typedef struct sg_problem {
    size_t struct_size;
    sg_tensor input;        /* [..., D] hidden states. Rows of ignored tokens are never read. */
    sg_tensor weight;       /* [V, D]. If it is absent, input holds the logits themselves. */
    sg_tensor bias;         /* [V], optional */
    sg_tensor target;       /* [...], SG_INT32 or SG_INT64 */
    sg_tensor class_weight; /* [V], optional */
    int64_t ignore_index;
    /* Position t of the last dimension is scored against target[..., t + shift]. The last `shift`
     * positions count as ignored. */
    int64_t shift;
    double logit_scale;
    double softcap; /* 1e-20 to 1e20, or 0 for none */
    /* SG_BFLOAT16 or SG_FLOAT16 rounds input, weight and bias as they are read, as autocast does.
     */
    int64_t round_to;
    /* Optional: multiplies each token's logit_scale. [tokens], or of target's shape. */
    sg_tensor token_scale;
} sg_problem;

static inline sg_problem sg_problem_default(void) {
    sg_problem problem;
    memset(&problem, 0, sizeof problem);
    problem.struct_size = sizeof problem;
    problem.ignore_index = -100;
    problem.logit_scale = 1.0;
    return problem;
}

/* The gradients that are wanted; an absent one costs nothing. Each has the shape of its tensor, and
 * that tensor's dtype or SG_FLOAT32. They are overwritten, not added to. */
typedef struct sg_gradients {
    size_t struct_size;
    sg_tensor input;
    sg_tensor weight;
    sg_tensor bias;
    sg_tensor probabilities; /* of sg_soft_target's; only for the sg_soft_ functions */
} sg_gradients;

static inline sg_gradients sg_gradients_default(void) {
    sg_gradients gradients;
    memset(&gradients, 0, sizeof gradients);
    gradients.struct_size = sizeof gradients;
    return gradients;
}

/* ---- The loss and its gradients in one call -------------------------------------------------- */

typedef enum sg_reduction {
    SG_REDUCTION_MEAN = 0,
    SG_REDUCTION_SUM = 1,
    SG_REDUCTION_NONE = 2,
} sg_reduction;

/* With p = softmax(z), y the label, c = class_weight and e = label_smoothing, a token's loss is
 *
 *     token_weight * ((1 - e) * c[y] * -log p[y] + e / V * sum_v c[v] * -log p[v]
 *                     + z_loss * logsumexp(z)^2)
 *
 * The mean divides their sum by the sum of token_weight * c[y] over live tokens, or by *divisor.
 * A zero denominator gives a loss of 0 and zero gradients. */
typedef struct sg_loss {
    size_t struct_size;
    int64_t reduction; /* an sg_reduction */
    double label_smoothing;
    double z_loss;
    sg_tensor token_weight; /* target's shape, optional; shifted with target */
    const double *divisor;  /* optional, for the mean only */
    /* The gradients are those of upstream * loss, which is how to pass a loss scale. */
    double upstream;
    /* For SG_REDUCTION_NONE, optional: one more factor for each token's gradient. */
    const double *token_upstream;
    /* Receives each token's loss, 0 where ignored. Optional, except for SG_REDUCTION_NONE. */
    double *token_loss;

    /* Set by a successful call. */
    double value;       /* the mean, or else the sum */
    double denominator; /* of the mean; 1 for the other reductions */
    int64_t live_tokens;
} sg_loss;

static inline sg_loss sg_loss_default(void) {
    sg_loss loss;
    memset(&loss, 0, sizeof loss);
    loss.struct_size = sizeof loss;
    loss.upstream = 1.0;
    return loss;
}

/* The fused linear cross-entropy. `gradients` may be NULL. */
SG_API sg_status sg_linear_cross_entropy(const sg_problem *problem, sg_loss *loss,
                                         const sg_gradients *gradients, sg_context *context);

/* The same loss on logits that exist already: problem.input is [..., V], and weight is absent. */
SG_API sg_status sg_cross_entropy(const sg_problem *problem, sg_loss *loss,
                                  const sg_gradients *gradients, sg_context *context);

/* ---- Per-token statistics, for autograd and for losses of your own --------------------------- */

/* Arrays of one element a token, each optional. Ignored tokens get 0, and an argmax of -1. */
typedef struct sg_token_stats {
    size_t struct_size;
    double *nll;       /* -log p[y] */
    double *smooth;    /* sum_v c[v] * -log p[v] */
    double *logsumexp; /* of z */
    double *entropy;   /* -sum_v p[v] * log p[v] */
    int64_t *argmax;   /* the first of the largest logits */
} sg_token_stats;

static inline sg_token_stats sg_token_stats_default(void) {
    sg_token_stats stats;
    memset(&stats, 0, sizeof stats);
    stats.struct_size = sizeof stats;
    return stats;
}

/* The function to differentiate: the sum, over live tokens, of each statistic times its
 * coefficient. Arrays of one element a token; NULL means zeros. */
typedef struct sg_coefficients {
    size_t struct_size;
    const double *nll;
    const double *smooth;
    const double *logsumexp;
    const double *logsumexp_squared;
    const double *entropy; /* sg_backward needs the entropy to have been asked of sg_forward */
} sg_coefficients;

static inline sg_coefficients sg_coefficients_default(void) {
    sg_coefficients coefficients;
    memset(&coefficients, 0, sizeof coefficients);
    coefficients.struct_size = sizeof coefficients;
    return coefficients;
}

/* The least saved state, in bytes. sg_forward uses any more that it is given, up to memory_budget,
 * to keep logits, which spares sg_backward from computing them again. */
#define SG_SAVED_LEAST(tokens) (256 + 48 * (int64_t)(tokens))

/* Computes the statistics. `saved` is 8-byte aligned, or NULL if no backward will follow. */
SG_API sg_status sg_forward(const sg_problem *problem, const sg_token_stats *stats, void *saved,
                            int64_t saved_size, sg_context *context);

/* Computes gradients from what sg_forward saved for the same problem. It can be repeated. State
 * from another problem gives SG_ERROR_VALUE: see sg_context.check_values. */
SG_API sg_status sg_backward(const sg_problem *problem, const void *saved, int64_t saved_size,
                             const sg_coefficients *coefficients, const sg_gradients *gradients,
                             sg_context *context);

/* Both at once. With the coefficients known beforehand, far fewer logits have to be kept. */
SG_API sg_status sg_forward_backward(const sg_problem *problem, const sg_token_stats *stats,
                                     const sg_coefficients *coefficients,
                                     const sg_gradients *gradients, sg_context *context);

/* ---- Soft targets: many ids, class probabilities, or a teacher --------------------------------
 */

/* With s the student's softmax and t the teacher's: */
typedef enum sg_divergence {
    SG_DIVERGENCE_KL = 0,         /* KL(t || s) */
    SG_DIVERGENCE_REVERSE_KL = 1, /* KL(s || t) */
    /* beta * KL(t || m) + (1 - beta) * KL(s || m), with m = beta * t + (1 - beta) * s */
    SG_DIVERGENCE_JSD = 2,
} sg_divergence;

/* Set at most one of ids, probabilities and teacher. The problem's own `target` only says which
 * tokens are ignored, and may be absent; its shift must be 0. For a temperature T, divide
 * logit_scale and softcap by T. In the memory bound, D counts the teacher's hidden size too. */
typedef struct sg_soft_target {
    size_t struct_size;
    const int64_t *ids; /* [tokens, id_count]. They may repeat, and -1 is none. */
    int64_t id_count;
    /* [..., V], of any float dtype. With e = label_smoothing and c = class_weight, the loss is
     * sum_v c[v] * ((1 - e) * probabilities[v] + e / V) * -log p[v], where 0 * log(0) is 0. */
    sg_tensor probabilities;
    double label_smoothing;
    double z_loss; /* adds z_loss * logsumexp(z)^2 to the loss */
    /* Its tokens and vocabulary are the student's. Its target and shift are not read. */
    const sg_problem *teacher;
    int64_t divergence; /* an sg_divergence: the loss, with a teacher */
    double beta;
} sg_soft_target;

static inline sg_soft_target sg_soft_target_default(void) {
    sg_soft_target target;
    memset(&target, 0, sizeof target);
    target.struct_size = sizeof target;
    target.beta = 0.5;
    return target;
}

/* Arrays of one element a token unless they say more, each optional. Ignored tokens get 0, and ids
 * of -1. For log-probabilities within a support set, ask for those of all its ids, and subtract
 * their logsumexp. */
typedef struct sg_soft_stats {
    size_t struct_size;
    double *loss;
    double *entropy;
    double *mean_logit;
    double *log_sum_squares; /* log sum_v p[v]^2 */
    int64_t *argmax;
    double *logprobs; /* [tokens, id_count], with 0 for an id of -1 */
    /* If top_k is not 0, both arrays get the likeliest entries, the likeliest first. For their
     * gradients, give sg_soft_backward a target with these ids. */
    int64_t top_k;
    int64_t *top_ids;     /* [tokens, top_k] */
    double *top_logprobs; /* [tokens, top_k] */
} sg_soft_stats;

static inline sg_soft_stats sg_soft_stats_default(void) {
    sg_soft_stats stats;
    memset(&stats, 0, sizeof stats);
    stats.struct_size = sizeof stats;
    return stats;
}

/* As sg_coefficients, for the statistics of these names. For a mean, `loss` holds 1 / tokens. */
typedef struct sg_soft_coefficients {
    size_t struct_size;
    const double *loss;
    const double *entropy;
    const double *logprobs; /* [tokens, id_count] */
} sg_soft_coefficients;

static inline sg_soft_coefficients sg_soft_coefficients_default(void) {
    sg_soft_coefficients coefficients;
    memset(&coefficients, 0, sizeof coefficients);
    coefficients.struct_size = sizeof coefficients;
    return coefficients;
}

/* The least saved state, in bytes. Any more, up to most of memory_budget, keeps rows of
 * logits: each is 4 bytes times V rounded up to a multiple of 64, and twice that with a teacher. */
#define SG_SOFT_SAVED_LEAST(tokens) (256 + 128 * (int64_t)(tokens))

/* These three work as sg_forward, sg_backward and sg_forward_backward do. The teacher gets no
 * gradient. The third computes the logits only once if the head's gradients are float32. */
SG_API sg_status sg_soft_forward(const sg_problem *problem, const sg_soft_target *target,
                                 const sg_soft_stats *stats, void *saved, int64_t saved_size,
                                 sg_context *context);

SG_API sg_status sg_soft_backward(const sg_problem *problem, const sg_soft_target *target,
                                  const void *saved, int64_t saved_size,
                                  const sg_soft_coefficients *coefficients,
                                  const sg_gradients *gradients, sg_context *context);

SG_API sg_status sg_soft_forward_backward(const sg_problem *problem, const sg_soft_target *target,
                                          const sg_soft_stats *stats,
                                          const sg_soft_coefficients *coefficients,
                                          const sg_gradients *gradients, sg_context *context);

/* ---- A transformer's layers ------------------------------------------------------------------ */

/* In this part each tensor may have any float dtype and strides, and each size is at most
 * SG_MAX_SIZE. Values are computed in float32 at least, and rounded once, when they are written.
 * The workspace is not held to memory_budget. */

#define SG_MAX_TERMS 4

/* scale * (left[0] @ right[0] + left[1] @ right[1] + ...) + bias
 *
 * For a linear layer, right[0] is its weight with the shape and the strides swapped. A LoRA adapter
 * is one more term. The layer's gradients are such products too. */
typedef struct sg_product {
    size_t struct_size;
    sg_tensor left[SG_MAX_TERMS];  /* [M, K], with a K for each term. Unused ones are absent. */
    sg_tensor right[SG_MAX_TERMS]; /* [K, N] */
    sg_tensor bias;                /* [N], optional */
    double scale;
    int64_t round_to; /* as in sg_problem, for all of these tensors */
} sg_product;

static inline sg_product sg_product_default(void) {
    sg_product product;
    memset(&product, 0, sizeof product);
    product.struct_size = sizeof product;
    product.scale = 1.0;
    return product;
}

/* Writes the product to `result`, [M, N]. */
SG_API sg_status sg_multiply(const sg_product *product, const sg_tensor *result,
                             sg_context *context);

typedef enum sg_activation {
    SG_RELU = 1,         /* max(x, 0) */
    SG_RELU_SQUARED = 2, /* max(x, 0)^2 */
    SG_SILU = 3,         /* x * sigmoid(x) */
    SG_GELU = 4,         /* x * (1 + erf(x / sqrt(2))) / 2 */
    SG_GELU_TANH = 5,    /* x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) / 2 */
    SG_GELU_SIGMOID = 6, /* x * sigmoid(1.702 * x) */
} sg_activation;

/* An MLP's hidden units, each tensor [M, N]:
 *
 *     hidden = activation(gate) * up,  or without a gate  hidden = activation(up) */
typedef struct sg_units {
    size_t struct_size;
    int64_t activation; /* an sg_activation */
    sg_tensor gate;     /* optional */
    sg_tensor up;
    sg_tensor hidden;
} sg_units;

static inline sg_units sg_units_default(void) {
    sg_units units;
    memset(&units, 0, sizeof units);
    units.struct_size = sizeof units;
    return units;
}

/* The product is `up`. Writes `hidden`, and `up` unless that is absent. */
SG_API sg_status sg_activation_forward(const sg_product *product, const sg_units *units,
                                       sg_context *context);

/* The product is the gradient of `hidden`. Reads `gate` and `up`, and writes their gradients, each
 * [M, N] or NULL. It also writes `hidden` unless that is absent, so forward need not keep it. */
SG_API sg_status sg_activation_backward(const sg_product *product, const sg_units *units,
                                        const sg_tensor *gate_gradient,
                                        const sg_tensor *up_gradient, sg_context *context);

/* RMSNorm, or LayerNorm if it is centred. For each row:
 *
 *     x = input - mean(input)   if centred
 *     output = x / sqrt(mean(x^2) + epsilon) * (weight_offset + weight) + bias */
typedef struct sg_norm {
    size_t struct_size;
    sg_tensor input;  /* [M, D] */
    sg_tensor weight; /* [D], optional: the factor is then 1 */
    sg_tensor bias;   /* [D], optional */
    double epsilon;
    double weight_offset; /* 1 for Gemma's norms */
    int64_t centred;
} sg_norm;

static inline sg_norm sg_norm_default(void) {
    sg_norm norm;
    memset(&norm, 0, sizeof norm);
    norm.struct_size = sizeof norm;
    norm.epsilon = 1e-5;
    return norm;
}

/* `output` and its gradient, `upstream`, are [M, D]. Backward needs nothing from forward. */
SG_API sg_status sg_norm_forward(const sg_norm *norm, const sg_tensor *output, sg_context *context);
SG_API sg_status sg_norm_backward(const sg_norm *norm, const sg_tensor *upstream,
                                  const sg_gradients *gradients, sg_context *context);

/* The rotary embedding. The first R elements of each row form pairs (a, b), and the rest are
 * copied:
 *
 *     output[a] = input[a] * cos[a] - input[b] * sin[a]
 *     output[b] = input[b] * cos[b] + input[a] * sin[b] */
typedef struct sg_rotary {
    size_t struct_size;
    sg_tensor input;     /* [batch, heads, time, D], with the first three in any order */
    sg_tensor cos;       /* [batch, heads, time, R]; a stride of 0 shares it. R is even. */
    sg_tensor sin;       /* likewise */
    int32_t interleaved; /* b is a + 1. Otherwise it is a + R / 2. */
    int32_t transposed;  /* `input` is the output's gradient, and the result is the input's */
} sg_rotary;

static inline sg_rotary sg_rotary_default(void) {
    sg_rotary rotary;
    memset(&rotary, 0, sizeof rotary);
    rotary.struct_size = sizeof rotary;
    return rotary;
}

/* `output` has the input's shape. */
SG_API sg_status sg_rotate(const sg_rotary *rotary, const sg_tensor *output, sg_context *context);

/* softmax(scale * query @ key.T + mask) @ value, for each head. Each of the G key heads serves H /
 * G neighbouring query heads. A query whose keys are all masked by -inf gives zeros. */
typedef struct sg_attention {
    size_t struct_size;
    sg_tensor query; /* [batch, H, T, D], with D at most 65,536 */
    sg_tensor key;   /* [batch, G, S, D] */
    sg_tensor value; /* [batch, G, S, D] */
    sg_tensor mask;  /* [batch, H, T, S], optional; a stride of 0 shares it */
    double scale;    /* usually 1 / sqrt(D) */
    int64_t causal;  /* query t sees only the keys up to t */
} sg_attention;

static inline sg_attention sg_attention_default(void) {
    sg_attention attention;
    memset(&attention, 0, sizeof attention);
    attention.struct_size = sizeof attention;
    attention.scale = 1.0;
    return attention;
}

/* The gradients that are wanted, as for sg_gradients. */
typedef struct sg_attention_gradients {
    size_t struct_size;
    sg_tensor query;
    sg_tensor key;
    sg_tensor value;
} sg_attention_gradients;

static inline sg_attention_gradients sg_attention_gradients_default(void) {
    sg_attention_gradients gradients;
    memset(&gradients, 0, sizeof gradients);
    gradients.struct_size = sizeof gradients;
    return gradients;
}

/* Forward writes `output`, [batch, H, T, D], and `statistics`, [batch, H, T, 2] of at least 32
 * bits: each query's largest score, and its sum of exp(score - largest). Backward reads both. */
SG_API sg_status sg_attention_forward(const sg_attention *attention, const sg_tensor *output,
                                      const sg_tensor *statistics, sg_context *context);
SG_API sg_status sg_attention_backward(const sg_attention *attention, const sg_tensor *output,
                                       const sg_tensor *statistics, const sg_tensor *upstream,
                                       const sg_attention_gradients *gradients,
                                       sg_context *context);

/* ---- A recurrent layer ----------------------------------------------------------------------- */

/* The largest I and H. T, B and T * B are at most SG_MAX_SIZE. */
#define SG_MAX_LSTM_WIDTH ((int64_t)1 << 24)

/* For each time step, with the gates' columns in the order i, g, f, o:
 *
 *     i, g, f, o = input[t] @ kernel + h @ recurrent_kernel + bias
 *     c = sigmoid(f) * c + sigmoid(i) * tanh(g)
 *     h = update[t] * sigmoid(o) * tanh(c) + (1 - update[t]) * h
 *
 * All tensors but `update` have one dtype. The state is carried in float32 at least. */
typedef struct sg_lstm {
    size_t struct_size;
    sg_tensor input;            /* [T, B, I] */
    sg_tensor kernel;           /* [I, 4H] */
    sg_tensor recurrent_kernel; /* [H, 4H] */
    sg_tensor bias;             /* [4H] */
    sg_tensor h0;               /* [B, H], optional: zeros */
    sg_tensor c0;               /* [B, H], optional: zeros */
    sg_tensor update;           /* [T, B, H], optional: ones. Zoneout's mask, or its mean. */
} sg_lstm;

static inline sg_lstm sg_lstm_default(void) {
    sg_lstm lstm;
    memset(&lstm, 0, sizeof lstm);
    lstm.struct_size = sizeof lstm;
    return lstm;
}

/* The gradients that are wanted, as for sg_gradients. */
typedef struct sg_lstm_gradients {
    size_t struct_size;
    sg_tensor input;
    sg_tensor kernel;
    sg_tensor recurrent_kernel;
    sg_tensor bias;
    sg_tensor h0;
    sg_tensor c0;
} sg_lstm_gradients;

static inline sg_lstm_gradients sg_lstm_gradients_default(void) {
    sg_lstm_gradients gradients;
    memset(&gradients, 0, sizeof gradients);
    gradients.struct_size = sizeof gradients;
    return gradients;
}

/* The saved state's size in bytes. Neither it nor the workspace is held to memory_budget. */
#define SG_LSTM_SAVED(time, batch, hidden)                                                         \
    (64 + 4 * ((int64_t)(time) + 1) * (int64_t)(batch) * (6 * (int64_t)(hidden) + 128))

/* Writes every step's state to `h` and `c`, each [T, B, H] or NULL. `saved` is 8-byte aligned, or
 * NULL if no backward will follow. */
SG_API sg_status sg_lstm_forward(const sg_lstm *lstm, const sg_tensor *h, const sg_tensor *c,
                                 void *saved, int64_t saved_size, sg_context *context);

/* Computes gradients from those of every step's h and c, each [T, B, H] or NULL for zeros, and from
 * what sg_lstm_forward saved for the same `lstm`. It can be repeated. Other state gives
 * SG_ERROR_VALUE: see sg_context.check_values. On the native backend, h0 and c0 may have been
 * overwritten meanwhile. */
SG_API sg_status sg_lstm_backward(const sg_lstm *lstm, const sg_tensor *h_gradient,
                                  const sg_tensor *c_gradient, const void *saved,
                                  int64_t saved_size, const sg_lstm_gradients *gradients,
                                  sg_context *context);

/* ---- Scanning and comparing tensors ---------------------------------------------------------- */

typedef struct sg_summary {
    size_t struct_size;
    int64_t count;
    int64_t nans;
    int64_t infinities;
    int64_t zeros;  /* a subnormal value is no zero */
    double largest; /* the largest finite magnitude */
    double norm;    /* the L2 norm of the finite values, to about six digits */

    /* Of tensor - other, and 0 without `other`. A NaN equals a NaN, and an infinity itself. Beside
     * any other value they make both errors infinite. */
    int64_t different;
    double largest_error;
    double error_norm;
} sg_summary;

static inline sg_summary sg_summary_default(void) {
    sg_summary summary;
    memset(&summary, 0, sizeof summary);
    summary.struct_size = sizeof summary;
    return summary;
}

/* Reads a tensor of any float dtype once, and needs no workspace. `other` is NULL, or has the same
 * shape and any float dtype and strides. */
SG_API sg_status sg_scan(const sg_tensor *tensor, const sg_tensor *other, sg_summary *summary,
                         sg_context *context);

/* ---- This machine ---------------------------------------------------------------------------- */

typedef struct sg_info {
    size_t struct_size;
    const char *isa; /* the kernel set that a call with this context would use */
    int32_t threads; /* the most threads that it would use */
    int32_t openmp;  /* 0 if the library was built without OpenMP, and so uses one thread */
} sg_info;

static inline sg_info sg_info_default(void) {
    sg_info info;
    memset(&info, 0, sizeof info);
    info.struct_size = sizeof info;
    return info;
}

SG_API sg_status sg_get_info(sg_info *info, sg_context *context);

/* The kernel sets that this CPU can run, best first. NULL past the last. */
SG_API const char *sg_available_isa(int32_t index);

/* Times a bare loop of the multiply-add instruction that products of `dtype` use, for about
 * `seconds` on every thread. This is the ceiling for a benchmark, in operations a second. */
SG_API sg_status sg_measure_peak(sg_dtype dtype, double seconds, double *flops,
                                 sg_context *context);

#ifdef __cplusplus
}
#endif

#endif
