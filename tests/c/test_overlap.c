/* Outputs that overlap are refused, and views that only interleave are not. */
#include "support.h"

enum { TOKENS = 10, HIDDEN = 4, VOCAB = 7, ARENA = 2048 };

/* Up to four short dimensions with any strides, somewhere near the middle of the arena. */
static sg_buffer random_buffer(char *arena) {
    sg_buffer buffer = {.element_bytes = 2 << random_below(3)};
    sg_tensor *layout = &buffer.layout;
    layout->data = arena + ARENA / 2 + (random_below(17) - 8) * buffer.element_bytes;
    layout->ndim = (int32_t)random_below(5);
    for (int dim = 0; dim < layout->ndim; dim++) {
        layout->shape[dim] = random_below(20) == 0 ? 0 : 1 + random_below(3);
        layout->strides[dim] = random_below(27) - 13;
    }
    return buffer;
}

/* Sets a bit in each of its bytes. */
static void mark(const sg_buffer *buffer, unsigned char bit) {
    const sg_tensor *layout = &buffer->layout;
    for (int64_t position = 0; position < sg_count(layout, layout->ndim); position++) {
        const int64_t offset = sg_offset(layout, layout->ndim, position) * buffer->element_bytes;
        for (int64_t byte = 0; byte < buffer->element_bytes; byte++) {
            ((unsigned char *)layout->data)[offset + byte] |= bit;
        }
    }
}

static void the_search_agrees_with_marking_every_byte(void **state) {
    (void)state;
    char *arena = new_buffer(ARENA);
    int shared = 0;
    for (int trial = 0; trial < 20000; trial++) {
        const sg_buffer first = random_buffer(arena);
        const sg_buffer second = random_buffer(arena);
        memset(arena, 0, ARENA);
        mark(&first, 1);
        mark(&second, 2);
        const bool expected = memchr(arena, 3, ARENA) != NULL;
        assert_int_equal(sg_share_memory(&first, &second), expected);
        shared += expected;
    }
    assert_in_range(shared, 2000, 18000);
}

static void the_largest_views_are_told_apart(void **state) {
    (void)state;
    static float start[8];
    const int64_t size = (int64_t)1 << 28;
    const sg_buffer even = {.layout = {start, 0, 2, {size, size}, {2 * size, 2}},
                            .element_bytes = 4};
    sg_buffer other = even;
    other.layout.data = start + 1;
    assert_false(sg_share_memory(&even, &other));
    other.layout.strides[1] = 3;
    assert_true(sg_share_memory(&even, &other));
}

static void assert_overlap(sg_status status, const sg_context *context, const char *words) {
    if (status != SG_ERROR_VALUE || strstr(context->message, words) == NULL) {
        fail_msg("expected \"%s\", but got %s: %s", words, sg_status_string(status),
                 context->message);
    }
}

typedef struct loss_call {
    sg_problem problem;
    sg_loss loss;
    sg_gradients gradients;
    sg_context context;
} loss_call;

static sg_status run_loss(loss_call *call) {
    return sg_linear_cross_entropy(&call->problem, &call->loss, &call->gradients, &call->context);
}

static loss_call new_loss_call(void) {
    loss_call call = {
        random_problem(SG_FLOAT32, TOKENS, HIDDEN, VOCAB), sg_loss_default(), {0}, test_context()};
    call.gradients = new_gradients(&call.problem, INPUT | WEIGHT | BIAS, SG_NONE);
    return call;
}

#define OVERLAP(change, words)                                                                     \
    (call = valid, call.change, assert_overlap(run_loss(&call), &call.context, words))

static void the_loss_names_what_overlaps(void **state) {
    (void)state;
    loss_call valid = new_loss_call();
    loss_call call;
    float *of_input = valid.gradients.input.data;
    valid.context.workspace_size = 16 << 20;
    for (; valid.context.backend <= SG_BACKEND_REFERENCE; valid.context.backend++) {
        OVERLAP(gradients.weight.data = of_input + 1, "gradients.weight overlaps gradients.input");
        OVERLAP(gradients.bias.data = sg_address(&valid.problem.weight, VOCAB * HIDDEN - VOCAB),
                "gradients.bias overlaps weight");
        OVERLAP(gradients.bias.data = valid.problem.target.data, "gradients.bias overlaps target");
        OVERLAP(loss.token_loss = valid.problem.input.data, "token_loss overlaps input");
        OVERLAP(context.workspace = of_input, "overlaps");
        assert_true(is_untouched(of_input, tensor_bytes(&valid.gradients.input)));
    }
}

