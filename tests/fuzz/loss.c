/* sg_linear_cross_entropy and sg_cross_entropy. */
#include <math.h>

#include "buffers.h"
#include "calls.h"
#include "cases.h"
#include "choices.h"
#include "corrupt.h"
#include "expect.h"
#include "problems.h"
#include "tensors.h"

typedef struct arguments {
    sg_problem problem;
    sg_loss loss;
    sg_gradients gradients;
    bool linear;
} arguments;

static sg_status cross_entropy(void *data, sg_context *context) {
    arguments *given = data;
    return (given->linear ? sg_linear_cross_entropy : sg_cross_entropy)(
        &given->problem, &given->loss, &given->gradients, context);
}

static sg_loss choose_loss(const fuzzed_problem *self) {
    static const double DIVISORS[] = {0.0, 7.0, -2.0};
    sg_loss loss = sg_loss_default();
    loss.reduction = choose(3);
    loss.label_smoothing = ONE_OF(double, 0.0, 0.0, 0.0, 0.1, 1.0);
    loss.z_loss = one_in(3) ? 0.01 : 0.0;
    loss.upstream = ONE_OF(double, 1.0, 1.0, -0.5, 1e-6, 0.0);
    if (loss.reduction == SG_REDUCTION_MEAN && one_in(3)) {
        loss.divisor = &DIVISORS[choose(COUNT(DIVISORS))];
    }
    const bool has_mean = loss.reduction == SG_REDUCTION_MEAN && loss.divisor == NULL;
    loss.token_weight = absent_tensor();
    if (one_in(2)) {
        loss.token_weight = random_tensor(one_in(4) ? SG_FLOAT64 : choose_dtype(),
                                          shape_of(&self->problem.target), has_mean ? 0 : -1, 1);
    }
    loss.token_upstream = new_doubles(self, loss.reduction == SG_REDUCTION_NONE && one_in(2), 1.0);
    return loss;
}

static void corrupt_loss(arguments *given) {
    static double divisor;
    sg_loss *loss = &given->loss;
    switch (choose(7)) {
    case 0:
        loss->reduction = ONE_OF(int64_t, -1, 3, (int64_t)1 << 32);
        break;
    case 1:
        loss->label_smoothing = ONE_OF(double, choose_non_finite(), -1e-9, 1.001);
        break;
    case 2:
        loss->z_loss = ONE_OF(double, choose_non_finite(), -1e-9);
        break;
    case 3:
        divisor = loss->reduction == SG_REDUCTION_MEAN ? choose_non_finite() : 2.0;
        loss->divisor = &divisor;
        break;
    case 4:
        corrupt_tensor(&loss->token_weight, FIXED_SHAPE);
        break;
    case 5:
        corrupt_struct_size(one_in(2) ? &loss->struct_size : &given->gradients.struct_size);
        break;
    default:
        given->linear = !given->linear;
    }
}

static void compare(const fuzzed_problem *self, const arguments *actual) {
    arguments expected = *actual;
    expected.gradients = new_gradients(self, SG_BACKEND_REFERENCE);
    expected.loss.token_loss = new_doubles(self, true, 0.0);
    expect_success((call){cross_entropy, &expected, 0}, SG_BACKEND_REFERENCE);
    const sg_loss *loss = &expected.loss;
    const double share = loss->denominator != 0 ? 1.0 / fabs(loss->denominator) : 0.0;
    const double terms = (double)loss->live_tokens * share;
    EXPECT(actual->loss.live_tokens == loss->live_tokens, "live_tokens is wrong.");
    expect_near("denominator", actual->loss.denominator, loss->denominator, 0.0);
    expect_doubles_close("value", &actual->loss.value, &loss->value, 1, terms);
    expect_doubles_close("token_loss", actual->loss.token_loss, loss->token_loss, self->tokens,
                         1.0);
    expect_gradients_close(self, &actual->gradients, &expected.gradients,
                           fabs(loss->upstream) * share);
}

void fuzz_loss(void) {
    const fuzzed_problem self = choose_problem(LABELS);
    arguments given = {self.problem, choose_loss(&self), .linear = self.hidden > 0};
    const call loss = {cross_entropy, &given, buffer_count()};
    given.gradients = new_gradients(&self, SG_BACKEND_NATIVE);
    given.loss.token_loss =
        new_doubles(&self, given.loss.reduction == SG_REDUCTION_NONE || one_in(2), 0.0);
    given.loss.value = NAN;
    const int64_t fault = choose(12);
    if (fault > 3) {
        expect_success(loss, SG_BACKEND_NATIVE);
        compare(&self, &given);
        if (one_in(4)) {
            expect_no_trace_of_threads(loss);
        }
        return;
    }
    if (fault == 0) {
        expect_refusal_of_context(loss);
    } else {
        fault == 1 ? corrupt_loss(&given) : corrupt_problem(&given.problem, &given.gradients);
        expect_refusal(loss, choose_context((sg_backend)choose(2)));
    }
    EXPECT(isnan(given.loss.value), "A refused call set loss.value.");
}
