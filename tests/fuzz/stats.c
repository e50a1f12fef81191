/* sg_forward, sg_backward and sg_forward_backward. */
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
    sg_coefficients coefficients;
    sg_token_stats stats;
    sg_gradients gradients;
    void *saved;
    int64_t saved_size;
} arguments;

static sg_status forward(void *data, sg_context *context) {
    const arguments *given = data;
    return sg_forward(&given->problem, &given->stats, given->saved, given->saved_size, context);
}

static sg_status backward(void *data, sg_context *context) {
    const arguments *given = data;
    return sg_backward(&given->problem, given->saved, given->saved_size, &given->coefficients,
                       &given->gradients, context);
}

static sg_status forward_backward(void *data, sg_context *context) {
    const arguments *given = data;
    return sg_forward_backward(&given->problem, &given->stats, &given->coefficients,
                               &given->gradients, context);
}

static sg_coefficients choose_coefficients(const fuzzed_problem *self) {
    sg_coefficients coefficients = sg_coefficients_default();
    coefficients.nll = new_doubles(self, !one_in(4), 1.0);
    coefficients.smooth = new_doubles(self, one_in(4), 1.0 / (double)self->vocab);
    coefficients.logsumexp = new_doubles(self, one_in(3), 1.0);
    coefficients.logsumexp_squared = new_doubles(self, one_in(3), 0.05);
    coefficients.entropy = new_doubles(self, one_in(3), 0.5);
    return coefficients;
}

static sg_token_stats new_stats(const fuzzed_problem *self, bool all, bool entropy) {
    sg_token_stats stats = sg_token_stats_default();
    stats.nll = new_doubles(self, all || !one_in(4), 0.0);
    stats.smooth = new_doubles(self, all || one_in(4), 0.0);
    stats.logsumexp = new_doubles(self, all || one_in(2), 0.0);
    stats.entropy = new_doubles(self, all || entropy || one_in(4), 0.0);
    stats.argmax = all || one_in(2) ? new_buffer(self->tokens * (int64_t)sizeof(int64_t)) : NULL;
    return stats;
}

/* Rounding may pick another of two nearly equal logits, so they are compared by their value. */
static double *nll_of(const fuzzed_problem *self, const int64_t *argmax) {
    arguments scored = {.problem = self->problem, .stats = sg_token_stats_default()};
    scored.problem.target = new_tensor(SG_INT64, shape_of(&self->problem.target), false);
    scored.problem.ignore_index = -1;
    scored.problem.shift = 0;
    for (int64_t token = 0; token < self->tokens; token++) {
        set_element(&scored.problem.target, token, (double)argmax[token]);
    }
    scored.stats.nll = new_doubles(self, true, 0.0);
    expect_success((call){forward, &scored, 0}, SG_BACKEND_REFERENCE);
    return scored.stats.nll;
}

static void expect_stats_close(const fuzzed_problem *self, const sg_token_stats *actual,
                               const sg_token_stats *expected) {
    const int64_t tokens = self->tokens;
    expect_doubles_close("nll", actual->nll, expected->nll, tokens, 1.0);
    expect_doubles_close("smooth", actual->smooth, expected->smooth, tokens, 1.0);
    expect_doubles_close("logsumexp", actual->logsumexp, expected->logsumexp, tokens, 1.0);
    expect_doubles_close("entropy", actual->entropy, expected->entropy, tokens, 1.0);
    if (actual->argmax != NULL &&
        memcmp(actual->argmax, expected->argmax, (size_t)tokens * 8) != 0) {
        expect_doubles_close("The argmax's nll", nll_of(self, actual->argmax),
                             nll_of(self, expected->argmax), tokens, 1.0);
    }
}

static void corrupt_saved(arguments *given, int64_t tokens) {
    switch (choose(6)) {
    case 0:
        given->saved_size = ONE_OF(int64_t, SG_SAVED_LEAST(tokens) - 1, 0, INT64_MIN);
        break;
    case 1:
        given->saved = one_in(2) ? NULL : (char *)given->saved + 4;
        break;
    case 2:
        given->saved = new_buffer(given->saved_size);
        break;
    case 3:
        corrupt_struct_size(&given->coefficients.struct_size);
        break;
    default:
        change_problem(&given->problem);
    }
}

static void check_refusals(const fuzzed_problem *self, arguments *given) {
    const call each = {ONE_OF(library_function, forward, backward, forward_backward), given, 0};
    if (each.function == backward) {
        expect_success((call){forward, given, 0}, SG_BACKEND_NATIVE);
    }
    if (one_in(4)) {
        expect_refusal_of_context(each);
        return;
    }
    if (each.function == backward && one_in(2)) {
        corrupt_saved(given, self->tokens);
    } else {
        corrupt_problem(&given->problem, each.function == forward ? NULL : &given->gradients);
    }
    expect_refusal(each, choose_context(SG_BACKEND_NATIVE));
}

void fuzz_stats(void) {
    const fuzzed_problem self = choose_problem(LABELS);
    arguments given = {.problem = self.problem, .coefficients = choose_coefficients(&self)};
    const int inputs = buffer_count();
    given.stats = new_stats(&self, false, given.coefficients.entropy != NULL);
    const int64_t logits = 4 * (self.tokens + 16) * (self.vocab + 192);
    given.saved_size = SG_SAVED_LEAST(self.tokens) + ONE_OF(int64_t, 0, choose(logits), logits);
    given.saved = new_buffer(given.saved_size);
    const int kept = buffer_count();
    given.gradients = new_gradients(&self, SG_BACKEND_NATIVE);
    if (one_in(4)) {
        check_refusals(&self, &given);
        return;
    }
    arguments expected = given;
    expected.stats = new_stats(&self, true, true);
    expected.gradients = new_gradients(&self, SG_BACKEND_REFERENCE);
    expect_success((call){forward_backward, &expected, inputs}, SG_BACKEND_REFERENCE);
    if (one_in(3)) {
        expect_success((call){forward_backward, &given, inputs}, SG_BACKEND_NATIVE);
        expect_gradients_close(&self, &given.gradients, &expected.gradients, 1.0);
    } else {
        /* Each call has a kernel set, a budget and threads of its own. */
        const sg_backend backend = one_in(16) ? SG_BACKEND_REFERENCE : SG_BACKEND_NATIVE;
        expect_all_written((call){forward, &given, inputs}, backend, given.saved, given.saved_size);
        for (int64_t repeat = choose(2); repeat >= 0; repeat--) {
            expect_success((call){backward, &given, kept}, backend);
            expect_gradients_close(&self, &given.gradients, &expected.gradients, 1.0);
        }
    }
    expect_stats_close(&self, &given.stats, &expected.stats);
}
