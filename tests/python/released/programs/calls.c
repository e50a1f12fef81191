/* Calls every function of the suregrad.h beside it, and prints the results. A fence follows each
 * struct and each saved state: a library that reads it finds nonsense, and one that writes it is
 * caught. */
#include <stdio.h>
#include <stdlib.h>

#include "suregrad.h"

enum { TOKENS = 6, HIDDEN = 3, VOCAB = 8, UNITS = 2, FENCE = 1024, MOST_FENCES = 32 };

static float input[TOKENS * HIDDEN], weight[VOCAB * HIDDEN], logits[TOKENS * VOCAB], bias[VOCAB];
static float d_input[TOKENS * HIDDEN], d_weight[VOCAB * HIDDEN], d_bias[VOCAB];
static const int64_t labels[TOKENS] = {1, 7, -100, 0, 3, 3};
static const double factors[TOKENS] = {1, 0.5, 2, -1, 0.25, 3};
static const unsigned char *fences[MOST_FENCES];
static int fence_count;
static sg_context *context;

static void *fenced(const void *value, size_t size) {
    unsigned char *memory = malloc(size + FENCE);
    if (memory == NULL || fence_count == MOST_FENCES) {
        abort();
    }
    memset(memory, 0xA5, size + FENCE);
    fences[fence_count++] = memory + size;
    return value != NULL ? memcpy(memory, value, size) : memory;
}

#define NEW(type) fenced((type[]){type##_default()}, sizeof(type))
#define COUNT(array) (int)(sizeof(array) / sizeof(array)[0])
#define SHOW(array)                                                                                \
    for (int at = 0; at < COUNT(array); at++) {                                                    \
        printf("%s %.6f%s", at ? "" : #array, (double)(array)[at],                                 \
               at + 1 < COUNT(array) ? "" : "\n");                                                 \
    }
#define CALL(function, ...) printf("%s %d\n", #function, (int)function(__VA_ARGS__, context))

static void fill(float *values, int count) {
    for (int at = 0; at < count; at++) {
        values[at] = (float)((at * 37 + count) % 23 - 11) / 8;
    }
}

static void show_gradients(void) {
    SHOW(d_input)
    SHOW(d_weight)
    SHOW(d_bias)
}

static int never(void *data) {
    return data == NULL;
}

static void statistics(const sg_problem *problem, const sg_gradients *gradients) {
    double nll[TOKENS], smooth[TOKENS], logsumexp[TOKENS], entropy[TOKENS];
    int64_t argmax[TOKENS];
    sg_token_stats *stats = NEW(sg_token_stats);
    *stats = (sg_token_stats){sizeof *stats, nll, smooth, logsumexp, entropy, argmax};
    sg_coefficients *coefficients = NEW(sg_coefficients);
    coefficients->nll = coefficients->entropy = coefficients->logsumexp_squared = factors;
    void *saved = fenced(NULL, SG_SAVED_LEAST(TOKENS));
    CALL(sg_forward, problem, stats, saved, SG_SAVED_LEAST(TOKENS));
    SHOW(nll)
    SHOW(smooth)
    SHOW(logsumexp)
    SHOW(entropy)
    SHOW(argmax)
    for (int repeat = 0; repeat < 2; repeat++) {
        CALL(sg_backward, problem, saved, SG_SAVED_LEAST(TOKENS), coefficients, gradients);
    }
    show_gradients();
    *coefficients = sg_coefficients_default();
    coefficients->smooth = coefficients->logsumexp = factors;
    CALL(sg_forward_backward, problem, stats, coefficients, gradients);
    show_gradients();
}

static void losses(void) {
    static const float classes[VOCAB] = {1, 2, 0.5F, 1, 3, 1, 0.25F, 2};
    static const float tokens[TOKENS] = {1, 2, 3, 0.5F, 1, 2};
    sg_problem *problem = NEW(sg_problem);
    problem->input = sg_matrix(input, SG_FLOAT32, TOKENS, HIDDEN);
    problem->weight = sg_matrix(weight, SG_FLOAT32, VOCAB, HIDDEN);
    problem->bias = sg_vector(bias, SG_FLOAT32, VOCAB);
    problem->target = sg_vector(labels, SG_INT64, TOKENS);
    problem->class_weight = sg_vector(classes, SG_FLOAT32, VOCAB);
    problem->shift = 1;
    problem->logit_scale = 0.5;
    problem->softcap = 4;
    sg_gradients *gradients = NEW(sg_gradients);
    gradients->input = sg_matrix(d_input, SG_FLOAT32, TOKENS, HIDDEN);
    gradients->weight = sg_matrix(d_weight, SG_FLOAT32, VOCAB, HIDDEN);
    gradients->bias = sg_vector(d_bias, SG_FLOAT32, VOCAB);
    sg_loss *loss = NEW(sg_loss);
    loss->label_smoothing = 0.1;
    loss->z_loss = 0.01;
    loss->upstream = 2;
    loss->token_weight = sg_vector(tokens, SG_FLOAT32, TOKENS);

    context->dry_run = 1;
    CALL(sg_linear_cross_entropy, problem, loss, gradients);
    context->dry_run = 0;
    context->workspace_size = context->workspace_needed;
    context->workspace = fenced(NULL, (size_t)context->workspace_size);
    CALL(sg_linear_cross_entropy, problem, loss, gradients);
    context->workspace = NULL;
    context->workspace_size = 0;
    printf("loss %.6f %.6f %d\n", loss->value, loss->denominator, (int)loss->live_tokens);
    show_gradients();
    statistics(problem, gradients);

    context->memory_budget = 1;
    CALL(sg_linear_cross_entropy, problem, loss, gradients);
    context->memory_budget = SG_DEFAULT_MEMORY_BUDGET;
    problem->ignore_index = -1;
    CALL(sg_linear_cross_entropy, problem, loss, NULL);

    float d_logits[TOKENS * VOCAB];
    double token_loss[TOKENS];
    *problem = sg_problem_default();
    problem->input = sg_matrix(logits, SG_FLOAT32, TOKENS, VOCAB);
    problem->target = sg_vector(labels, SG_INT64, TOKENS);
    problem->round_to = SG_BFLOAT16;
    *gradients = sg_gradients_default();
    gradients->input = sg_matrix(d_logits, SG_FLOAT32, TOKENS, VOCAB);
    loss->reduction = SG_REDUCTION_NONE;
    loss->token_upstream = factors;
    loss->token_loss = token_loss;
    CALL(sg_cross_entropy, problem, loss, gradients);
    SHOW(token_loss)
    SHOW(d_logits)
}

