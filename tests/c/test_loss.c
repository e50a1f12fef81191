/* The native backend against the reference, and the reference against its own finite differences.
 */
#include <math.h>

#include "support.h"

typedef struct shape {
    int64_t tokens, hidden, vocab; /* hidden 0: the input holds logits */
} shape;

static const shape SHAPES[] = {
    {1, 9, 40},    {19, 3, 191},  {20, 16, 192}, {21, 65, 193}, {80, 7, 385}, {45, 193, 24},
    {41, 385, 30}, {42, 515, 17}, {241, 6, 50},  {485, 5, 200}, {2900, 2, 9}, {4700, 2, 7},
    {9, 4, 6400},  {1, 0, 15},    {7, 0, 2049},  {6, 0, 4100},  {5200, 0, 3},
};
static const sg_dtype DTYPES[] = {SG_FLOAT32, SG_BFLOAT16, SG_FLOAT16};

static double gradient_tolerance(int64_t dtype) {
    if (dtype == SG_FLOAT32) {
        return 2e-5;
    }
    return dtype == SG_BFLOAT16 ? 0.004 : 0.0006;
}

static sg_status cross_entropy(const sg_problem *problem, sg_loss *loss,
                               const sg_gradients *gradients, sg_context *context) {
    return sg_present(&problem->weight) ? sg_linear_cross_entropy(problem, loss, gradients, context)
                                        : sg_cross_entropy(problem, loss, gradients, context);
}

static sg_context reference_context(void) {
    sg_context context = sg_context_default();
    context.backend = SG_BACKEND_REFERENCE;
    return context;
}

static void assert_gradients_close(const sg_gradients *actual, const sg_gradients *expected,
                                   double tolerance) {
    assert_tensors_close(&actual->input, &expected->input, tolerance);
    assert_tensors_close(&actual->weight, &expected->weight, tolerance);
    assert_tensors_close(&actual->bias, &expected->bias, tolerance);
}

static sg_tensor positive_vector(sg_dtype dtype, int64_t size) {
    const sg_tensor vector = new_tensor(dtype, 0, size);
    for (int64_t index = 0; index < size; index++) {
        sg_write_float(&vector, index, 1.0 + 0.25 * random_normal());
    }
    return vector;
}

static void set_every_option(sg_problem *problem, sg_loss *loss, int64_t vocab, bool softcap) {
    const int64_t tokens = problem->target.shape[0];
    problem->class_weight = positive_vector(SG_FLOAT64, vocab);
    problem->logit_scale = 0.75;
    problem->softcap = softcap ? 5.0 : 0.0;
    problem->shift = tokens > 1;
    loss->label_smoothing = 0.1;
    loss->z_loss = 0.01;
    loss->token_weight = positive_vector(SG_FLOAT32, tokens);
}

/* With the default budget, then with a few times the least, then with the least. */
static void check_loss(const sg_problem *problem, sg_loss loss, int which) {
    sg_context reference = reference_context();
    sg_loss expected = loss;
    const sg_gradients wanted = new_gradients(problem, which, SG_FLOAT32);
    assert_int_equal(cross_entropy(problem, &expected, &wanted, &reference), SG_OK);
    sg_context context = test_context();
    for (int64_t times = 4; times > -3; times -= 3) {
        const sg_gradients gradients = new_gradients(problem, which, SG_NONE);
        assert_int_equal(cross_entropy(problem, &loss, &gradients, &context), SG_OK);
        assert_near(loss.value, expected.value, 2e-5 * fabs(expected.value));
        const int64_t precision = problem->round_to ? problem->round_to : problem->input.dtype;
        assert_gradients_close(&gradients, &wanted, gradient_tolerance(precision));
        context.memory_budget = times * context.least_budget;
    }
}

static void plain_losses_match_the_reference(void **state) {
    (void)state;
    for (int index = 0; index < COUNT(SHAPES) * COUNT(DTYPES); index++) {
        const shape size = SHAPES[index / COUNT(DTYPES)];
        sg_problem problem =
            random_problem(DTYPES[index % COUNT(DTYPES)], size.tokens, size.hidden, size.vocab);
        sg_loss loss = sg_loss_default();
        loss.upstream = 1024.0;
        check_loss(&problem, loss, INPUT | WEIGHT | BIAS);
        problem.softcap = index % 2 ? 8.0 : 0.0;
        check_loss(&problem, loss, INPUT);
    }
}

static void every_option_matches_the_reference(void **state) {
    (void)state;
    for (int index = 0; index < COUNT(SHAPES) * COUNT(DTYPES); index++) {
        const shape size = SHAPES[index / COUNT(DTYPES)];
        const sg_dtype dtype = DTYPES[index % COUNT(DTYPES)];
        const bool autocast = dtype != SG_FLOAT32 && index % 4 == 1;
        sg_problem problem =
            random_problem(autocast ? SG_FLOAT32 : dtype, size.tokens, size.hidden, size.vocab);
        problem.round_to = autocast ? dtype : SG_NONE;
        sg_loss loss = sg_loss_default();
        loss.reduction = SG_REDUCTION_SUM;
        loss.upstream = -8.0;
        set_every_option(&problem, &loss, size.vocab, index % 2);
        check_loss(&problem, loss, 1 + index % 7);
    }
}

