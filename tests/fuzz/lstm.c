/* sg_lstm_forward and sg_lstm_backward. */
#include <math.h>

#include "buffers.h"
#include "calls.h"
#include "cases.h"
#include "choices.h"
#include "corrupt.h"
#include "expect.h"
#include "tensors.h"

typedef struct arguments {
    sg_lstm lstm;
    sg_tensor of_h;
    sg_tensor of_c;
    sg_tensor h;
    sg_tensor c;
    sg_lstm_gradients gradients;
    void *saved;
    int64_t saved_size;
} arguments;

static sg_status forward(void *data, sg_context *context) {
    const arguments *given = data;
    return sg_lstm_forward(&given->lstm, &given->h, &given->c, given->saved, given->saved_size,
                           context);
}

static sg_status backward(void *data, sg_context *context) {
    const arguments *given = data;
    return sg_lstm_backward(&given->lstm, &given->of_h, &given->of_c, given->saved,
                            given->saved_size, &given->gradients, context);
}

static sg_tensor optional(sg_dtype dtype, shape size, double low) {
    return one_in(3) ? absent_tensor() : random_tensor(dtype, size, low, 1.0);
}

/* The weights are small enough for errors to fade along a sequence, even where they are all equal.
 */
static arguments choose_layer(void) {
    int64_t sizes[4];
    do {
        choose_sizes(sizes, 4, one_in(20) ? 1 << 15 : 1 << 10);
    } while (sizes[0] * sizes[1] * sizes[3] * sizes[3] > 1 << 17);
    const int64_t time = one_in(30) ? 0 : sizes[0];
    const int64_t batch = one_in(30) ? 0 : sizes[1];
    const int64_t inputs = sizes[2];
    const int64_t hidden = sizes[3];
    const shape state = {2, {batch, hidden}};
    const shape states = {3, {time, batch, hidden}};
    const double on_input = 1.0 / (double)inputs;
    const double on_h = 0.25 / (double)hidden;
    const sg_dtype dtype = choose_dtype();
    arguments given = {.lstm = sg_lstm_default()};
    sg_lstm *lstm = &given.lstm;
    lstm->input = random_tensor(dtype, (shape){3, {time, batch, inputs}}, -1.0, 1.0);
    lstm->kernel = random_tensor(dtype, (shape){2, {inputs, 4 * hidden}}, -on_input, on_input);
    lstm->recurrent_kernel = random_tensor(dtype, (shape){2, {hidden, 4 * hidden}}, -on_h, on_h);
    lstm->bias = random_tensor(dtype, (shape){1, {4 * hidden}}, -0.5, 0.5);
    lstm->h0 = optional(dtype, state, -1.0);
    lstm->c0 = optional(dtype, state, -1.0);
    lstm->update = optional(one_in(4) ? SG_FLOAT64 : choose_dtype(), states, 0.25);
    given.of_h = optional(one_in(3) ? SG_FLOAT32 : dtype, states, -1.0);
    given.of_c = optional(one_in(3) ? SG_FLOAT32 : dtype, states, -1.0);
    given.saved_size = SG_LSTM_SAVED(time, batch, hidden);
    return given;
}

static void add_outputs(arguments *given, int64_t wanted, bool wide) {
    const sg_lstm *lstm = &given->lstm;
    sg_tensor states = lstm->input;
    states.shape[2] = lstm->recurrent_kernel.shape[0];
    const sg_tensor state = sg_matrix(NULL, states.dtype, states.shape[1], states.shape[2]);
    sg_lstm_gradients *out = &given->gradients;
    *out = sg_lstm_gradients_default();
    const sg_tensor *models[] = {
        &states,     &states, &lstm->input, &lstm->kernel, &lstm->recurrent_kernel,
        &lstm->bias, &state,  &state};
    sg_tensor *outputs[] = {
        &given->h,  &given->c, &out->input, &out->kernel, &out->recurrent_kernel,
        &out->bias, &out->h0,  &out->c0};
    given->saved = new_buffer(given->saved_size);
    for (int index = 0; index < COUNT(outputs); index++) {
        *outputs[index] = new_output(models[index], wanted >> index & 1, wide || one_in(3));
    }
}

/* Each element is a sum of terms whose sizes add up to about `terms` at most. */
static void expect_part_close(const char *name, const sg_tensor *actual, const sg_tensor *expected,
                              const sg_lstm *lstm, double terms) {
    const int64_t precision = lstm->input.dtype == SG_BFLOAT16 ? SG_BFLOAT16 : SG_FLOAT32;
    const double size = sqrt((double)element_count(actual)) * terms;
    expect_close(name, actual, expected, precision, size / 2);
}

