/* The LSTM's kernels against the float64 reference, and its interface. */
#include "support.h"

typedef struct sizes {
    int64_t time;
    int64_t batch;
    int64_t inputs;
    int64_t hidden;
} sizes;

typedef struct results {
    sg_tensor h;
    sg_tensor c;
    sg_lstm_gradients gradients;
} results;

/* A matrix of time * batch rows as [time, batch, columns], with the batch first in memory. */
static sg_tensor as_sequence(sg_tensor matrix, sizes size) {
    const int64_t columns = matrix.shape[1];
    return (sg_tensor){matrix.data,
                       matrix.dtype,
                       3,
                       {size.time, size.batch, columns},
                       {columns, size.time * columns, 1}};
}

static sg_tensor random_sequence(sg_dtype dtype, sizes size, int64_t columns) {
    return as_sequence(random_tensor(dtype, size.time * size.batch, columns, 0.7), size);
}

static sg_lstm random_lstm(sg_dtype dtype, sizes size, bool extras) {
    sg_lstm lstm = sg_lstm_default();
    lstm.input = random_sequence(dtype, size, size.inputs);
    lstm.kernel = random_tensor(dtype, size.inputs, 4 * size.hidden, 0.1);
    lstm.recurrent_kernel = random_tensor(dtype, size.hidden, 4 * size.hidden, 0.1);
    lstm.bias = random_tensor(dtype, 0, 4 * size.hidden, 0.5);
    if (extras) {
        lstm.h0 = random_tensor(dtype, size.batch, size.hidden, 0.5);
        lstm.c0 = random_tensor(dtype, size.batch, size.hidden, 1.0);
        lstm.update = random_sequence(SG_FLOAT32, size, size.hidden);
    }
    return lstm;
}

static results new_results(sizes size) {
    const int64_t tokens = size.time * size.batch;
    results made = {.gradients = sg_lstm_gradients_default()};
    made.h = as_sequence(new_tensor(SG_FLOAT32, tokens, size.hidden), size);
    made.c = as_sequence(new_tensor(SG_FLOAT32, tokens, size.hidden), size);
    made.gradients.input = as_sequence(new_tensor(SG_FLOAT32, tokens, size.inputs), size);
    made.gradients.kernel = new_tensor(SG_FLOAT32, size.inputs, 4 * size.hidden);
    made.gradients.recurrent_kernel = new_tensor(SG_FLOAT32, size.hidden, 4 * size.hidden);
    made.gradients.bias = new_tensor(SG_FLOAT32, 0, 4 * size.hidden);
    made.gradients.h0 = new_tensor(SG_FLOAT32, size.batch, size.hidden);
    made.gradients.c0 = new_tensor(SG_FLOAT32, size.batch, size.hidden);
    return made;
}

/* In a workspace of exactly the size that a dry run asks for. */
static results run(const sg_lstm *lstm, sizes size, const sg_tensor upstream[2],
                   sg_context context) {
    const results made = new_results(size);
    const int64_t bytes = SG_LSTM_SAVED(size.time, size.batch, size.hidden);
    void *saved = new_buffer(bytes);
    for (int turn = 0; turn < 4; turn++) {
        context.dry_run = turn % 2 == 0;
        context.workspace_size = context.workspace_needed;
        context.workspace = context.dry_run ? NULL : new_buffer(context.workspace_size);
        const sg_status status =
            turn < 2 ? sg_lstm_forward(lstm, &made.h, &made.c, saved, bytes, &context)
                     : sg_lstm_backward(lstm, &upstream[0], &upstream[1], saved, bytes,
                                        &made.gradients, &context);
        assert_int_equal(status, SG_OK);
    }
    return made;
}

static void assert_results_close(const results *a, const results *b, double tolerance) {
    assert_tensors_close(&a->h, &b->h, tolerance);
    assert_tensors_close(&a->c, &b->c, tolerance);
    assert_tensors_close(&a->gradients.input, &b->gradients.input, tolerance);
    assert_tensors_close(&a->gradients.kernel, &b->gradients.kernel, tolerance);
    assert_tensors_close(&a->gradients.recurrent_kernel, &b->gradients.recurrent_kernel, tolerance);
    assert_tensors_close(&a->gradients.bias, &b->gradients.bias, tolerance);
    assert_tensors_close(&a->gradients.h0, &b->gradients.h0, tolerance);
    assert_tensors_close(&a->gradients.c0, &b->gradients.c0, tolerance);
}