/* Any weight that the padding behind it had would multiply its distance from the top. */
static void smoothing_counts_a_lone_last_entry_once(void **state) {
    (void)state;
    for (int64_t hidden = 0; hidden <= 1; hidden++) {
        const int64_t vocab = hidden > 0 ? 193 : 2049;
        const sg_problem problem = random_problem(SG_FLOAT32, 1, hidden, vocab);
        sg_write_float(hidden > 0 ? &problem.bias : &problem.input, vocab - 1, -1e4);
        sg_loss loss = sg_loss_default();
        loss.label_smoothing = 0.5;
        check_loss(&problem, loss, INPUT);
    }
}

static double *random_doubles(int64_t count) {
    return random_tensor(SG_FLOAT64, 0, count, 8.0).data;
}

static sg_token_stats new_stats(int64_t tokens, bool entropy) {
    sg_token_stats stats = sg_token_stats_default();
    stats.nll = new_buffer(tokens * 8);
    stats.smooth = new_buffer(tokens * 8);
    stats.logsumexp = new_buffer(tokens * 8);
    stats.entropy = entropy ? new_buffer(tokens * 8) : NULL;
    stats.argmax = new_buffer(tokens * 8);
    return stats;
}

static void assert_doubles_close(const double *actual, const double *expected, int64_t count) {
    const sg_tensor first = sg_vector(actual, actual != NULL ? SG_FLOAT64 : SG_NONE, count);
    const sg_tensor second = sg_vector(expected, expected != NULL ? SG_FLOAT64 : SG_NONE, count);
    assert_tensors_close(&first, &second, 2e-5);
}

static void check_forward_then_backward(const sg_problem *problem, bool entropy,
                                        int64_t kept_bytes) {
    const int64_t tokens = problem->target.shape[0];
    sg_coefficients coefficients = sg_coefficients_default();
    coefficients.nll = random_doubles(tokens);
    coefficients.logsumexp = random_doubles(tokens);
    coefficients.entropy = entropy ? random_doubles(tokens) : NULL;
    sg_context reference = reference_context();
    const sg_token_stats expected = new_stats(tokens, entropy);
    const sg_gradients wanted = new_gradients(problem, INPUT | WEIGHT | BIAS, SG_FLOAT32);
    assert_int_equal(sg_forward_backward(problem, &expected, &coefficients, &wanted, &reference),
                     SG_OK);

    sg_context context = test_context();
    const sg_token_stats stats = new_stats(tokens, entropy);
    const int64_t size = SG_SAVED_LEAST(tokens) + kept_bytes;
    void *saved = new_buffer(size);
    assert_int_equal(sg_forward(problem, &stats, saved, size, &context), SG_OK);
    assert_doubles_close(stats.nll, expected.nll, tokens);
    assert_doubles_close(stats.smooth, expected.smooth, tokens);
    assert_doubles_close(stats.logsumexp, expected.logsumexp, tokens);
    assert_doubles_close(stats.entropy, expected.entropy, tokens);
    assert_memory_equal(stats.argmax, expected.argmax, (size_t)tokens * 8);
    /* The second time on another kernel set, which may not be able to read what was kept. */
    for (int repeat = 0; repeat < 2; repeat++, context.isa = "generic") {
        const sg_gradients gradients = new_gradients(problem, INPUT | WEIGHT | BIAS, SG_NONE);
        assert_int_equal(sg_backward(problem, saved, size, &coefficients, &gradients, &context),
                         SG_OK);
        assert_gradients_close(&gradients, &wanted, gradient_tolerance(problem->input.dtype));
    }
}

static void backward_is_right_however_much_was_kept(void **state) {
    (void)state;
    static const int64_t KEPT_BYTES[] = {0, 70000, 1 << 20};
    for (int index = 0; index < COUNT(SHAPES) * COUNT(DTYPES); index++) {
        const shape size = SHAPES[index / COUNT(DTYPES)];
        const sg_problem problem =
            random_problem(DTYPES[index % COUNT(DTYPES)], size.tokens, size.hidden, size.vocab);
        check_forward_then_backward(&problem, index % 2, KEPT_BYTES[(index + index / 3) % 3]);
    }
}

static void negative_and_transposed_strides_are_followed(void **state) {
    (void)state;
    sg_problem problem = random_problem(SG_BFLOAT16, 50, 20, 200);
    problem.input.data = sg_address(&problem.input, (int64_t)49 * 20);
    problem.input.strides[0] = -20;
    problem.weight.strides[0] = 1;
    problem.weight.strides[1] = 200;
    check_loss(&problem, sg_loss_default(), INPUT | WEIGHT | BIAS);
}