static sg_tensor sequence(const float *data, int64_t width) {
    sg_tensor tensor = {(void *)data, SG_FLOAT32, 3, {3, 2, width}, {2 * width, width, 1}};
    return tensor;
}

static void recurrent(void) {
    float h[TOKENS * UNITS], c[TOKENS * UNITS], d_recurrent[UNITS * 4 * UNITS], d_h0[2 * UNITS];
    sg_lstm *lstm = NEW(sg_lstm);
    lstm->input = sequence(input, HIDDEN);
    lstm->kernel = sg_matrix(weight, SG_FLOAT32, HIDDEN, 4 * UNITS);
    lstm->recurrent_kernel = sg_matrix(logits, SG_FLOAT32, UNITS, 4 * UNITS);
    lstm->bias = sg_vector(bias, SG_FLOAT32, 4 * UNITS);
    lstm->h0 = lstm->c0 = sg_matrix(bias, SG_FLOAT32, 2, UNITS);
    sg_lstm_gradients *gradients = NEW(sg_lstm_gradients);
    gradients->input = sequence(d_input, HIDDEN);
    gradients->kernel = sg_matrix(d_weight, SG_FLOAT32, HIDDEN, 4 * UNITS);
    gradients->recurrent_kernel = sg_matrix(d_recurrent, SG_FLOAT32, UNITS, 4 * UNITS);
    gradients->bias = sg_vector(d_bias, SG_FLOAT32, 4 * UNITS);
    gradients->h0 = sg_matrix(d_h0, SG_FLOAT32, 2, UNITS);
    const sg_tensor all_h = sequence(h, UNITS), all_c = sequence(c, UNITS);
    const int64_t size = SG_LSTM_SAVED(3, 2, UNITS);
    void *saved = fenced(NULL, (size_t)size);
    CALL(sg_lstm_forward, lstm, &all_h, &all_c, saved, size);
    CALL(sg_lstm_backward, lstm, &all_h, NULL, saved, size, gradients);
    SHOW(h)
    SHOW(c)
    SHOW(d_recurrent)
    SHOW(d_h0)
    show_gradients();
}

static void machine(void) {
    const sg_tensor tensor = sg_vector(logits, SG_FLOAT32, VOCAB);
    const sg_tensor other = sg_vector(bias, SG_FLOAT32, VOCAB);
    sg_summary *summary = NEW(sg_summary);
    CALL(sg_scan, &tensor, &other, summary);
    printf("summary %d %d %.5f %.5f %d %.5f %.5f\n", (int)summary->count, (int)summary->zeros,
           summary->largest, summary->norm, (int)summary->different, summary->largest_error,
           summary->error_norm);
    sg_info *info = NEW(sg_info);
    double flops = 0;
    CALL(sg_get_info, info);
    CALL(sg_measure_peak, SG_FLOAT32, 0.001, &flops);
    printf("machine %d %d %d %d\n", info->isa != NULL && sg_available_isa(0) != NULL, flops > 0,
           *sg_version() != 0, *sg_status_string(SG_ERROR_CANCELLED) != 0);
    context->isa = "none";
    CALL(sg_get_info, info);
}

int main(void) {
    fill(input, COUNT(input));
    fill(weight, COUNT(weight));
    fill(logits, COUNT(logits));
    fill(bias, COUNT(bias));
    context = NEW(sg_context);
    context->cancel = never;
    context->cancel_data = context;
    losses();
    recurrent();
    context->backend = SG_BACKEND_REFERENCE;
    recurrent();
    machine();
    int broken = 0;
    for (int at = 0; at < fence_count * FENCE; at++) {
        broken |= fences[at / FENCE][at % FENCE] != 0xA5;
    }
    return broken;
}