static void compare(sg_dtype dtype) {
    static const sizes SIZES[] = {{2, 1, 1, 1},  {3, 2, 15, 17}, {2, 7, 65, 63}, {5, 4, 3, 65},
                                  {4, 97, 5, 3}, {2, 1, 515, 2}, {520, 1, 2, 3}, {2, 13, 16, 128}};
    for (int index = 0; index < COUNT(SIZES); index++) {
        const sizes size = SIZES[index];
        const sg_lstm lstm = random_lstm(dtype, size, index % 2 == 1);
        const sg_tensor upstream[2] = {random_sequence(dtype, size, size.hidden),
                                       index % 3 ? random_sequence(dtype, size, size.hidden)
                                                 : (sg_tensor){0}};
        sg_context context = test_context();
        context.threads = 3;
        const results found = run(&lstm, size, upstream, context);
        context.threads = 1;
        const results alone = run(&lstm, size, upstream, context);
        context.backend = SG_BACKEND_REFERENCE;
        const results exact = run(&lstm, size, upstream, context);
        assert_results_close(&found, &alone, 0.0);
        assert_results_close(&found, &exact, dtype == SG_BFLOAT16 ? 1e-2 : 1e-5);
    }
}

static void float32_matches_the_reference(void **state) {
    (void)state;
    compare(SG_FLOAT32);
}

static void bfloat16_matches_the_reference(void **state) {
    (void)state;
    compare(SG_BFLOAT16);
}

static void bad_arguments_leave_the_outputs_untouched(void **state) {
    (void)state;
    const sizes size = {3, 2, 4, 5};
    const sg_lstm good = random_lstm(SG_FLOAT32, size, true);
    const results out = new_results(size);
    const int64_t bytes = SG_LSTM_SAVED(size.time, size.batch, size.hidden);
    void *saved = new_buffer(bytes);
    sg_context context = test_context();
    sg_lstm bad = good;
    bad.bias.shape[0]--;
    assert_int_equal(sg_lstm_forward(&bad, &out.h, NULL, NULL, 0, &context), SG_ERROR_VALUE);
    assert_non_null(strstr(context.message, "lstm.bias"));
    bad = good;
    bad.h0.dtype = SG_BFLOAT16;
    assert_int_equal(sg_lstm_forward(&bad, &out.h, NULL, NULL, 0, &context), SG_ERROR_DTYPE);
    bad = good;
    bad.input.shape[0] = INT64_C(1) << 55;
    bad.input.strides[0] = 0;
    assert_int_equal(sg_lstm_forward(&bad, NULL, NULL, NULL, 0, &context), SG_ERROR_OVERFLOW);
    assert_int_equal(sg_lstm_forward(NULL, &out.h, NULL, NULL, 0, NULL), SG_ERROR_VALUE);
    assert_int_equal(sg_lstm_forward(&good, &out.h, NULL, saved, bytes - 1, NULL), SG_ERROR_VALUE);
    assert_int_equal(sg_lstm_backward(&good, NULL, NULL, saved, bytes, &out.gradients, NULL),
                     SG_ERROR_VALUE);
    assert_true(is_untouched(out.h.data, size.time * size.batch * size.hidden * 4));
    assert_true(is_untouched(out.gradients.bias.data, 4 * size.hidden * 4));
}

static sg_status plan(sizes size) {
    static const float ZERO = 0.0F;
    const int64_t gates = 4 * size.hidden;
    void *data = (void *)&ZERO;
    sg_lstm lstm = sg_lstm_default();
    lstm.input = (sg_tensor){data, SG_FLOAT32, 3, {size.time, size.batch, size.inputs}, {0}};
    lstm.kernel = (sg_tensor){data, SG_FLOAT32, 2, {size.inputs, gates}, {0}};
    lstm.recurrent_kernel = (sg_tensor){data, SG_FLOAT32, 2, {size.hidden, gates}, {0}};
    lstm.bias = (sg_tensor){data, SG_FLOAT32, 1, {gates}, {0}};
    sg_context context = test_context();
    context.dry_run = 1;
    return sg_lstm_forward(&lstm, NULL, NULL, NULL, 0, &context);
}

static void the_limits_on_sizes_are_exact(void **state) {
    (void)state;
    for (int64_t over = 0; over <= 1; over++) {
        const sg_status expected = over ? SG_ERROR_OVERFLOW : SG_OK;
        assert_int_equal(plan((sizes){SG_MAX_SIZE + over, 0, 1, 1}), expected);
        assert_int_equal(plan((sizes){0, SG_MAX_SIZE + over, 1, 1}), expected);
        assert_int_equal(plan((sizes){2, SG_MAX_SIZE / 2 + over, 1, 1}), expected);
        assert_int_equal(plan((sizes){1, 1, SG_MAX_LSTM_WIDTH + over, 1}), expected);
        assert_int_equal(plan((sizes){1, 1, 1, SG_MAX_LSTM_WIDTH + over}), expected);
    }
}

int main(void) {
    struct CMUnitTest tests[] = {
        cmocka_unit_test(float32_matches_the_reference),
        cmocka_unit_test(bfloat16_matches_the_reference),
        cmocka_unit_test(bad_arguments_leave_the_outputs_untouched),
        cmocka_unit_test(the_limits_on_sizes_are_exact),
    };
    return run_on_each_isa(tests, COUNT(tests));
}
