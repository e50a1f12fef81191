/* The promises of suregrad.h: statuses, untouched outputs, workspaces, cancelling and threads. */
#include <fenv.h>
#include <math.h>

#include "support.h"

enum { TOKENS = 10, HIDDEN = 4, VOCAB = 7 };

typedef struct arguments {
    sg_problem problem;
    sg_loss loss;
    sg_gradients gradients;
    sg_context context;
} arguments;

static arguments arguments_of_size(int64_t tokens, int64_t hidden, int64_t vocab) {
    arguments call = {
        random_problem(SG_FLOAT32, tokens, hidden, vocab), sg_loss_default(), {0}, test_context()};
    call.gradients = new_gradients(&call.problem, INPUT | WEIGHT | BIAS, SG_NONE);
    call.loss.token_loss = new_buffer(tokens * 8);
    return call;
}

static sg_status run(arguments *call) {
    return sg_linear_cross_entropy(&call->problem, &call->loss, &call->gradients, &call->context);
}

static void assert_untouched(const arguments *call) {
    assert_true(is_untouched(call->loss.token_loss, tensor_bytes(&call->problem.target)));
    assert_true(is_untouched(call->gradients.input.data, tensor_bytes(&call->gradients.input)));
    assert_true(is_untouched(call->gradients.weight.data, tensor_bytes(&call->gradients.weight)));
    assert_true(is_untouched(call->gradients.bias.data, tensor_bytes(&call->gradients.bias)));
}

static void assert_refused(const arguments *valid, arguments *call, sg_status status,
                           const char *words) {
    const sg_status returned = run(call);
    if (returned != status || strstr(call->context.message, words) == NULL) {
        fail_msg("expected \"%s\", but got %s: %s", words, sg_status_string(returned),
                 call->context.message);
    }
    assert_untouched(valid);
    *call = *valid;
}

/* Makes one change to valid arguments. */
#define REFUSED(change, status, words) (call.change, assert_refused(&valid, &call, status, words))

static void bad_tensors_are_refused(void **state) {
    (void)state;
    const arguments valid = arguments_of_size(TOKENS, HIDDEN, VOCAB);
    arguments call = valid;
    REFUSED(problem.input.data = NULL, SG_ERROR_VALUE, "input.data is NULL");
    REFUSED(problem.input.data = (char *)call.problem.input.data + 1, SG_ERROR_VALUE, "aligned");
    REFUSED(problem.input.ndim = 0, SG_ERROR_VALUE, "no dimensions");
    REFUSED(problem.input.ndim = 9, SG_ERROR_VALUE, "input.ndim is 9");
    REFUSED(problem.input.shape[0] = -1, SG_ERROR_VALUE, "negative size");
    REFUSED(problem.input.dtype = SG_INT32, SG_ERROR_DTYPE, "input.dtype");
    REFUSED(problem.input.dtype = SG_FLOAT64, SG_ERROR_DTYPE, "SG_BACKEND_REFERENCE");
    REFUSED(problem.input.strides[0] = INT64_MIN, SG_ERROR_OVERFLOW, "overflow");
    REFUSED(problem.weight.shape[0] = INT64_MAX, SG_ERROR_OVERFLOW, "overflow");
    REFUSED(problem.weight.shape[1] = 3, SG_ERROR_VALUE, "weight has shape [7, 3]");
    REFUSED(problem.weight.dtype = SG_NONE, SG_ERROR_VALUE, "weight is not");
    REFUSED(problem.bias.shape[0] = 6, SG_ERROR_VALUE, "bias has shape [6]");
    REFUSED(problem.bias.dtype = SG_NONE, SG_ERROR_VALUE, "no such tensor");
    REFUSED(problem.target.shape[0] = 11, SG_ERROR_VALUE, "target has shape [11]");
    REFUSED(problem.target.dtype = SG_FLOAT32, SG_ERROR_DTYPE, "target.dtype");
    REFUSED(problem.class_weight = call.problem.input, SG_ERROR_VALUE, "class_weight has shape");
    REFUSED(loss.token_weight = call.problem.bias, SG_ERROR_VALUE, "token_weight has shape");
    REFUSED(gradients.weight.shape[0] = 6, SG_ERROR_VALUE, "gradients.weight has shape");
    REFUSED(gradients.weight.dtype = SG_FLOAT16, SG_ERROR_DTYPE, "gradients.weight.dtype");
    REFUSED(gradients.weight.strides[0] = 3, SG_ERROR_VALUE, "share an address");
    REFUSED(gradients.input = call.problem.input, SG_ERROR_VALUE, "buffer of its own");
}

