/* Soft targets: the native backend against the reference, and that against finite differences. */
#include <math.h>

#include "support.h"

enum { IDS, PROBABILITIES, KL, REVERSE_KL, JSD, NEAR_TEACHER, KINDS };
enum { K = 3 };

typedef struct shape {
    int64_t tokens, hidden, vocab; /* hidden 0: the input holds logits */
} shape;

static const shape SHAPES[] = {{1, 9, 40},   {21, 65, 193}, {45, 7, 1601}, {43, 270, 300},
                               {1300, 2, 9}, {7, 0, 1700},  {5, 4, 3}};

typedef struct soft_case {
    sg_problem problem;
    sg_problem teacher;
    sg_soft_target target;
    sg_soft_coefficients coefficients;
} soft_case;

static double *random_doubles(int64_t count) {
    return random_tensor(SG_FLOAT64, 0, count, 1.0).data;
}

static void make_case(soft_case *made, int kind, sg_dtype dtype, shape size, bool capped) {
    made->problem = random_problem(dtype, size.tokens, size.hidden, size.vocab);
    made->problem.softcap = capped ? 5.0 : 0.0;
    made->problem.token_scale = random_tensor(SG_FLOAT32, 0, size.tokens, 1.0);
    made->target = sg_soft_target_default();
    made->target.z_loss = capped && kind != NEAR_TEACHER ? 0.01 : 0.0;
    made->coefficients = sg_soft_coefficients_default();
    made->coefficients.loss = random_doubles(size.tokens);
    made->coefficients.entropy = kind == IDS || kind == JSD ? random_doubles(size.tokens) : NULL;
    if (kind == IDS) {
        int64_t *ids = new_buffer(size.tokens * K * (int64_t)sizeof *ids);
        for (int64_t index = 0; index < size.tokens * K; index++) {
            ids[index] = random_below(size.vocab + 1) - 1;
        }
        made->target.ids = ids;
        made->target.id_count = K;
        made->coefficients.logprobs = random_doubles(size.tokens * K);
    } else if (kind == PROBABILITIES) {
        made->target.probabilities = random_tensor(dtype, size.tokens, size.vocab, 0.1);
        made->target.label_smoothing = 0.1;
        made->problem.class_weight = random_tensor(SG_FLOAT32, 0, size.vocab, 1.0);
    } else {
        made->teacher = kind == NEAR_TEACHER ? made->problem
                                             : random_problem(dtype, size.tokens, 11, size.vocab);
        made->teacher.logit_scale = 1.001;
        made->target.teacher = &made->teacher;
        made->target.divergence = kind == NEAR_TEACHER ? SG_DIVERGENCE_KL : kind - KL;
        made->target.beta = 0.3;
    }
}

typedef struct results {
    sg_soft_stats stats;
    sg_tensor numbers[6];
    sg_gradients gradients;
} results;

static results new_results(const soft_case *given, sg_dtype gradient_dtype) {
    const int64_t tokens = given->problem.target.shape[0];
    const int which = sg_present(&given->problem.weight) ? INPUT | WEIGHT | BIAS : INPUT;
    results made = {.stats = sg_soft_stats_default(),
                    .gradients = new_gradients(&given->problem, which, gradient_dtype)};
    double **arrays[] = {&made.stats.loss,         &made.stats.entropy,
                         &made.stats.mean_logit,   &made.stats.log_sum_squares,
                         &made.stats.top_logprobs, &made.stats.logprobs};
    for (int index = 0; index < COUNT(arrays) - (given->target.ids == NULL); index++) {
        made.numbers[index] = new_tensor(SG_FLOAT64, 0, index < 4 ? tokens : tokens * K);
        *arrays[index] = made.numbers[index].data;
    }
    made.stats.top_k = K;
    made.stats.top_ids = new_buffer(tokens * K * (int64_t)sizeof(int64_t));
    const sg_tensor *probabilities = &given->target.probabilities;
    if (sg_present(probabilities)) {
        made.gradients.probabilities = new_tensor(SG_FLOAT32, tokens, probabilities->shape[1]);
    }
    return made;
}

static results run_at_once(const soft_case *given, sg_dtype gradient_dtype, sg_context *context) {
    const results made = new_results(given, gradient_dtype);
    assert_int_equal(sg_soft_forward_backward(&given->problem, &given->target, &made.stats,
                                              &given->coefficients, &made.gradients, context),
                     SG_OK);
    return made;
}

static results run_reference(const soft_case *given, sg_dtype gradient_dtype) {
    sg_context context = sg_context_default();
    context.backend = SG_BACKEND_REFERENCE;
    return run_at_once(given, gradient_dtype, &context);
}