static void results_do_not_depend_on_the_threads(void **state) {
    (void)state;
    for (int index = 0; index < 4; index++) {
        const sg_problem problem = random_problem(DTYPES[index % 2], 260, 10, 900);
        const int which = index < 2 ? INPUT : INPUT | WEIGHT | BIAS;
        sg_context context = test_context();
        sg_loss losses[2] = {sg_loss_default(), sg_loss_default()};
        sg_gradients gradients[2];
        for (int run = 0; run < 2; run++) {
            context.threads = run == 0 ? 1 : 5;
            gradients[run] = new_gradients(&problem, which, SG_FLOAT32);
            assert_int_equal(cross_entropy(&problem, &losses[run], &gradients[run], &context),
                             SG_OK);
        }
        assert_near(losses[0].value, losses[1].value, 0.0);
        assert_gradients_close(&gradients[0], &gradients[1], 0.0);
    }
}

static double weighted_loss(const sg_problem *problem, sg_loss *loss,
                            const sg_gradients *gradients) {
    sg_context context = reference_context();
    assert_int_equal(cross_entropy(problem, loss, gradients, &context), SG_OK);
    double total = 0.0;
    for (int64_t token = 0; token < problem->target.shape[0]; token++) {
        total += loss->token_loss[token] * loss->token_upstream[token];
    }
    return total;
}

static void the_reference_matches_its_finite_differences(void **state) {
    (void)state;
    sg_problem problem = random_problem(SG_FLOAT64, 6, 3, 5);
    sg_loss loss = sg_loss_default();
    set_every_option(&problem, &loss, 5, true);
    loss.reduction = SG_REDUCTION_NONE;
    loss.token_loss = new_buffer(6 * sizeof(double));
    loss.token_upstream = random_doubles(6);
    const sg_gradients gradients = new_gradients(&problem, INPUT | WEIGHT | BIAS, SG_NONE);
    weighted_loss(&problem, &loss, &gradients);
    const sg_tensor *operands[] = {&problem.input, &problem.weight, &problem.bias};
    const sg_tensor *found[] = {&gradients.input, &gradients.weight, &gradients.bias};
    for (int operand = 0; operand < COUNT(operands); operand++) {
        double *values = operands[operand]->data;
        for (int64_t index = 0; index < tensor_bytes(operands[operand]) / 8; index++) {
            values[index] += 1e-6;
            const double above = weighted_loss(&problem, &loss, NULL);
            values[index] -= 2e-6;
            const double below = weighted_loss(&problem, &loss, NULL);
            values[index] += 1e-6;
            assert_near(sg_read_float(found[operand], index), (above - below) / 2e-6, 1e-6);
        }
    }
}

static void a_loss_worked_by_hand_comes_out(void **state) {
    (void)state;
    /* Logits of 0 and ln 3 give probabilities of 1/4 and 3/4. */
    const float input[] = {1.0F, 1.0F};
    const float weight[] = {0.0F, logf(3.0F)};
    const int32_t target[] = {0, 1};
    const float token_weight[] = {1.0F, 3.0F};
    sg_problem problem = sg_problem_default();
    problem.input = sg_matrix(input, SG_FLOAT32, 2, 1);
    problem.weight = sg_matrix(weight, SG_FLOAT32, 2, 1);
    problem.target = sg_vector(target, SG_INT32, 2);
    sg_loss loss = sg_loss_default();
    loss.token_weight = sg_vector(token_weight, SG_FLOAT32, 2);
    sg_context context = test_context();
    const double sum = log(4.0) + 3 * log(4.0 / 3);
    assert_int_equal(sg_linear_cross_entropy(&problem, &loss, NULL, &context), SG_OK);
    assert_near(loss.value, sum / 4, 1e-7);
    assert_int_equal(loss.live_tokens, 2);
    const double divisor = 10.0;
    loss.divisor = &divisor;
    assert_int_equal(sg_linear_cross_entropy(&problem, &loss, NULL, &context), SG_OK);
    assert_near(loss.value, sum / 10, 1e-7);
    loss.divisor = NULL;
    problem.shift = 1;
    assert_int_equal(sg_linear_cross_entropy(&problem, &loss, NULL, &context), SG_OK);
    assert_near(loss.value, log(4.0 / 3), 1e-7);
    assert_near(loss.denominator, 3.0, 0.0);
    const float class_weight[] = {2.0F, 5.0F};
    problem.class_weight = sg_vector(class_weight, SG_FLOAT32, 2);
    problem.shift = 0;
    assert_int_equal(sg_linear_cross_entropy(&problem, &loss, NULL, &context), SG_OK);
    assert_near(loss.value, (2 * log(4.0) + 15 * log(4.0 / 3)) / 17, 1e-7);
}

int main(void) {
    struct CMUnitTest tests[] = {
        cmocka_unit_test(a_loss_worked_by_hand_comes_out),
        cmocka_unit_test(the_reference_matches_its_finite_differences),
        cmocka_unit_test(plain_losses_match_the_reference),
        cmocka_unit_test(every_option_matches_the_reference),
        cmocka_unit_test(smoothing_counts_a_lone_last_entry_once),
        cmocka_unit_test(backward_is_right_however_much_was_kept),
        cmocka_unit_test(negative_and_transposed_strides_are_followed),
        cmocka_unit_test(results_do_not_depend_on_the_threads),
    };
    return run_on_each_isa(tests, COUNT(tests));
}
