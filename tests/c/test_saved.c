/* Saved state: forward writes all of it, and backward takes only that of its own problem. */
#include "support.h"

enum { TOKENS = 40, HIDDEN = 9, VOCAB = 300, TIME = 5, BATCH = 8, UNITS = 3, SAVED = 1 << 17 };
typedef enum family { LABELS, PROBABILITIES, TEACHER, LSTM, FAMILIES } family;

typedef struct arguments {
    family kind;
    sg_problem problem;
    sg_problem teacher;
    sg_soft_target target;
    sg_gradients gradients;
    sg_lstm lstm;
    sg_lstm_gradients lstm_gradients;
    sg_context context;
    char *saved;
    int64_t saved_size;
} arguments;

static sg_tensor random_sequence(sg_dtype dtype, int64_t columns) {
    void *data = random_tensor(dtype, TOKENS, columns, 1.0).data;
    return (sg_tensor){data, dtype, 3, {TIME, BATCH, columns}, {BATCH * columns, columns, 1}};
}

static arguments new_arguments(family kind, sg_dtype dtype, int32_t backend) {
    const int64_t gates = (int64_t)4 * UNITS;
    arguments call = {.kind = kind,
                      .problem = random_problem(dtype, TOKENS, HIDDEN, VOCAB),
                      .teacher = random_problem(dtype, TOKENS, HIDDEN, VOCAB),
                      .target = sg_soft_target_default(),
                      .lstm = sg_lstm_default(),
                      .lstm_gradients = sg_lstm_gradients_default(),
                      .context = test_context(),
                      .saved = new_buffer(SAVED),
                      .saved_size = kind == LSTM ? SG_LSTM_SAVED(TIME, BATCH, UNITS) : SAVED};
    call.context.backend = backend;
    call.problem.token_scale = random_tensor(SG_FLOAT32, 0, TOKENS, 1.0);
    call.target.divergence = SG_DIVERGENCE_JSD;
    if (kind == PROBABILITIES) {
        call.target.probabilities = random_tensor(dtype, TOKENS, VOCAB, 1.0);
    }
    call.gradients = new_gradients(&call.problem, INPUT, SG_NONE);
    call.lstm.input = random_sequence(dtype, HIDDEN);
    call.lstm.kernel = random_tensor(dtype, HIDDEN, gates, 1.0);
    call.lstm.recurrent_kernel = random_tensor(dtype, UNITS, gates, 1.0);
    call.lstm.bias = random_tensor(dtype, 0, gates, 1.0);
    call.lstm.h0 = random_tensor(dtype, BATCH, UNITS, 1.0);
    call.lstm.update = random_sequence(dtype, UNITS);
    call.lstm_gradients.bias = new_tensor(dtype, 0, gates);
    return call;
}

static sg_status forward(arguments *call) {
    const sg_token_stats stats = sg_token_stats_default();
    const sg_soft_stats soft = sg_soft_stats_default();
    const int64_t size = call->saved_size;
    call->target.teacher = call->kind == TEACHER ? &call->teacher : NULL;
    if (call->kind == LSTM) {
        return sg_lstm_forward(&call->lstm, NULL, NULL, call->saved, size, &call->context);
    }
    return call->kind == LABELS
               ? sg_forward(&call->problem, &stats, call->saved, size, &call->context)
               : sg_soft_forward(&call->problem, &call->target, &soft, call->saved, size,
                                 &call->context);
}

static sg_status backward(arguments *call) {
    const sg_coefficients given = sg_coefficients_default();
    const sg_soft_coefficients soft = sg_soft_coefficients_default();
    const int64_t size = call->saved_size;
    call->target.teacher = call->kind == TEACHER ? &call->teacher : NULL;
    if (call->kind == LSTM) {
        return sg_lstm_backward(&call->lstm, NULL, NULL, call->saved, size, &call->lstm_gradients,
                                &call->context);
    }
    return call->kind == LABELS ? sg_backward(&call->problem, call->saved, size, &given,
                                              &call->gradients, &call->context)
                                : sg_soft_backward(&call->problem, &call->target, call->saved, size,
                                                   &soft, &call->gradients, &call->context);
}

static arguments after_forward(family kind) {
    arguments call = new_arguments(kind, SG_FLOAT32, SG_BACKEND_NATIVE);
    assert_int_equal(forward(&call), SG_OK);
    return call;
}