static void bad_options_are_refused(void **state) {
    (void)state;
    const arguments valid = arguments_of_size(TOKENS, HIDDEN, VOCAB);
    const double not_finite = NAN;
    const float negative[TOKENS] = {1.0F, -2.0F};
    arguments call = valid;
    REFUSED(problem.ignore_index = -1, SG_ERROR_LABEL, "target[3] is -100");
    REFUSED(problem.shift = -1, SG_ERROR_VALUE, "shift is -1");
    REFUSED(problem.logit_scale = NAN, SG_ERROR_VALUE, "logit_scale");
    REFUSED(problem.softcap = -1.0, SG_ERROR_VALUE, "softcap is -1");
    REFUSED(problem.round_to = SG_FLOAT32, SG_ERROR_DTYPE, "round_to");
    REFUSED(problem.struct_size = 0, SG_ERROR_VALUE, "sg_problem_default()");
    REFUSED(loss.reduction = 3, SG_ERROR_VALUE, "reduction is 3");
    REFUSED(loss.label_smoothing = 1.5, SG_ERROR_VALUE, "label_smoothing is 1.5");
    REFUSED(loss.z_loss = -1.0, SG_ERROR_VALUE, "z_loss is -1");
    REFUSED(loss.divisor = &not_finite, SG_ERROR_VALUE, "divisor");
    REFUSED(loss.token_upstream = &not_finite, SG_ERROR_VALUE, "token_upstream");
    REFUSED(loss.token_weight = sg_vector(negative, SG_FLOAT32, TOKENS), SG_ERROR_VALUE,
            "token_weight[1] is -2");
    REFUSED(context.backend = 7, SG_ERROR_VALUE, "backend is 7");
    REFUSED(context.threads = -1, SG_ERROR_VALUE, "threads is -1");
    REFUSED(context.isa = "z80", SG_ERROR_ISA, "generic");
    REFUSED(context.memory_budget = 1, SG_ERROR_BUDGET, "least that would do");
    ((int64_t *)valid.problem.target.data)[9] = VOCAB;
    REFUSED(problem.shift = 1, SG_ERROR_LABEL, "target[9] is 7");
    assert_int_equal(sg_linear_cross_entropy(NULL, &call.loss, NULL, NULL), SG_ERROR_VALUE);
}

static void the_two_losses_refuse_each_others_problems(void **state) {
    (void)state;
    const sg_problem linear = random_problem(SG_FLOAT32, TOKENS, HIDDEN, VOCAB);
    const sg_problem logits = random_problem(SG_FLOAT32, TOKENS, 0, VOCAB);
    sg_loss loss = sg_loss_default();
    assert_int_equal(sg_cross_entropy(&linear, &loss, NULL, NULL), SG_ERROR_VALUE);
    assert_int_equal(sg_linear_cross_entropy(&logits, &loss, NULL, NULL), SG_ERROR_VALUE);
    assert_int_equal(sg_linear_cross_entropy(&linear, NULL, NULL, NULL), SG_ERROR_VALUE);
    assert_int_equal(sg_cross_entropy(&logits, &loss, NULL, NULL), SG_OK);
}

/* Strides of 0 make any size out of one element. */
static arguments expanded(arguments call, int64_t tokens, int64_t hidden, int64_t vocab) {
    sg_problem *problem = &call.problem;
    problem->input = (sg_tensor){problem->input.data, SG_FLOAT32, 2, {tokens, hidden}, {0}};
    problem->weight = (sg_tensor){problem->weight.data, SG_FLOAT32, 2, {vocab, hidden}, {0}};
    problem->target = (sg_tensor){problem->target.data, SG_INT64, 1, {tokens}, {0}};
    problem->bias.dtype = SG_NONE;
    call.gradients = sg_gradients_default();
    return call;
}