static void compare(const arguments *actual, const arguments *expected) {
    const sg_lstm *lstm = &actual->lstm;
    const sg_lstm_gradients *found = &actual->gradients;
    const sg_lstm_gradients *wanted = &expected->gradients;
    const double tokens = (double)(lstm->input.shape[0] * lstm->input.shape[1]);
    const double fan_out = (double)lstm->recurrent_kernel.shape[0] / (double)lstm->input.shape[2];
    expect_part_close("h", &actual->h, &expected->h, lstm, 1);
    expect_part_close("c", &actual->c, &expected->c, lstm, 1);
    expect_part_close("gradients.input", &found->input, &wanted->input, lstm, fan_out);
    expect_part_close("gradients.kernel", &found->kernel, &wanted->kernel, lstm, tokens);
    expect_part_close("gradients.recurrent_kernel", &found->recurrent_kernel,
                      &wanted->recurrent_kernel, lstm, tokens);
    expect_part_close("gradients.bias", &found->bias, &wanted->bias, lstm, tokens);
    expect_part_close("gradients.h0", &found->h0, &wanted->h0, lstm, 1);
    expect_part_close("gradients.c0", &found->c0, &wanted->c0, lstm, 1);
}

static void corrupt(arguments *given, bool is_forward) {
    sg_lstm *lstm = &given->lstm;
    sg_lstm_gradients *out = &given->gradients;
    const int64_t fault = choose(7);
    if (fault == 0) {
        corrupt_tensor(&lstm->input, ANY_SHAPE);
    } else if (fault <= 2) {
        corrupt_tensor(ONE_OF(sg_tensor *, &lstm->kernel, &lstm->recurrent_kernel, &lstm->bias,
                              &lstm->h0, &lstm->c0, &lstm->update),
                       FIXED_SHAPE);
    } else if (fault == 3) {
        given->saved_size = ONE_OF(int64_t, given->saved_size - 1, 0, INT64_MIN);
    } else if (is_forward) {
        corrupt_tensor(one_in(2) ? &given->h : &given->c, OUTPUT);
    } else if (fault == 4) {
        given->saved = one_in(2) ? NULL : new_buffer(given->saved_size);
    } else if (fault == 5) {
        corrupt_tensor(one_in(2) ? &given->of_h : &given->of_c, FIXED_SHAPE);
    } else {
        corrupt_tensor(ONE_OF(sg_tensor *, &out->input, &out->kernel, &out->recurrent_kernel,
                              &out->bias, &out->h0, &out->c0),
                       OUTPUT);
    }
}

/* Each argument stays valid by itself. Returns false if it could change nothing. */
static bool mismatch(arguments *given, bool is_forward) {
    const sg_lstm *lstm = &given->lstm;
    sg_lstm_gradients *out = &given->gradients;
    const sg_tensor *input =
        ONE_OF(const sg_tensor *, &lstm->input, &lstm->kernel, &lstm->recurrent_kernel, &lstm->bias,
               &lstm->h0, &lstm->c0, &lstm->update);
    if (is_forward) {
        return make_overlap(&given->h, one_in(3) ? &given->c : input);
    }
    if (one_in(2)) {
        return change_values(input);
    }
    return make_overlap(ONE_OF(sg_tensor *, &out->input, &out->kernel, &out->h0),
                        ONE_OF(const sg_tensor *, input, &given->of_h, &out->bias, &out->c0));
}

static void check_refusals(arguments *given) {
    const call each = {one_in(2) ? forward : backward, given, 0};
    if (each.function == backward) {
        expect_success((call){forward, given, 0}, SG_BACKEND_NATIVE);
    }
    if (one_in(4)) {
        expect_refusal_of_context(each);
    } else {
        if (!one_in(3) || !mismatch(given, each.function == forward)) {
            corrupt(given, each.function == forward);
        }
        expect_refusal(each, choose_context(SG_BACKEND_NATIVE));
    }
}

void fuzz_lstm(void) {
    arguments given = choose_layer();
    arguments expected = given;
    const int inputs = buffer_count();
    const int64_t wanted = one_in(3) ? 0xFF : choose(0x100);
    add_outputs(&given, wanted, false);
    if (one_in(4)) {
        check_refusals(&given);
        return;
    }
    add_outputs(&expected, wanted, true);
    expect_success((call){forward, &expected, inputs}, SG_BACKEND_REFERENCE);
    expect_success((call){backward, &expected, inputs}, SG_BACKEND_REFERENCE);
    expect_all_written((call){forward, &given, inputs}, SG_BACKEND_NATIVE, given.saved,
                       given.saved_size);
    expect_success((call){backward, &given, inputs + 1}, SG_BACKEND_NATIVE);
    if (one_in(3)) {
        given.saved = NULL;
        expect_success((call){forward, &given, inputs}, SG_BACKEND_NATIVE);
    }
    compare(&given, &expected);
    if (one_in(4)) {
        expect_no_trace_of_threads(
            (call){given.saved != NULL ? backward : forward, &given, inputs});
    }
}