static void assert_refused(arguments *call, const char *words) {
    const sg_status status = backward(call);
    if (status != SG_ERROR_VALUE || strstr(call->context.message, words) == NULL) {
        fail_msg("expected \"%s\", but got %s: %s", words, sg_status_string(status),
                 call->context.message);
    }
    assert_true(is_untouched(call->gradients.input.data, tensor_bytes(&call->gradients.input)));
    assert_true(is_untouched(call->lstm_gradients.bias.data, sizeof(float) * 4 * UNITS));
}

/* Makes one change between forward and backward. */
#define REFUSED(kind, change, words)                                                               \
    (call = after_forward(kind), call.change, assert_refused(&call, words))

static void other_options_are_refused(void **state) {
    (void)state;
    arguments call;
    for (family kind = LABELS; kind < LSTM; kind++) {
        REFUSED(kind, problem.logit_scale = 0.5, "other options");
        REFUSED(kind, problem.softcap = 30.0, "other options");
        REFUSED(kind, problem.round_to = SG_BFLOAT16, "other options");
        REFUSED(kind, problem.bias.dtype = SG_NONE, "other options");
        REFUSED(kind, problem.token_scale.dtype = SG_NONE, "other options");
        REFUSED(kind, context.backend = SG_BACKEND_REFERENCE, "backend");
    }
    REFUSED(LABELS, problem.shift = 1, "labels");
    REFUSED(LABELS, kind = TEACHER, "sg_soft_forward");
    REFUSED(PROBABILITIES, target.label_smoothing = 0.1, "other options");
    REFUSED(PROBABILITIES, problem.class_weight = call.problem.bias, "other options");
    REFUSED(TEACHER, target.z_loss = 0.1, "other options");
    REFUSED(TEACHER, target.beta = 0.1, "other options");
    REFUSED(TEACHER, target.divergence = SG_DIVERGENCE_KL, "other options");
    REFUSED(TEACHER, teacher.logit_scale = 2.0, "other options");
    REFUSED(LSTM, lstm.update.dtype = SG_NONE, "optional tensors");
    REFUSED(LSTM, lstm.c0 = call.lstm.h0, "optional tensors");
}

/* As an optimizer's step would, in place. */
static void nudge(const sg_tensor *tensor, int64_t first, int64_t end) {
    for (int64_t index = first; index < end; index++) {
        sg_write_float(tensor, index, sg_read_float(tensor, index) * 1.0001);
    }
}

static void other_values_are_refused_unless_that_is_turned_off(void **state) {
    (void)state;
    arguments call;
    const struct {
        family kind;
        const sg_tensor *tensor;
    } changes[] = {{LABELS, &call.problem.input},
                   {LABELS, &call.problem.weight},
                   {LABELS, &call.problem.bias},
                   {LABELS, &call.problem.token_scale},
                   {PROBABILITIES, &call.target.probabilities},
                   {TEACHER, &call.problem.weight},
                   {TEACHER, &call.teacher.input},
                   {TEACHER, &call.teacher.weight},
                   {LSTM, &call.lstm.input},
                   {LSTM, &call.lstm.kernel},
                   {LSTM, &call.lstm.recurrent_kernel},
                   {LSTM, &call.lstm.bias},
                   {LSTM, &call.lstm.update}};
    for (int index = 0; index < COUNT(changes); index++) {
        call = after_forward(changes[index].kind);
        const sg_tensor *tensor = changes[index].tensor;
        nudge(tensor, 0, sg_count(tensor, tensor->ndim));
        assert_refused(&call, "other values");
        call.context.check_values = 0;
        assert_int_equal(backward(&call), SG_OK);
    }
}

static void the_next_initial_state_may_take_the_place_of_the_last(void **state) {
    (void)state;
    arguments call = after_forward(LSTM);
    call.lstm.h0 = random_tensor(SG_FLOAT32, BATCH, UNITS, 1.0);
    assert_refused(&call, "other values");

    call = new_arguments(LSTM, SG_FLOAT32, SG_BACKEND_REFERENCE);
    assert_int_equal(forward(&call), SG_OK);
    nudge(&call.lstm.h0, 0, (int64_t)BATCH * UNITS);
    assert_refused(&call, "other values");

    call = after_forward(LSTM);
    const sg_tensor upstream = random_sequence(SG_FLOAT32, UNITS);
    sg_tensor found[2];
    for (int pass = 0; pass < 2; pass++) {
        found[pass] = new_tensor(SG_FLOAT32, UNITS, (int64_t)4 * UNITS);
        call.lstm_gradients.recurrent_kernel = found[pass];
        assert_int_equal(sg_lstm_backward(&call.lstm, &upstream, NULL, call.saved, call.saved_size,
                                          &call.lstm_gradients, &call.context),
                         SG_OK);
        nudge(&call.lstm.h0, 0, (int64_t)BATCH * UNITS);
    }
    assert_memory_equal(found[0].data, found[1].data, (size_t)tensor_bytes(&found[0]));
}

