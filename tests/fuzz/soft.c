/* sg_soft_forward, sg_soft_backward and sg_soft_forward_backward. */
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
    sg_problem teacher;
    sg_soft_target target; /* its `teacher` may point to another copy of these arguments */
    sg_soft_coefficients coefficients;
    sg_soft_stats stats;
    sg_gradients gradients;
    void *saved;
    int64_t saved_size;
} arguments;

static sg_status forward(void *data, sg_context *context) {
    const arguments *given = data;
    return sg_soft_forward(&given->problem, &given->target, &given->stats, given->saved,
                           given->saved_size, context);
}

static sg_status backward(void *data, sg_context *context) {
    const arguments *given = data;
    return sg_soft_backward(&given->problem, &given->target, given->saved, given->saved_size,
                            &given->coefficients, &given->gradients, context);
}

static sg_status forward_backward(void *data, sg_context *context) {
    const arguments *given = data;
    return sg_soft_forward_backward(&given->problem, &given->target, &given->stats,
                                    &given->coefficients, &given->gradients, context);
}

/* ---- The arguments --------------------------------------------------------------------------- */

/* The problem with `count` values for each token, as new_doubles counts them. */
static fuzzed_problem times(fuzzed_problem self, int64_t count) {
    self.tokens *= count;
    return self;
}

static void choose_ids(const fuzzed_problem *self, arguments *given) {
    const int64_t count = ONE_OF(int64_t, 0, 1, 2, 5, 40);
    const fuzzed_problem all = times(*self, count);
    int64_t *ids = new_buffer(all.tokens * (int64_t)sizeof *ids);
    for (int64_t index = 0; index < all.tokens; index++) {
        ids[index] = (int64_t)(random_fraction() * (double)(self->vocab + 1)) - 1;
    }
    given->target.ids = ids;
    given->target.id_count = count;
    given->coefficients.logprobs = new_doubles(&all, !one_in(5), 1.0 / fmax((double)count, 1.0));
}

static void choose_probabilities(const fuzzed_problem *self, arguments *given) {
    shape size = shape_of(&self->problem.input);
    size.sizes[size.ndim - 1] = self->vocab;
    given->problem.class_weight = self->problem.class_weight;
    given->target.probabilities =
        random_tensor(one_in(5) ? SG_FLOAT64 : choose_dtype(), size, 0.0, 2 / (double)self->vocab);
    given->target.label_smoothing = ONE_OF(double, 0.0, 0.0, 0.1, 1.0);
}

static void choose_target(const fuzzed_problem *self, arguments *given) {
    const int64_t kind = choose(self->hidden > 0 ? 4 : 2);
    given->problem.class_weight = given->target.probabilities = absent_tensor();
    if (kind == 0) {
        choose_ids(self, given);
    } else if (kind == 1) {
        choose_probabilities(self, given);
    } else {
        /* A teacher that nearly agrees takes the path in float64. */
        given->teacher = kind == 2 ? choose_teacher(self) : given->problem;
        given->teacher.logit_scale *= ONE_OF(double, 1.0, 1.0001, 1.01);
        given->target.teacher = &given->teacher;
        given->target.divergence = choose(3);
        given->target.beta = ONE_OF(double, 0.5, 0.1, 0.999);
    }
    given->target.z_loss = one_in(3) ? 0.01 : 0.0;
    given->coefficients.loss = new_doubles(self, !one_in(5), 1.0);
    given->coefficients.entropy = new_doubles(self, one_in(3), 0.5);
}

static int64_t *new_integers(int64_t count) {
    return new_buffer(count * (int64_t)sizeof(int64_t));
}

static void add_stats(const fuzzed_problem *self, arguments *given, int64_t top_k, bool all) {
    const fuzzed_problem ids = times(*self, given->target.id_count);
    const fuzzed_problem top = times(*self, top_k);
    sg_soft_stats *stats = &given->stats;
    *stats = sg_soft_stats_default();
    stats->loss = new_doubles(self, all || !one_in(4), 0.0);
    stats->entropy = new_doubles(self, all || one_in(2), 0.0);
    stats->mean_logit = new_doubles(self, all || one_in(2), 0.0);
    stats->log_sum_squares = new_doubles(self, all || one_in(2), 0.0);
    stats->logprobs = new_doubles(&ids, all || !one_in(4), 0.0);
    stats->argmax = all || one_in(2) ? new_integers(self->tokens) : NULL;
    stats->top_k = top_k;
    stats->top_ids = new_integers(top.tokens);
    stats->top_logprobs = new_doubles(&top, true, 0.0);
}