static void sizes_beyond_the_limits_are_refused(void **state) {
    (void)state;
    static const char *const NAMES[] = {"number of tokens", "hidden size", "vocabulary's size"};
    static const int64_t SIZES[] = {SG_MAX_SIZE + 1, (int64_t)1 << 40, (int64_t)1 << 62};
    arguments valid = arguments_of_size(1, 1, 1);
    valid.context.memory_budget = INT64_MAX;
    for (int index = 0; index < 2 * COUNT(NAMES); index++) {
        valid.context.backend = index % 2;
        int64_t sizes[] = {1, 1, 1};
        sizes[index / 2] = SG_MAX_SIZE;
        arguments call = expanded(valid, sizes[0], sizes[1], sizes[2]);
        call.context.dry_run = 1;
        assert_int_equal(run(&call), SG_OK);
        for (int size = 0; size < COUNT(SIZES); size++) {
            sizes[index / 2] = SIZES[size];
            call = expanded(valid, sizes[0], sizes[1], sizes[2]);
            assert_refused(&valid, &call, SG_ERROR_OVERFLOW,
                           size < 2 ? NAMES[index / 2] : "overflow");
        }
    }
}

static void a_workspace_beyond_the_machine_is_a_status(void **state) {
    (void)state;
    const arguments valid = arguments_of_size(1, 1, 1);
    for (int power = 19; power <= 28; power += 9) {
        const int64_t vocab = (int64_t)1 << power;
        arguments call = expanded(valid, 1, SG_MAX_SIZE, vocab);
        call.gradients.weight =
            sg_matrix(valid.gradients.weight.data, SG_FLOAT32, vocab, SG_MAX_SIZE);
        call.context.backend = SG_BACKEND_REFERENCE;
        assert_refused(&valid, &call, power == 19 ? SG_ERROR_MEMORY : SG_ERROR_OVERFLOW,
                       "workspace");
    }
}

static void only_the_dtype_of_an_absent_gradient_is_read(void **state) {
    (void)state;
    for (int32_t backend = SG_BACKEND_NATIVE; backend <= SG_BACKEND_REFERENCE; backend++) {
        arguments call = arguments_of_size(TOKENS, HIDDEN, VOCAB);
        call.context.backend = backend;
        memset(&call.gradients.input, 0x7F, sizeof call.gradients.input);
        call.gradients.input.dtype = SG_NONE;
        call.gradients.weight = call.gradients.input;
        assert_int_equal(run(&call), SG_OK);
    }
}

static void the_least_budget_is_exact(void **state) {
    (void)state;
    arguments call = arguments_of_size(TOKENS, HIDDEN, VOCAB);
    call.context.memory_budget = 0;
    assert_int_equal(run(&call), SG_ERROR_BUDGET);
    call.context.memory_budget = call.context.least_budget - 1;
    assert_int_equal(run(&call), SG_ERROR_BUDGET);
    call.context.memory_budget++;
    assert_int_equal(run(&call), SG_OK);
    assert_string_equal(call.context.message, "");
}

static void the_caller_can_own_the_workspace(void **state) {
    (void)state;
    arguments call = arguments_of_size(70, 9, 300);
    call.context.dry_run = 1;
    assert_int_equal(run(&call), SG_OK);
    const int64_t size = call.context.workspace_needed;
    call.context.dry_run = 0;
    call.context.workspace = (char *)new_buffer(size + 1) + 1;
    call.context.workspace_size = size - 1;
    assert_int_equal(run(&call), SG_ERROR_MEMORY);
    assert_untouched(&call);
    call.context.workspace_size = size;
    assert_int_equal(run(&call), SG_OK);

    arguments own = call;
    own.context = test_context();
    own.gradients = new_gradients(&call.problem, INPUT | WEIGHT | BIAS, SG_NONE);
    assert_int_equal(run(&own), SG_OK);
    assert_near(call.loss.value, own.loss.value, 0.0);
    assert_tensors_close(&call.gradients.input, &own.gradients.input, 0.0);
    assert_tensors_close(&call.gradients.weight, &own.gradients.weight, 0.0);
}

