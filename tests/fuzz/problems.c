#include "problems.h"

#include <math.h>

#include "buffers.h"
#include "choices.h"
#include "expect.h"
#include "tensors.h"

static void choose_labels(fuzzed_problem *self, shape leading) {
    sg_problem *problem = &self->problem;
    problem->ignore_index = ONE_OF(int64_t, -100, -1, 0, self->vocab - 1, self->vocab + 1);
    problem->shift = leading.ndim == 0 || one_in(2) ? 0 : ONE_OF(int64_t, 1, 1, 1, 3, INT64_MAX);
    problem->target = new_tensor(one_in(2) ? SG_INT32 : SG_INT64, leading, true);
    const double ignored = ONE_OF(double, 0.0, 0.0, 0.0, 0.0, 0.2, 0.2, 0.2, 0.9, 1.0);
    for (int64_t token = 0; token < self->tokens; token++) {
        const double label = floor(random_fraction() * (double)self->vocab);
        set_element(&problem->target, token,
                    random_fraction() < ignored ? (double)problem->ignore_index : label);
    }
}

static void poison_ignored_rows(const fuzzed_problem *self) {
    const sg_problem *problem = &self->problem;
    const int64_t columns = self->hidden > 0 ? self->hidden : self->vocab;
    const int64_t length =
        problem->target.ndim > 0 ? problem->target.shape[problem->target.ndim - 1] : 1;
    for (int64_t token = 0; token < self->tokens; token++) {
        const bool ignored =
            problem->shift >= length - token % length ||
            get_element(&problem->target, token + problem->shift) == (double)problem->ignore_index;
        for (int64_t column = 0; ignored && column < columns; column++) {
            set_element(&problem->input, token * columns + column, NAN);
        }
    }
}

static double largest_weight(const fuzzed_problem *self) {
    return 4.0 / sqrt((double)self->hidden);
}

static void choose_operands(fuzzed_problem *self, shape size) {
    sg_problem *problem = &self->problem;
    const sg_dtype dtype = choose_dtype();
    const shape entries = {1, {self->vocab}};
    const double largest = self->hidden > 0 ? 1.0 : 4.0;
    size.sizes[size.ndim++] = self->hidden > 0 ? self->hidden : self->vocab;
    problem->input = random_tensor(dtype, size, -largest, largest);
    problem->weight = problem->bias = problem->class_weight = absent_tensor();
    if (self->hidden > 0) {
        const shape head = {2, {self->vocab, self->hidden}};
        problem->weight = random_tensor(one_in(6) ? choose_dtype() : dtype, head,
                                        -largest_weight(self), largest_weight(self));
    }
    if (self->hidden > 0 && one_in(2)) {
        problem->bias = random_tensor(one_in(6) ? choose_dtype() : dtype, entries, -1.0, 1.0);
    }
    if (one_in(3)) {
        problem->class_weight =
            random_tensor(one_in(4) ? SG_FLOAT64 : choose_dtype(), entries, 0.5, 1.5);
    }
}

static void choose_options(fuzzed_problem *self, shape leading) {
    sg_problem *problem = &self->problem;
    problem->logit_scale = ONE_OF(double, 1.0, 1.0, 1.0, 1.0, 0.3, -1.5, 1e-6, 0.0);
    problem->softcap = one_in(2) ? 0.0 : ONE_OF(double, 0.5, 3.0, 30.0, 1e20);
    problem->round_to = one_in(4) ? ONE_OF(int64_t, SG_BFLOAT16, SG_FLOAT16) : SG_NONE;
    problem->token_scale = absent_tensor();
    if (one_in(4)) {
        const shape size = one_in(2) ? leading : (shape){1, {self->tokens}};
        problem->token_scale = random_tensor(one_in(4) ? SG_FLOAT64 : choose_dtype(), size, -1, 1);
    }
}

sg_problem choose_teacher(const fuzzed_problem *student) {
    fuzzed_problem teacher = *student;
    shape leading = shape_of(&student->problem.input);
    leading.ndim--;
    teacher.hidden = 1 + choose(2 * student->hidden);
    choose_operands(&teacher, leading);
    choose_options(&teacher, leading);
    return teacher.problem;
}

fuzzed_problem choose_problem(target_kind kind) {
    const bool linear = !one_in(5);
    int64_t sizes[3] = {0};
    /* Only the largest problems are shared between threads. */
    choose_sizes(sizes, linear ? 3 : 2, one_in(40) ? 1 << 21 : 1 << (9 + choose(8)));
    fuzzed_problem self = {sg_problem_default(), one_in(40) ? 0 : sizes[0], sizes[2], sizes[1],
                           ONE_OF(int, 0, 1, 1, 1, 2, 3, 3, 4, 5, 6, 7, 7, 7)};
    const shape leading = choose_shape(self.tokens, SG_MAX_DIMS - 1);
    choose_operands(&self, leading);
    choose_labels(&self, leading);
    choose_options(&self, leading);
    self.problem.shift = kind == LABELS ? self.problem.shift : 0;
    if (kind == SOFT_TARGET && one_in(3)) {
        self.problem.target = absent_tensor();
    } else if (!shares_addresses(&self.problem.input)) {
        poison_ignored_rows(&self);
    }
    return self;
}

double *new_doubles(const fuzzed_problem *self, bool wanted, double size) {
    double *values = wanted ? new_buffer(self->tokens * (int64_t)sizeof *values) : NULL;
    for (int64_t token = 0; wanted && size > 0 && token < self->tokens; token++) {
        values[token] = size * (2.0 * random_fraction() - 1.0);
    }
    return values;
}

sg_gradients new_gradients(const fuzzed_problem *self, sg_backend backend) {
    const sg_problem *problem = &self->problem;
    const bool wide = backend == SG_BACKEND_REFERENCE;
    sg_gradients gradients = sg_gradients_default();
    gradients.input = new_output(&problem->input, self->wanted & 1, wide || one_in(3));
    gradients.weight = new_output(&problem->weight, self->wanted & 2, wide || one_in(3));
    gradients.bias = new_output(&problem->bias, self->wanted & 4, wide || one_in(3));
    return gradients;
}

void expect_gradients_close(const fuzzed_problem *self, const sg_gradients *actual,
                            const sg_gradients *expected, double coefficient) {
    const sg_problem *problem = &self->problem;
    const int64_t operands =
        problem->round_to != SG_NONE ? problem->round_to : problem->input.dtype;
    /* Only products of bfloat16 pairs round anything on the way. */
    const int64_t precision = self->hidden > 0 && operands == SG_BFLOAT16 ? operands : SG_FLOAT32;
    const double token = coefficient * fabs(problem->logit_scale);
    const double tokens = (double)self->tokens;
    const double hidden = sqrt((double)self->hidden);
    const double row = self->hidden > 0 ? largest_weight(self) * hidden / 2 : 1.0;
    /* The head's gradients sum over tokens, whose rounding errors may all have one sign. */
    const double column = token * (sqrt(tokens) + tokens / 4);
    expect_close("gradients.input", &actual->input, &expected->input, precision,
                 token * sqrt(tokens) * row);
    expect_close("gradients.weight", &actual->weight, &expected->weight, precision,
                 column * hidden);
    expect_close("gradients.bias", &actual->bias, &expected->bias, precision, column);
}