static void every_live_token_counts_and_no_ignored_one(void **state) {
    (void)state;
    for (int64_t token = 0; token < 10; token++) {
        arguments call = after_forward(LABELS);
        nudge(&call.problem.input, token * HIDDEN, (token + 1) * HIDDEN);
        const bool is_live = ((const int64_t *)call.problem.target.data)[token] >= 0;
        assert_int_equal(backward(&call), is_live ? SG_ERROR_VALUE : SG_OK);
    }
}

static sg_tensor stored_transposed(const sg_tensor *matrix) {
    const int64_t rows = matrix->shape[0];
    const int64_t columns = matrix->shape[1];
    sg_tensor copy = new_tensor(SG_FLOAT32, rows, columns);
    copy.strides[0] = 1;
    copy.strides[1] = rows;
    for (int64_t index = 0; index < rows * columns; index++) {
        sg_write_float(&copy, sg_offset(&copy, 2, index), sg_read_float(matrix, index));
    }
    return copy;
}

static void copies_of_the_state_and_of_the_tensors_will_do(void **state) {
    (void)state;
    for (family kind = LABELS; kind < FAMILIES; kind++) {
        arguments call = after_forward(kind);
        call.saved_size -= call.context.saved_unused;
        call.saved = memcpy(new_buffer(call.saved_size), call.saved, (size_t)call.saved_size);
        call.problem.input = stored_transposed(&call.problem.input);
        call.problem.weight = stored_transposed(&call.problem.weight);
        call.lstm.kernel = stored_transposed(&call.lstm.kernel);
        call.context.memory_budget /= 2;
        assert_int_equal(backward(&call), SG_OK);
    }
}

static void no_byte_is_left_over_from_before(void **state) {
    (void)state;
    for (int index = 0; index < 4 * FAMILIES; index++) {
        const sg_dtype dtype = index % 2 ? SG_BFLOAT16 : SG_FLOAT32;
        arguments first = new_arguments((family)(index / 4), dtype, index / 2 % 2);
        arguments second = first;
        second.saved = memset(new_buffer(SAVED), 0, SAVED);
        assert_int_equal(forward(&first), SG_OK);
        assert_int_equal(forward(&second), SG_OK);
        assert_in_range(first.context.saved_unused, 0, first.saved_size - SG_SAVED_LEAST(TOKENS));
        assert_memory_equal(first.saved, second.saved,
                            (size_t)(first.saved_size - first.context.saved_unused));
    }
}

static void the_context_of_the_first_release_is_checked_and_not_overrun(void **state) {
    (void)state;
    arguments call = new_arguments(LABELS, SG_FLOAT32, SG_BACKEND_NATIVE);
    call.context.struct_size = offsetof(sg_context, check_values);
    call.context.check_values = 0;
    call.context.saved_unused = -1;
    assert_int_equal(forward(&call), SG_OK);
    assert_int_equal(call.context.saved_unused, -1);
    nudge(&call.problem.input, 0, HIDDEN);
    assert_refused(&call, "other values");
}

int main(void) {
    struct CMUnitTest tests[] = {
        cmocka_unit_test(other_options_are_refused),
        cmocka_unit_test(other_values_are_refused_unless_that_is_turned_off),
        cmocka_unit_test(the_next_initial_state_may_take_the_place_of_the_last),
        cmocka_unit_test(every_live_token_counts_and_no_ignored_one),
        cmocka_unit_test(copies_of_the_state_and_of_the_tensors_will_do),
        cmocka_unit_test(no_byte_is_left_over_from_before),
        cmocka_unit_test(the_context_of_the_first_release_is_checked_and_not_overrun),
    };
    return run_on_each_isa(tests, COUNT(tests));
}