static void assert_results_close(const results *actual, const results *expected, double tolerance) {
    for (int index = 0; index < COUNT(actual->numbers); index++) {
        assert_tensors_close(&actual->numbers[index], &expected->numbers[index],
                             fmin(tolerance, 2e-5));
    }
    assert_tensors_close(&actual->gradients.input, &expected->gradients.input, tolerance);
    assert_tensors_close(&actual->gradients.weight, &expected->gradients.weight, tolerance);
    assert_tensors_close(&actual->gradients.bias, &expected->gradients.bias, tolerance);
    assert_tensors_close(&actual->gradients.probabilities, &expected->gradients.probabilities,
                         tolerance);
}

static void every_target_matches_the_reference(void **state) {
    (void)state;
    for (int index = 0; index < COUNT(SHAPES); index++) {
        for (int kind = 0; kind < (SHAPES[index].hidden > 0 ? KINDS : KL); kind++) {
            const sg_dtype dtype = (index + kind) % 2 ? SG_BFLOAT16 : SG_FLOAT32;
            soft_case given;
            make_case(&given, kind, dtype, SHAPES[index], (index + kind) % 3 == 0);
            sg_context context = test_context();
            const results actual = run_at_once(&given, SG_NONE, &context);
            const results expected = run_reference(&given, SG_FLOAT32);
            assert_results_close(&actual, &expected, dtype == SG_FLOAT32 ? 2e-5 : 0.004);
        }
    }
}

static void backward_is_right_however_many_rows_were_kept(void **state) {
    (void)state;
    const shape size = {90, 6, 300};
    const int64_t kept_rows[] = {0, 1, 37, 200};
    for (int kind = 0; kind < KINDS; kind++) {
        const sg_dtype dtype = kind % 2 ? SG_FLOAT32 : SG_BFLOAT16;
        soft_case given;
        make_case(&given, kind, dtype, size, false);
        const results expected = run_reference(&given, SG_FLOAT32);
        for (int index = 0; index < COUNT(kept_rows); index++) {
            const int64_t bytes = SG_SOFT_SAVED_LEAST(size.tokens) + kept_rows[index] * 320 * 8;
            void *saved = new_buffer(bytes);
            const results actual = new_results(&given, SG_NONE);
            sg_context context = test_context();
            assert_int_equal(sg_soft_forward(&given.problem, &given.target, &actual.stats, saved,
                                             bytes, &context),
                             SG_OK);
            assert_int_equal(sg_soft_backward(&given.problem, &given.target, saved, bytes,
                                              &given.coefficients, &actual.gradients, &context),
                             SG_OK);
            assert_results_close(&actual, &expected, dtype == SG_FLOAT32 ? 2e-5 : 0.004);
        }
    }
}

static double objective(const soft_case *given) {
    const results found = run_reference(given, SG_NONE);
    const sg_soft_coefficients *of = &given->coefficients;
    double sum = 0.0;
    for (int64_t token = 0; token < given->problem.target.shape[0]; token++) {
        sum += of->loss[token] * found.stats.loss[token];
        sum += of->entropy != NULL ? of->entropy[token] * found.stats.entropy[token] : 0.0;
        for (int64_t at = token * K; of->logprobs != NULL && at < (token + 1) * K; at++) {
            sum += of->logprobs[at] * found.stats.logprobs[at];
        }
    }
    return sum;
}

static void the_reference_matches_its_finite_differences(void **state) {
    (void)state;
    for (int kind = 0; kind < NEAR_TEACHER; kind++) {
        soft_case given;
        make_case(&given, kind, SG_FLOAT64, (shape){4, 3, 5}, true);
        const results found = run_reference(&given, SG_NONE);
        double *weight = given.problem.weight.data;
        for (int index = 0; index < 15; index++) {
            weight[index] += 1e-5;
            const double above = objective(&given);
            weight[index] -= 2e-5;
            const double below = objective(&given);
            weight[index] += 1e-5;
            assert_near(sg_read_float(&found.gradients.weight, index), (above - below) / 2e-5,
                        1e-7);
        }
    }
}

static void a_divergence_worked_by_hand_comes_out(void **state) {
    (void)state;
    /* The student has 1/2 and 1/2, and the teacher 1/4 and 3/4. Neither needs a target. */
    const float input[] = {1.0F};
    const float weights[2][2] = {{0.0F, 0.0F}, {0.0F, logf(3.0F)}};
    sg_problem heads[2] = {sg_problem_default(), sg_problem_default()};
    for (int head = 0; head < 2; head++) {
        heads[head].input = sg_matrix(input, SG_FLOAT32, 1, 1);
        heads[head].weight = sg_matrix(weights[head], SG_FLOAT32, 2, 1);
    }
    sg_soft_target target = sg_soft_target_default();
    target.teacher = &heads[1];
    double loss = 0.0;
    sg_soft_stats stats = sg_soft_stats_default();
    stats.loss = &loss;
    sg_context context = test_context();
    assert_int_equal(sg_soft_forward(heads, &target, &stats, NULL, 0, &context), SG_OK);
    assert_near(loss, 0.25 * log(0.5) + 0.75 * log(1.5), 1e-6);
}