static void add_gradients(const fuzzed_problem *self, arguments *given, bool of_probabilities,
                          sg_backend backend) {
    const sg_tensor *probabilities = &given->target.probabilities;
    const bool wide = backend == SG_BACKEND_REFERENCE || probabilities->dtype == SG_FLOAT64;
    given->gradients = new_gradients(self, backend);
    given->gradients.probabilities = new_output(probabilities, of_probabilities, wide || one_in(3));
}

/* ---- Comparing ------------------------------------------------------------------------------- */

/* The reference's log-probabilities of `count` ids for each token. */
static double *logprobs_of(const fuzzed_problem *self, const int64_t *ids, int64_t count) {
    const fuzzed_problem all = times(*self, count);
    arguments scored = {.problem = self->problem,
                        .target = sg_soft_target_default(),
                        .stats = sg_soft_stats_default()};
    scored.problem.class_weight = absent_tensor();
    scored.target.ids = ids;
    scored.target.id_count = count;
    scored.stats.logprobs = new_doubles(&all, true, 0.0);
    expect_success((call){forward, &scored, 0}, SG_BACKEND_REFERENCE);
    return scored.stats.logprobs;
}

/* Rounding may pick another of two nearly equal logits, so ids are compared by their values. */
static void expect_ids_close(const fuzzed_problem *self, const char *name, const int64_t *actual,
                             const int64_t *expected, int64_t count) {
    const int64_t total = self->tokens * count;
    if (actual == NULL || memcmp(actual, expected, (size_t)total * sizeof *actual) == 0) {
        return;
    }
    for (int64_t at = 0; at < total; at++) {
        for (int64_t earlier = at - at % count; earlier < at; earlier++) {
            EXPECT(actual[at] < 0 || actual[at] != actual[earlier], "%s repeats an id.", name);
        }
    }
    expect_doubles_close(name, logprobs_of(self, actual, count), logprobs_of(self, expected, count),
                         total, 1.0);
}

static void compare(const fuzzed_problem *self, const arguments *given, const arguments *exact) {
    const sg_soft_stats *actual = &given->stats;
    const sg_soft_stats *expected = &exact->stats;
    const int64_t tokens = self->tokens;
    expect_doubles_close("loss", actual->loss, expected->loss, tokens, 1.0);
    expect_doubles_close("entropy", actual->entropy, expected->entropy, tokens, 1.0);
    expect_doubles_close("mean_logit", actual->mean_logit, expected->mean_logit, tokens, 1.0);
    expect_doubles_close("log_sum_squares", actual->log_sum_squares, expected->log_sum_squares,
                         tokens, 1.0);
    expect_doubles_close("logprobs", actual->logprobs, expected->logprobs,
                         tokens * given->target.id_count, 1.0);
    expect_doubles_close("top_logprobs", actual->top_logprobs, expected->top_logprobs,
                         tokens * actual->top_k, 1.0);
    expect_ids_close(self, "argmax", actual->argmax, expected->argmax, 1);
    expect_ids_close(self, "top_ids", actual->top_ids, expected->top_ids, actual->top_k);
    expect_gradients_close(self, &given->gradients, &exact->gradients, 1.0);
    expect_close("gradients.probabilities", &given->gradients.probabilities,
                 &exact->gradients.probabilities, SG_FLOAT32, sqrt((double)tokens));
}

/* ---- Refusals -------------------------------------------------------------------------------- */

static void corrupt_target(const fuzzed_problem *self, arguments *given) {
    sg_soft_target *target = &given->target;
    const int64_t fault = choose(7);
    if (fault == 0) {
        target->id_count = ONE_OF(int64_t, -1, SG_MAX_SIZE + 1, INT64_MAX, INT64_MIN);
    } else if (fault == 1) {
        corrupt_tensor(&target->probabilities, FIXED_SHAPE);
    } else if (fault == 2) {
        *(one_in(2) ? &target->label_smoothing : &target->z_loss) =
            ONE_OF(double, choose_non_finite(), -1e-9, 1e39);
    } else if (fault == 3 && target->teacher != NULL) {
        target->divergence = ONE_OF(int64_t, -1, 3, (int64_t)1 << 32, SG_DIVERGENCE_JSD);
        target->beta = ONE_OF(double, 0.0, 1.0, choose_non_finite());
    } else if (fault == 4 && target->teacher != NULL) {
        corrupt_tensor(one_in(2) ? &given->teacher.input : &given->teacher.weight, FIXED_SHAPE);
    } else if (fault == 5 && self->tokens * target->id_count > 0) {
        given->problem.target = absent_tensor();
        ((int64_t *)target->ids)[choose(self->tokens * target->id_count)] =
            ONE_OF(int64_t, -2, self->vocab, (int64_t)1 << 32);
    } else {
        corrupt_struct_size(&target->struct_size);
    }
}

