/* The layers' kernels against the float64 reference, on any number of threads, and their errors. */
#include <math.h>

#include "base/sizes.h"
#include "support.h"

enum { MOST_OUTPUTS = 5, CASES = 24 };

/* One call. It fills `outputs` with new tensors, and writes those. */
typedef sg_status (*layer_call)(const void *data, sg_tensor *outputs, sg_context *context);

static const sg_dtype DTYPES[] = {SG_FLOAT32, SG_BFLOAT16, SG_FLOAT16};

static void run(layer_call call, const void *data, sg_tensor *outputs, sg_context context) {
    context.dry_run = 1;
    assert_int_equal(call(data, outputs, &context), SG_OK);
    assert_true(is_untouched(outputs[0].data, tensor_bytes(&outputs[0])));
    context.dry_run = 0;
    context.workspace_size = context.workspace_needed;
    context.workspace = new_buffer(context.workspace_size);
    assert_int_equal(call(data, outputs, &context), SG_OK);
}

/* The outputs are float32, so even 16-bit inputs must give the reference's results. */
static void check(layer_call call, const void *data) {
    sg_tensor found[3][MOST_OUTPUTS] = {0};
    for (int turn = 0; turn < 3; turn++) {
        sg_context context = test_context();
        context.backend = turn == 0 ? SG_BACKEND_REFERENCE : SG_BACKEND_NATIVE;
        context.threads = turn == 2 ? 5 : 1;
        run(call, data, found[turn], context);
    }
    for (int index = 0; index < MOST_OUTPUTS && sg_present(&found[0][index]); index++) {
        assert_tensors_close(&found[1][index], &found[0][index], 2e-6);
        assert_memory_equal(found[1][index].data, found[2][index].data,
                            (size_t)tensor_bytes(&found[1][index]));
    }
}

static sg_tensor transposed(sg_tensor matrix) {
    return (sg_tensor){matrix.data,
                       matrix.dtype,
                       2,
                       {matrix.shape[1], matrix.shape[0]},
                       {matrix.strides[1], matrix.strides[0]}};
}

/* Row-major, column-major, or with gaps between its columns. */
static sg_tensor random_matrix(sg_dtype dtype, int64_t rows, int64_t columns, double deviation) {
    const int64_t layout = random_below(5);
    if (layout < 2 && columns > 0) {
        return transposed(
            random_tensor(dtype, columns, rows, deviation)); /* NOLINT(*swapped*, *suspicious*) */
    }
    sg_tensor matrix =
        random_tensor(dtype, sg_max(rows, 1), columns * (layout == 2 ? 2 : 1), deviation);
    matrix.shape[0] = rows;
    matrix.shape[1] = columns;
    matrix.strides[1] = layout == 2 ? 2 : 1;
    return matrix;
}

/* ---- Products -------------------------------------------------------------------------------- */

typedef struct product_case {
    sg_product product;
    sg_units units;
    int function; /* 0 to multiply, 1 for the activation, and 2 for its gradient */
} product_case;

static sg_status call_product(const void *data, sg_tensor *outputs, sg_context *context) {
    const product_case *given = data;
    sg_units units = given->units;
    const int count = given->function == 2 ? 2 + sg_present(&units.gate) : 1 + given->function;
    for (int index = 0; index < count; index++) {
        outputs[index] = new_tensor(SG_FLOAT32, units.up.shape[0], units.up.shape[1]);
    }
    units.hidden = outputs[1];
    if (given->function == 2) {
        return sg_activation_backward(&given->product, &units, &outputs[2], &outputs[0], context);
    }
    units.up = outputs[0];
    return given->function == 1 ? sg_activation_forward(&given->product, &units, context)
                                : sg_multiply(&given->product, &outputs[0], context);
}

static void test_products(void **state) {
    (void)state;
    for (int index = 0; index < 3 * CASES; index++) {
        const sg_dtype dtype = DTYPES[random_below(3)];
        const int64_t rows = 1 + random_below(index % 5 == 0 ? 210 : 20);
        const int64_t columns = 8 + random_below(index % 7 == 0 ? 290 : 30);
        product_case made = {sg_product_default(), sg_units_default(), index % 3};
        const int64_t terms = 1 + random_below(SG_MAX_TERMS);
        for (int term = 0; term < terms; term++) {
            const int64_t depth =
                (term == 0) + random_below(term == 0 && index % 4 == 1 ? 700 : 12);
            const sg_dtype own = term == 1 ? SG_FLOAT32 : dtype;
            made.product.left[term] = random_matrix(own, rows, depth, 1.0);
            made.product.right[term] =
                random_matrix(own, depth, columns, 2 / sqrt(1.0 + (double)depth));
        }
        if (random_below(2)) {
            made.product.bias = random_tensor(dtype, 0, columns, 1.0);
            made.product.scale = -0.75;
        }
        made.product.round_to = random_below(4) == 0 ? DTYPES[1 + random_below(2)] : SG_NONE;
        made.units.activation = SG_RELU + index / 3 % 6;
        made.units.up = random_matrix(dtype, rows, columns, 3.0);
        if (index / 18 % 2) {
            made.units.gate = random_matrix(dtype, rows, columns, 3.0);
        }
        check(call_product, &made);
    }
}