/* Dry runs read no data, so shapes of any size can be planned. */
static void every_plan_keeps_the_memory_bound(void **state) {
    (void)state;
    static double nothing[2];
    for (int trial = 0; trial < 3000; trial++) {
        const int64_t tokens = 1 + random_below((int64_t)1 << random_below(18));
        const int64_t hidden = 1 + random_below((int64_t)1 << random_below(14));
        const int64_t vocab = 1 + random_below((int64_t)1 << random_below(23));
        const sg_dtype dtype = (sg_dtype)(SG_FLOAT32 + random_below(3));
        arguments call = {sg_problem_default(), sg_loss_default(), sg_gradients_default(),
                          test_context()};
        call.problem.input = sg_matrix(nothing, dtype, tokens, hidden);
        call.problem.weight = sg_matrix(nothing, dtype, vocab, hidden);
        call.problem.target = sg_vector(nothing, SG_INT64, tokens);
        call.gradients.input = sg_matrix(nothing + 1, dtype, tokens, hidden);
        call.gradients.weight = sg_matrix(nothing + 1, trial % 3 ? dtype : SG_NONE, vocab, hidden);
        call.context.dry_run = 1;
        call.context.threads = 1 + (int32_t)random_below(128);
        assert_int_equal(run(&call), SG_OK);
        call.context.memory_budget = call.context.least_budget << random_below(14);
        assert_int_equal(run(&call), SG_OK);
        assert_in_range(call.context.workspace_needed, 1,
                        call.context.memory_budget + 16 * tokens * hidden + (16 << 20));
    }
}

static void nothing_to_learn_gives_zeros(void **state) {
    (void)state;
    const float zeros[TOKENS * HIDDEN] = {0};
    for (int reason = 0; reason < 2; reason++) {
        arguments call = arguments_of_size(TOKENS, HIDDEN, VOCAB);
        call.problem.shift = reason == 0 ? TOKENS : 0;
        call.loss.token_weight = sg_vector(zeros, SG_FLOAT32, TOKENS);
        assert_int_equal(run(&call), SG_OK);
        assert_near(call.loss.value, 0.0, 0.0);
        assert_memory_equal(call.loss.token_loss, zeros, TOKENS * sizeof(double));
        assert_memory_equal(call.gradients.input.data, zeros, sizeof(float) * TOKENS * HIDDEN);
        assert_memory_equal(call.gradients.weight.data, zeros, sizeof(float) * VOCAB * HIDDEN);
        assert_memory_equal(call.gradients.bias.data, zeros, sizeof(float) * VOCAB);
    }
}

static void backward_refuses_state_that_is_not_its_own(void **state) {
    (void)state;
    arguments call = arguments_of_size(TOKENS, HIDDEN, VOCAB);
    const sg_problem *problem = &call.problem;
    const sg_token_stats stats = sg_token_stats_default();
    sg_coefficients given = sg_coefficients_default();
    const int64_t size = SG_SAVED_LEAST(TOKENS);
    void *saved = new_buffer(size);
    assert_int_equal(sg_backward(problem, saved, size, &given, &call.gradients, NULL),
                     SG_ERROR_VALUE);
    assert_int_equal(sg_forward(problem, &stats, saved, size - 1, NULL), SG_ERROR_VALUE);
    assert_int_equal(sg_forward(problem, &stats, saved, size, NULL), SG_OK);
    given.entropy = call.loss.token_loss;
    assert_int_equal(sg_backward(problem, saved, size, &given, &call.gradients, NULL),
                     SG_ERROR_VALUE);
    given.entropy = NULL;
    int64_t *label = problem->target.data;
    *label = (*label + 1) % VOCAB;
    assert_int_equal(sg_backward(problem, saved, size, &given, &call.gradients, NULL),
                     SG_ERROR_VALUE);
    assert_untouched(&call);
}

static void a_struct_from_a_later_version_is_read_as_far_as_it_is_known(void **state) {
    (void)state;
    arguments call = arguments_of_size(TOKENS, HIDDEN, VOCAB);
    struct {
        sg_problem problem;
        int64_t later_field;
    } grown = {call.problem, 0};
    grown.problem.struct_size = sizeof grown;
    assert_int_equal(sg_linear_cross_entropy(&grown.problem, &call.loss, NULL, NULL), SG_OK);
    grown.later_field = 1;
    assert_int_equal(sg_linear_cross_entropy(&grown.problem, &call.loss, NULL, NULL),
                     SG_ERROR_VALUE);
}

static int cancel_at_once(void *polls) {
    return ++*(int *)polls;
}