static void corrupt_stats(const fuzzed_problem *self, arguments *given) {
    if (self->tokens > 0 && one_in(2)) {
        given->stats.loss = given->stats.entropy = new_doubles(self, true, 0.0);
    } else {
        given->stats.top_k = ONE_OF(int64_t, -1, self->vocab + 1, INT64_MAX);
    }
}

/* Makes the saved state that of another problem, or none at all. */
static void corrupt_saved(arguments *given, int64_t tokens) {
    const int64_t fault = choose(5);
    if (fault == 0) {
        given->saved_size = ONE_OF(int64_t, SG_SOFT_SAVED_LEAST(tokens) - 1, 0, INT64_MIN);
    } else if (fault == 1) {
        given->saved = one_in(2) ? NULL : new_buffer(given->saved_size);
    } else if (fault == 2) {
        given->target.z_loss += 0.5;
    } else {
        const bool of_teacher = given->target.teacher != NULL && one_in(2);
        change_problem(of_teacher ? &given->teacher : &given->problem);
    }
}

static void check_refusals(const fuzzed_problem *self, arguments *given) {
    const call each = {ONE_OF(library_function, forward, backward, forward_backward), given, 0};
    if (each.function == backward) {
        expect_success((call){forward, given, 0}, SG_BACKEND_NATIVE);
    }
    const int64_t fault = choose(7);
    if (fault == 0) {
        expect_refusal_of_context(each);
        return;
    }
    if (fault <= 2) {
        corrupt_target(self, given);
    } else if (fault <= 4) {
        each.function == backward ? corrupt_saved(given, self->tokens) : corrupt_stats(self, given);
    } else {
        corrupt_problem(&given->problem, each.function == forward ? NULL : &given->gradients);
    }
    expect_refusal(each, choose_context(SG_BACKEND_NATIVE));
}

void fuzz_soft(void) {
    const fuzzed_problem self = choose_problem(SOFT_TARGET);
    arguments given = {.problem = self.problem,
                       .target = sg_soft_target_default(),
                       .coefficients = sg_soft_coefficients_default()};
    choose_target(&self, &given);
    const int inputs = buffer_count();
    const int64_t top_k = one_in(2) ? 0 : 1 + choose(ONE_OF(int64_t, 3, 3, 200)) % self.vocab;
    const int64_t rows = 8 * self.tokens * (self.vocab + 64);
    const bool of_probabilities = one_in(2);
    arguments expected = given;
    add_stats(&self, &given, top_k, false);
    given.saved_size =
        SG_SOFT_SAVED_LEAST(self.tokens) + ONE_OF(int64_t, 0, choose(rows / 2 + 1), rows);
    given.saved = new_buffer(given.saved_size);
    const int kept = buffer_count();
    add_gradients(&self, &given, of_probabilities, SG_BACKEND_NATIVE);
    if (one_in(4)) {
        check_refusals(&self, &given);
        return;
    }
    add_stats(&self, &expected, top_k, true);
    add_gradients(&self, &expected, of_probabilities, SG_BACKEND_REFERENCE);
    expect_success((call){forward_backward, &expected, inputs}, SG_BACKEND_REFERENCE);
    call last = {forward_backward, &given, inputs};
    const sg_backend backend = one_in(16) ? SG_BACKEND_REFERENCE : SG_BACKEND_NATIVE;
    if (!one_in(3)) {
        expect_all_written((call){forward, &given, inputs}, backend, given.saved, given.saved_size);
        last = (call){backward, &given, kept};
    }
    expect_success(last, backend);
    compare(&self, &given, &expected);
    if (backend == SG_BACKEND_NATIVE && one_in(4)) {
        expect_no_trace_of_threads(last);
    }
}