static void gradients_may_be_columns_of_one_matrix(void **state) {
    (void)state;
    loss_call apart = new_loss_call();
    loss_call together = apart;
    float *matrix = new_buffer(sizeof(float) * TOKENS * (2 * HIDDEN + 1));
    sg_tensor *const columns[] = {&together.gradients.input, &together.gradients.weight,
                                  &together.gradients.bias};
    for (int index = 0; index < COUNT(columns); index++) {
        columns[index]->data = matrix + (index < 2 ? index : 2 * HIDDEN);
        columns[index]->strides[0] = 2 * HIDDEN + 1;
        columns[index]->strides[1] = 2;
    }
    assert_int_equal(run_loss(&apart), SG_OK);
    assert_int_equal(run_loss(&together), SG_OK);
    assert_tensors_close(columns[0], &apart.gradients.input, 0.0);
    assert_tensors_close(columns[1], &apart.gradients.weight, 0.0);
    assert_tensors_close(columns[2], &apart.gradients.bias, 0.0);
}

static void statistics_and_saved_state_are_buffers_too(void **state) {
    (void)state;
    const loss_call call = new_loss_call();
    const sg_problem *problem = &call.problem;
    sg_context context = test_context();
    const int64_t size = SG_SOFT_SAVED_LEAST(TOKENS);
    double *saved = new_buffer(size);
    sg_token_stats stats = sg_token_stats_default();
    stats.nll = saved + 9;
    assert_overlap(sg_forward(problem, &stats, saved, size, &context), &context, "token_stats.nll");
    stats.nll = NULL;
    assert_int_equal(sg_forward(problem, &stats, saved, size, &context), SG_OK);
    sg_coefficients given = sg_coefficients_default();
    sg_gradients gradients = call.gradients;
    gradients.bias.data = saved + 40;
    assert_overlap(sg_backward(problem, saved, size, &given, &gradients, &context), &context,
                   "gradients.bias overlaps saved");

    const sg_problem teacher = random_problem(SG_FLOAT32, TOKENS, HIDDEN, VOCAB);
    sg_soft_target target = sg_soft_target_default();
    target.teacher = &teacher;
    sg_soft_stats soft = sg_soft_stats_default();
    soft.loss = teacher.input.data;
    assert_overlap(sg_soft_forward(problem, &target, &soft, NULL, 0, &context), &context,
                   "soft_stats.loss overlaps the teacher's input");
}

static void no_layer_works_in_place(void **state) {
    (void)state;
    const sg_tensor square = random_tensor(SG_FLOAT32, 4, 4, 1.0);
    const sg_tensor heads = {square.data, SG_FLOAT32, 4, {1, 1, 8, 2}, {0, 0, 2, 1}};
    const sg_tensor steps = {square.data, SG_FLOAT32, 3, {4, 4, 1}, {4, 1, 1}};
    sg_product product = sg_product_default();
    product.left[0] = product.right[0] = square;
    sg_norm norm = sg_norm_default();
    norm.input = square;
    const sg_rotary rotary = {sizeof rotary, heads, heads, heads, 0, 0};
    sg_attention attention = sg_attention_default();
    attention.query = attention.key = attention.value = heads;
    sg_tensor fresh = heads;
    fresh.data = new_buffer(tensor_bytes(&heads));
    sg_lstm lstm = sg_lstm_default();
    lstm.input = steps;
    lstm.kernel = lstm.recurrent_kernel = random_tensor(SG_FLOAT32, 1, 4, 1.0);
    lstm.bias = random_tensor(SG_FLOAT32, 0, 4, 1.0);
    sg_context on = test_context();
    for (; on.backend <= SG_BACKEND_REFERENCE; on.backend++) {
        assert_overlap(sg_multiply(&product, &square, &on), &on, "result overlaps product.left");
        assert_overlap(sg_norm_forward(&norm, &square, &on), &on, "output overlaps norm.input");
        assert_overlap(sg_rotate(&rotary, &heads, &on), &on, "output overlaps rotary.input");
        assert_overlap(sg_attention_forward(&attention, &fresh, &fresh, &on), &on,
                       "statistics overlaps output");
        assert_overlap(sg_lstm_forward(&lstm, &steps, NULL, NULL, 0, &on), &on,
                       "h overlaps lstm.input");
    }
}

int main(void) {
    struct CMUnitTest tests[] = {
        cmocka_unit_test(the_search_agrees_with_marking_every_byte),
        cmocka_unit_test(the_largest_views_are_told_apart),
        cmocka_unit_test(the_loss_names_what_overlaps),
        cmocka_unit_test(gradients_may_be_columns_of_one_matrix),
        cmocka_unit_test(statistics_and_saved_state_are_buffers_too),
        cmocka_unit_test(no_layer_works_in_place),
    };
    return run_on_each_isa(tests, COUNT(tests));
}