/* Operands too large to be packed at once. */
static void test_a_product_in_several_blocks(void **state) {
    (void)state;
    enum { ROWS = 3, DEPTH = 2100, COLUMNS = 140 };
    product_case made = {sg_product_default(), sg_units_default(), 0};
    made.product.left[0] = random_tensor(SG_FLOAT32, ROWS, DEPTH, 1.0);
    made.product.right[0] = transposed(random_tensor(SG_FLOAT32, COLUMNS, DEPTH, 1.0));
    made.product.bias = random_tensor(SG_FLOAT32, 0, COLUMNS, 9.0);
    made.units.up = new_tensor(SG_FLOAT32, ROWS, COLUMNS);
    check(call_product, &made);
}

/* ---- Norms, rotary embeddings and attention -------------------------------------------------- */

typedef struct norm_case {
    sg_norm norm;
    sg_tensor upstream;
} norm_case;

static sg_status call_norm(const void *data, sg_tensor *outputs, sg_context *context) {
    const norm_case *given = data;
    const int64_t *shape = given->upstream.shape;
    sg_gradients gradients = sg_gradients_default();
    outputs[0] = new_tensor(SG_FLOAT32, shape[0], shape[1]);
    outputs[1] = gradients.input = new_tensor(SG_FLOAT32, shape[0], shape[1]);
    outputs[2] = gradients.bias = new_tensor(SG_FLOAT32, 0, shape[1]);
    if (sg_present(&given->norm.weight)) {
        outputs[3] = gradients.weight = new_tensor(SG_FLOAT32, 0, shape[1]);
    }
    SG_TRY(sg_norm_forward(&given->norm, &outputs[0], context));
    return sg_norm_backward(&given->norm, &given->upstream, &gradients, context);
}

static void test_norms(void **state) {
    (void)state;
    for (int index = 0; index < CASES; index++) {
        const sg_dtype dtype = DTYPES[index % 3];
        const int64_t rows = 1 + random_below(50);
        const int64_t width = 3 + random_below(index % 5 == 0 ? 700 : 40);
        norm_case made = {sg_norm_default(), random_matrix(dtype, rows, width, 1.0)};
        made.norm.input = random_matrix(dtype, rows, width, index % 4 == 0 ? 0.003 : 2.0);
        made.norm.centred = index % 2;
        made.norm.weight_offset = (double)random_below(2);
        if (index % 8 > 1) {
            made.norm.weight = random_tensor(dtype, 0, width, 1.0);
        }
        if (index % 8 > 4) {
            made.norm.bias = random_tensor(SG_FLOAT32, 0, width, 1.0);
        }
        check(call_norm, &made);
    }
}

/* A matrix of batch * time * heads rows as [batch, heads, time, columns]. */
static sg_tensor as_heads(sg_tensor matrix, const int64_t *shape) {
    const int64_t *strides = matrix.strides;
    return (sg_tensor){
        matrix.data,
        matrix.dtype,
        4,
        {shape[0], shape[1], shape[2], matrix.shape[1]},
        {shape[1] * shape[2] * strides[0], strides[0], shape[1] * strides[0], strides[1]}};
}

static sg_tensor random_heads(sg_dtype dtype, const int64_t *shape, int64_t columns) {
    return as_heads(random_matrix(dtype, shape[0] * shape[1] * shape[2], columns, 1.0), shape);
}

static sg_tensor new_heads(const int64_t *shape, int64_t columns) {
    return as_heads(new_tensor(SG_FLOAT32, shape[0] * shape[1] * shape[2], columns), shape);
}

static sg_status call_rotate(const void *data, sg_tensor *outputs, sg_context *context) {
    const sg_rotary *rotary = data;
    outputs[0] = new_heads(rotary->input.shape, rotary->input.shape[3]);
    return sg_rotate(rotary, &outputs[0], context);
}

static void test_rotary_embeddings(void **state) {
    (void)state;
    for (int index = 0; index < CASES; index++) {
        const int64_t shape[] = {1 + random_below(2), 1 + random_below(4), 1 + random_below(70)};
        const int64_t rotated = 2 + 2 * random_below(20);
        sg_rotary rotary = sg_rotary_default();
        rotary.input = random_heads(DTYPES[index % 3], shape, rotated + random_below(2) * 7);
        rotary.cos = random_heads(DTYPES[index % 2], shape, rotated);
        rotary.sin = random_heads(SG_FLOAT32, shape, rotated);
        rotary.cos.strides[1] = 0;
        rotary.interleaved = index % 2;
        rotary.transposed = index / 2 % 2;
        check(call_rotate, &rotary);
    }
}

