/* sg_attention_forward and sg_attention_backward. */
#include <math.h>
#include <stdlib.h>

#include "buffers.h"
#include "cases.h"
#include "choices.h"
#include "corrupt.h"
#include "layers.h"

typedef struct arguments {
    sg_attention attention;
    sg_tensor output;
    sg_tensor statistics;
    sg_tensor upstream;
    sg_attention_gradients gradients;
} arguments;

static sg_status forward(void *data, sg_context *context) {
    const arguments *given = data;
    return sg_attention_forward(&given->attention, &given->output, &given->statistics, context);
}

static sg_status backward(void *data, sg_context *context) {
    const arguments *given = data;
    return sg_attention_backward(&given->attention, &given->output, &given->statistics,
                                 &given->upstream, &given->gradients, context);
}

static void corrupt_option(void *data) {
    arguments *given = data;
    if (one_in(2)) {
        given->attention.scale = ONE_OF(double, choose_non_finite(), 1e39);
    } else {
        given->statistics.dtype = ONE_OF(int32_t, SG_BFLOAT16, SG_FLOAT16, SG_NONE);
    }
}

/* It hides keys at random, or all that are far from the query, which hides whole tiles and rows. */
static sg_tensor choose_mask(sg_dtype dtype, shape size) {
    const sg_tensor mask = random_tensor(dtype, size, -1.0, 1.0);
    const double hidden = ONE_OF(double, 0.0, 0.0, 0.3, 0.95, 1.0);
    const int64_t window = ONE_OF(int64_t, INT64_MAX, INT64_MAX, 3, 70);
    const int64_t keys = size.sizes[3];
    for (int64_t head = 0, at = 0; head < size.sizes[0] * size.sizes[1]; head++) {
        for (int64_t pair = 0; pair < size.sizes[2] * keys; pair++, at++) {
            if (random_fraction() < hidden || llabs(pair / keys - pair % keys) > window) {
                set_element(&mask, at, -INFINITY);
            }
        }
    }
    return mask;
}

static sg_attention choose_attention(sg_dtype dtype) {
    int64_t sizes[3];
    choose_sizes(sizes, 3, one_in(20) ? 1 << 17 : 1 << (8 + choose(6)));
    const int64_t batch = one_in(40) ? 0 : 1 + choose(2);
    const int64_t key_heads = 1 + choose(2);
    const int64_t heads = key_heads * ONE_OF(int64_t, 1, 1, 2, 3);
    const int64_t queries = one_in(40) ? 0 : sizes[0];
    const shape keys = {4, {batch, key_heads, sizes[1], sizes[2]}};
    sg_attention attention = sg_attention_default();
    attention.query = random_tensor(dtype, (shape){4, {batch, heads, queries, sizes[2]}}, -1, 1);
    attention.key = random_tensor(mostly(dtype), keys, -1.0, 1.0);
    attention.value = random_tensor(mostly(dtype), keys, -1.0, 1.0);
    attention.mask =
        one_in(2) ? absent_tensor()
                  : choose_mask(mostly(dtype), (shape){4, {batch, heads, queries, sizes[1]}});
    /* Scores stay within 8, even where the terms of a dot product are all equal. */
    attention.scale = ONE_OF(double, 8.0, 8.0, 1.0, -4.0, 0.0) / (double)sizes[2];
    attention.causal = ONE_OF(int64_t, 0, 0, 1, INT64_MIN);
    return attention;
}

/* Backward takes what a native forward wrote, so its precision is that of the output's dtype. */
static void check_backward(layer self, arguments *given, int inputs) {
    const sg_attention *in = &given->attention;
    sg_attention_gradients *out = &given->gradients;
    expect_success((call){forward, given, inputs}, SG_BACKEND_NATIVE);
    given->upstream = random_tensor(mostly(in->query.dtype), shape_of(&in->query), -1.0, 1.0);
    const int saved = buffer_count();
    out->query = new_output(&in->query, !one_in(4), one_in(3));
    out->key = new_output(&in->key, !one_in(4), one_in(3));
    out->value = new_output(&in->value, !one_in(4), one_in(3));
    const double of_query = fabs(in->scale) * (double)in->query.shape[3];
    /* A key takes the terms of as many queries as put their weight on it. */
    const double queries = (double)(in->query.shape[2] * in->query.shape[1]);
    const double share = queries / sqrt((double)in->key.shape[2]);
    self.function = backward;
    self.inputs[4] = &given->output;
    self.inputs[5] = &given->statistics;
    self.inputs[6] = &given->upstream;
    self.outputs[0] = (layer_output){"gradients.query", &out->query, of_query};
    self.outputs[1] = (layer_output){"gradients.key", &out->key, of_query * share};
    self.outputs[2] = (layer_output){"gradients.value", &out->value, share / 8};
    self.precision = given->output.dtype;
    check_layer(&self, saved);
}

void fuzz_attention(void) {
    const sg_dtype dtype = choose_dtype();
    arguments given = {.attention = choose_attention(dtype),
                       .gradients = sg_attention_gradients_default()};
    sg_attention *in = &given.attention;
    const int inputs = buffer_count();
    shape size = shape_of(&in->query);
    given.output = new_tensor(one_in(2) ? SG_FLOAT32 : dtype, size, false);
    size.sizes[3] = 2;
    given.statistics = new_tensor(SG_FLOAT32, size, false);
    const layer self = {
        .function = forward,
        .arguments = &given,
        .struct_size = &in->struct_size,
        .inputs = {&in->query, &in->key, &in->value, &in->mask},
        .outputs = {{"output", &given.output, 0.25}, {"statistics", &given.statistics, 1.0}},
        .precision = SG_FLOAT32,
        .corrupt_option = corrupt_option};
    if (one_in(2)) {
        check_layer(&self, inputs);
    } else {
        check_backward(self, &given, inputs);
    }
}