static void a_long_call_can_be_cancelled(void **state) {
    (void)state;
    for (int32_t backend = SG_BACKEND_NATIVE; backend <= SG_BACKEND_REFERENCE; backend++) {
        /* Hours of work, from one row of weights. */
        arguments call = arguments_of_size(20000, 8, 1);
        call.gradients = sg_gradients_default();
        call.problem.bias.dtype = SG_NONE;
        call.problem.weight.shape[0] = backend == SG_BACKEND_NATIVE ? SG_MAX_SIZE : 1 << 22;
        call.problem.weight.strides[0] = 0;
        int polls = 0;
        call.context.backend = backend;
        call.context.cancel = cancel_at_once;
        call.context.cancel_data = &polls;
        assert_int_equal(run(&call), SG_ERROR_CANCELLED);
        assert_int_equal(polls, 1);
    }
}

static void calls_from_several_threads_agree(void **state) {
    (void)state;
    enum { CALLS = 6 };
    arguments calls[CALLS] = {arguments_of_size(100, 20, 600)};
    sg_status statuses[CALLS];
    int index;
    for (index = 1; index < CALLS; index++) {
        calls[index] = calls[0];
        calls[index].loss.token_loss = NULL;
        calls[index].gradients = new_gradients(&calls[0].problem, INPUT | WEIGHT | BIAS, SG_NONE);
    }
#if defined(_OPENMP)
#pragma omp parallel for num_threads(3)
#endif
    for (index = 0; index < CALLS; index++) {
        statuses[index] = run(&calls[index]);
    }
    for (index = 0; index < CALLS; index++) {
        assert_int_equal(statuses[index], SG_OK);
        assert_tensors_close(&calls[index].gradients.weight, &calls[0].gradients.weight, 0.0);
    }
}

static void the_floating_point_mode_is_left_alone(void **state) {
    (void)state;
    arguments call = arguments_of_size(TOKENS, HIDDEN, VOCAB);
    volatile float tiny = 1e-30F;
    assert_int_equal(fesetround(FE_UPWARD), 0);
    const sg_status status = run(&call);
    volatile float above_one = 1.0F + tiny;
    assert_int_equal(fesetround(FE_TONEAREST), 0);
    assert_int_equal(status, SG_OK);
    assert_true(above_one > 1.0F);
    volatile float subnormal = tiny * 1e-10F;
    assert_true(subnormal > 0.0F);
}

static void the_library_describes_itself(void **state) {
    (void)state;
    sg_context context = test_context();
    context.threads = 3;
    sg_info info = sg_info_default();
    assert_int_equal(sg_get_info(&info, &context), SG_OK);
    assert_string_equal(info.isa, context.isa);
    assert_string_equal(sg_version(), SG_VERSION);
#if defined(_OPENMP)
    assert_true(info.openmp && info.threads == 3);
#else
    assert_true(!info.openmp && info.threads == 1);
#endif
    double flops = NAN;
    context.threads = 1;
    assert_int_equal(sg_measure_peak(SG_INT32, 1e-3, &flops, &context), SG_ERROR_DTYPE);
    assert_int_equal(sg_measure_peak(SG_BFLOAT16, 1e-3, &flops, &context), SG_OK);
    assert_true(flops > 0 && isfinite(flops));
}

int main(void) {
    struct CMUnitTest tests[] = {
        cmocka_unit_test(bad_tensors_are_refused),
        cmocka_unit_test(bad_options_are_refused),
        cmocka_unit_test(the_two_losses_refuse_each_others_problems),
        cmocka_unit_test(sizes_beyond_the_limits_are_refused),
        cmocka_unit_test(a_workspace_beyond_the_machine_is_a_status),
        cmocka_unit_test(only_the_dtype_of_an_absent_gradient_is_read),
        cmocka_unit_test(the_least_budget_is_exact),
        cmocka_unit_test(the_caller_can_own_the_workspace),
        cmocka_unit_test(every_plan_keeps_the_memory_bound),
        cmocka_unit_test(nothing_to_learn_gives_zeros),
        cmocka_unit_test(backward_refuses_state_that_is_not_its_own),
        cmocka_unit_test(a_struct_from_a_later_version_is_read_as_far_as_it_is_known),
        cmocka_unit_test(a_long_call_can_be_cancelled),
        cmocka_unit_test(calls_from_several_threads_agree),
        cmocka_unit_test(the_floating_point_mode_is_left_alone),
        cmocka_unit_test(the_library_describes_itself),
    };
    return run_on_each_isa(tests, COUNT(tests));
}