typedef struct attention_case {
    sg_attention attention;
    sg_tensor upstream;
} attention_case;

static sg_status call_attention(const void *data, sg_tensor *outputs, sg_context *context) {
    const attention_case *given = data;
    const sg_attention *in = &given->attention;
    const int64_t width = in->query.shape[3];
    const sg_tensor statistics = new_heads(in->query.shape, 2);
    sg_attention_gradients gradients = sg_attention_gradients_default();
    outputs[0] = new_heads(in->query.shape, width);
    outputs[1] = gradients.query = new_heads(in->query.shape, width);
    outputs[2] = gradients.key = new_heads(in->key.shape, width);
    outputs[3] = gradients.value = new_heads(in->key.shape, width);
    SG_TRY(sg_attention_forward(in, &outputs[0], &statistics, context));
    return sg_attention_backward(in, &outputs[0], &statistics, &given->upstream, &gradients,
                                 context);
}

/* It hides some tiles, and all keys from the first query. */
static sg_tensor random_mask(const int64_t *shape, int64_t keys) {
    sg_tensor mask = random_tensor(SG_FLOAT32, shape[2], keys, 1.0);
    for (int64_t at = 0; at < shape[2] * keys; at++) {
        if (at < keys || (keys > 96 && at % keys < 96) || random_below(9) == 0) {
            sg_write_float(&mask, at, -INFINITY);
        }
    }
    return (sg_tensor){
        mask.data, SG_FLOAT32, 4, {shape[0], shape[1], shape[2], keys}, {0, 0, keys, 1}};
}

static void test_attention(void **state) {
    (void)state;
    for (int index = 0; index < CASES / 2; index++) {
        const sg_dtype dtype = DTYPES[index % 3];
        const bool is_long = index < 4;
        const int64_t keys[] = {is_long ? 1 : 2, is_long ? 1 : 2,
                                (is_long ? 105 : 6) + random_below(9)};
        const int64_t queries[] = {keys[0], keys[1] * (1 + index / 2 % 2),
                                   (is_long ? 99 : 5) + random_below(20)};
        const int64_t width = 2 + random_below(is_long ? 4 : 80);
        attention_case made = {sg_attention_default(), random_heads(dtype, queries, width)};
        made.attention.query = random_heads(dtype, queries, width);
        made.attention.key = random_heads(dtype, keys, width);
        made.attention.value = random_heads(dtype, keys, width);
        made.attention.scale = 1 / sqrt((double)width);
        made.attention.causal = index % 2;
        if (index % 3 == 0) {
            made.attention.mask = random_mask(queries, keys[2]);
        }
        check(call_attention, &made);
    }
}

static void test_errors(void **state) {
    (void)state;
    sg_context context = test_context();
    const sg_tensor result = new_tensor(SG_FLOAT32, 3, 5);
    sg_product product = sg_product_default();
    assert_int_equal(sg_multiply(&product, &result, &context), SG_ERROR_DTYPE);
    product.left[0] = random_tensor(SG_FLOAT32, 3, 4, 1.0);
    product.right[0] = random_tensor(SG_FLOAT32, 5, 5, 1.0);
    assert_int_equal(sg_multiply(&product, &result, &context), SG_ERROR_VALUE);
    product.right[0] = random_tensor(SG_FLOAT64, 4, 5, 1.0);
    assert_int_equal(sg_multiply(&product, &result, &context), SG_ERROR_DTYPE);
    product.right[0] = random_tensor(SG_FLOAT32, 4, 5, 1.0);
    assert_int_equal(sg_multiply(&product, NULL, &context), SG_ERROR_VALUE);
    sg_units units = sg_units_default();
    units.hidden = result;
    assert_int_equal(sg_activation_forward(&product, &units, &context), SG_ERROR_VALUE);
    product.left[2] = product.left[0];
    assert_int_equal(sg_multiply(&product, &result, &context), SG_ERROR_DTYPE);
    sg_norm norm = sg_norm_default();
    norm.input = random_tensor(SG_FLOAT32, 3, 5, 1.0);
    norm.epsilon = NAN;
    assert_int_equal(sg_norm_forward(&norm, &result, &context), SG_ERROR_VALUE);
    assert_int_equal(sg_rotate(NULL, &result, &context), SG_ERROR_VALUE);
    assert_int_equal(sg_attention_forward(NULL, &result, &result, &context), SG_ERROR_VALUE);
    assert_true(is_untouched(result.data, tensor_bytes(&result)));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_products),  cmocka_unit_test(test_a_product_in_several_blocks),
        cmocka_unit_test(test_norms),     cmocka_unit_test(test_rotary_embeddings),
        cmocka_unit_test(test_attention), cmocka_unit_test(test_errors),
    };
    return run_on_each_isa(tests, COUNT(tests));
}