static void assert_refused(const soft_case *given, sg_status status, const char *words) {
    const results made = new_results(given, SG_NONE);
    sg_context context = test_context();
    assert_int_equal(sg_soft_forward_backward(&given->problem, &given->target, &made.stats,
                                              &given->coefficients, &made.gradients, &context),
                     status);
    assert_non_null(strstr(context.message, words));
    assert_true(is_untouched(made.stats.loss, tensor_bytes(made.numbers)));
    assert_true(is_untouched(made.gradients.input.data, tensor_bytes(&made.gradients.input)));
}

static void bad_arguments_are_named_and_nothing_is_written(void **state) {
    (void)state;
    soft_case given;
    make_case(&given, IDS, SG_FLOAT32, (shape){3, 4, 20}, false);
    ((int64_t *)given.target.ids)[K + 1] = 20;
    assert_refused(&given, SG_ERROR_LABEL, "ids[1, 1] is 20");
    given.target.teacher = &given.problem;
    assert_refused(&given, SG_ERROR_VALUE, "only one of");
    make_case(&given, JSD, SG_FLOAT32, (shape){3, 4, 20}, false);
    given.target.beta = 1.0;
    assert_refused(&given, SG_ERROR_VALUE, "beta is 1");
    given.teacher = random_problem(SG_FLOAT32, 3, 4, 21);
    assert_refused(&given, SG_ERROR_VALUE, "vocabulary has 21 entries");
    given.teacher.softcap = -1.0;
    assert_refused(&given, SG_ERROR_VALUE, "In the teacher: softcap is -1");
    sg_write_float(&given.problem.token_scale, 1, INFINITY);
    assert_refused(&given, SG_ERROR_VALUE, "token_scale[1]");
    make_case(&given, KL, SG_FLOAT32, (shape){3, 4, 2}, false);
    assert_refused(&given, SG_ERROR_VALUE, "top_k is 3");
}

static void many_narrow_tokens_keep_to_the_memory_bound(void **state) {
    (void)state;
    static double nothing[1]; /* a dry run reads no data */
    const int64_t tokens = 1 << 22;
    sg_problem problem = sg_problem_default();
    problem.input = sg_matrix(nothing, SG_FLOAT32, tokens, 1);
    problem.weight = sg_matrix(nothing, SG_FLOAT32, 2000, 1);
    const sg_soft_target target = sg_soft_target_default();
    const sg_soft_stats stats = sg_soft_stats_default();
    sg_context context = test_context();
    context.dry_run = 1;
    assert_int_equal(sg_soft_forward(&problem, &target, &stats, NULL, 0, &context),
                     SG_ERROR_BUDGET);
    context.memory_budget = context.least_budget;
    assert_int_equal(sg_soft_forward(&problem, &target, &stats, NULL, 0, &context), SG_OK);
    assert_in_range(context.workspace_needed, 1, context.memory_budget + 16 * tokens + (16 << 20));
}

static void the_structs_of_the_first_release_are_still_read(void **state) {
    (void)state;
    sg_problem problem = random_problem(SG_FLOAT32, 6, 4, 20);
    sg_gradients gradients = new_gradients(&problem, INPUT, SG_NONE);
    sg_loss losses[2] = {sg_loss_default(), sg_loss_default()};
    sg_context context = test_context();
    assert_int_equal(sg_linear_cross_entropy(&problem, &losses[0], &gradients, &context), SG_OK);
    problem.struct_size = offsetof(sg_problem, token_scale);
    gradients.struct_size = offsetof(sg_gradients, probabilities);
    memset(&problem.token_scale, 0xFF, sizeof(sg_tensor));
    memset(&gradients.probabilities, 0xFF, sizeof(sg_tensor));
    assert_int_equal(sg_linear_cross_entropy(&problem, &losses[1], &gradients, &context), SG_OK);
    assert_near(losses[1].value, losses[0].value, 0.0);
    /* That release took any longer struct, if the rest of it was zeros. */
    problem.struct_size += sizeof(int64_t);
    assert_int_equal(sg_linear_cross_entropy(&problem, &losses[1], NULL, &context), SG_ERROR_VALUE);
    memset(&problem.token_scale, 0, sizeof(int64_t));
    assert_int_equal(sg_linear_cross_entropy(&problem, &losses[1], NULL, &context), SG_OK);
}

int main(void) {
    struct CMUnitTest tests[] = {
        cmocka_unit_test(a_divergence_worked_by_hand_comes_out),
        cmocka_unit_test(the_reference_matches_its_finite_differences),
        cmocka_unit_test(every_target_matches_the_reference),
        cmocka_unit_test(backward_is_right_however_many_rows_were_kept),
        cmocka_unit_test(bad_arguments_are_named_and_nothing_is_written),
        cmocka_unit_test(many_narrow_tokens_keep_to_the_memory_bound),
        cmocka_unit_test(the_structs_of_the_first_release_are_still_read),
    };
    return run_on_each_isa(tests, COUNT(tests));
}
