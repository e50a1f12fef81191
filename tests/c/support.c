#include "support.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { GUARD = 64, GUARD_BYTE = 0xA5, MOST_BUFFERS = 1 << 16, MOST_TESTS = 64, ALL_SKIPPED = 77 };

static struct {
    unsigned char *start;
    int64_t bytes;
} buffers[MOST_BUFFERS];
static int buffer_count;
static uint64_t random_state;
static const char *isa_under_test;

static bool is_filled(const unsigned char *start, int64_t bytes, int value) {
    for (int64_t index = 0; index < bytes; index++) {
        if (start[index] != value) {
            return false;
        }
    }
    return true;
}

void *new_buffer(int64_t bytes) {
    unsigned char *start = malloc((size_t)(GUARD + bytes + GUARD));
    if (start == NULL || buffer_count == MOST_BUFFERS) {
        abort();
    }
    memset(start, GUARD_BYTE, (size_t)(GUARD + bytes + GUARD));
    memset(start + GUARD, 0xFF, (size_t)bytes);
    buffers[buffer_count].start = start;
    buffers[buffer_count++].bytes = bytes;
    return start + GUARD;
}

bool is_untouched(const void *buffer, int64_t bytes) {
    return is_filled(buffer, bytes, 0xFF);
}

static int seed(void **state) {
    (void)state;
    random_state = 1;
    return 0;
}

static int check_guards(void **state) {
    (void)state;
    bool intact = true;
    while (buffer_count > 0) {
        unsigned char *start = buffers[--buffer_count].start;
        intact &= is_filled(start, GUARD, GUARD_BYTE);
        intact &= is_filled(start + GUARD + buffers[buffer_count].bytes, GUARD, GUARD_BYTE);
        free(start);
    }
    return intact ? 0 : -1;
}

int64_t random_below(int64_t limit) {
    random_state = random_state * 6364136223846793005U + 1442695040888963407U;
    return (int64_t)(random_state >> 33) % limit;
}

double random_normal(void) {
    const int64_t half = 1 << 24;
    int64_t sum = -3 * half;
    for (int term = 0; term < 3; term++) {
        sum += random_below(2 * half);
    }
    return (double)sum / (double)half;
}

sg_tensor new_tensor(sg_dtype dtype, int64_t rows, int64_t columns) {
    void *data = new_buffer((rows > 0 ? rows : 1) * columns * sg_dtype_size(dtype));
    return rows > 0 ? sg_matrix(data, dtype, rows, columns) : sg_vector(data, dtype, columns);
}

sg_tensor random_tensor(sg_dtype dtype, int64_t rows, int64_t columns, double deviation) {
    const sg_tensor tensor = new_tensor(dtype, rows, columns);
    for (int64_t index = 0; index < sg_count(&tensor, tensor.ndim); index++) {
        sg_write_float(&tensor, index, deviation * random_normal());
    }
    return tensor;
}

int64_t tensor_bytes(const sg_tensor *tensor) {
    return sg_present(tensor) ? sg_count(tensor, tensor->ndim) * sg_dtype_size(tensor->dtype) : 0;
}

static sg_tensor new_gradient(const sg_tensor *of, bool wanted, sg_dtype dtype) {
    if (!wanted || !sg_present(of)) {
        return (sg_tensor){0};
    }
    return new_tensor(dtype != SG_NONE ? dtype : (sg_dtype)of->dtype,
                      of->ndim > 1 ? of->shape[0] : 0, of->shape[of->ndim - 1]);
}

sg_gradients new_gradients(const sg_problem *problem, int which, sg_dtype dtype) {
    sg_gradients gradients = sg_gradients_default();
    gradients.input = new_gradient(&problem->input, which & INPUT, dtype);
    gradients.weight = new_gradient(&problem->weight, which & WEIGHT, dtype);
    gradients.bias = new_gradient(&problem->bias, which & BIAS, dtype);
    return gradients;
}

sg_problem random_problem(sg_dtype dtype, int64_t tokens, int64_t hidden, int64_t vocab) {
    sg_problem problem = sg_problem_default();
    problem.input =
        random_tensor(dtype, tokens, hidden > 0 ? hidden : vocab, hidden > 0 ? 1.0 : 2.0);
    if (hidden > 0) {
        problem.weight = random_tensor(dtype, vocab, hidden, 2.0 / sqrt((double)hidden));
        problem.bias = random_tensor(dtype, 0, vocab, 0.5);
    }
    problem.target = new_tensor(SG_INT64, 0, tokens);
    for (int64_t token = 0; token < tokens; token++) {
        ((int64_t *)problem.target.data)[token] = token % 5 == 3 ? -100 : random_below(vocab);
    }
    return problem;
}

void assert_near(double actual, double expected, double tolerance) {
    if (!(fabs(actual - expected) <= tolerance)) {
        fail_msg("%.9g is not within %.3g of %.9g", actual, tolerance, expected);
    }
}

void assert_tensors_close(const sg_tensor *actual, const sg_tensor *expected, double tolerance) {
    assert_int_equal(sg_present(actual), sg_present(expected));
    double error = 0.0;
    double size = 0.0;
    for (int64_t index = 0; sg_present(actual) && index < sg_count(actual, actual->ndim); index++) {
        const double value = sg_read_float(actual, sg_offset(actual, actual->ndim, index));
        const double wanted = sg_read_float(expected, sg_offset(expected, expected->ndim, index));
        error += (value - wanted) * (value - wanted);
        size += wanted * wanted;
    }
    assert_near(sqrt(error), 0.0, tolerance * sqrt(size));
}

sg_context test_context(void) {
    sg_context context = sg_context_default();
    context.isa = isa_under_test;
    return context;
}

sg_call test_call(void) {
    sg_call call;
    sg_context context = test_context();
    assert_int_equal(sg_call_begin(&call, &context), SG_OK);
    call.caller = NULL;
    return call;
}

static bool is_available(const char *isa) {
    for (int32_t index = 0; sg_available_isa(index) != NULL; index++) {
        if (strcmp(isa, sg_available_isa(index)) == 0) {
            return true;
        }
    }
    return false;
}

static void skip_test(void **state) {
    (void)state;
    skip();
}

static int run_group(const struct CMUnitTest *tests, int count, bool available) {
    struct CMUnitTest group[MOST_TESTS];
    if (count > MOST_TESTS) {
        abort();
    }
    for (int index = 0; index < count; index++) {
        group[index] = tests[index];
        group[index].test_func = available ? tests[index].test_func : skip_test;
        group[index].setup_func = seed;
        group[index].teardown_func = check_guards;
    }
    printf("Kernel set: %s%s\n", isa_under_test, available ? "" : ", which cannot run here");
    return _cmocka_run_group_tests(isa_under_test, group, (size_t)count, NULL, NULL);
}

int run_on_each_isa(const struct CMUnitTest *tests, int count) {
    /* An emulated run names the set that it is there to test, so that it cannot pass without it. */
    const char *best = getenv("SUREGRAD_TEST_BEST_ISA");
    int failures = best != NULL && strcmp(best, sg_available_isa(0)) != 0;
    const char *only = getenv("SUREGRAD_TEST_ISA");
    bool ran = false;
    char names[] = TEST_ISA_NAMES;
    for (char *isa = strtok(names, ","); isa != NULL; isa = strtok(NULL, ",")) {
        if (only == NULL || strcmp(only, isa) == 0) {
            isa_under_test = isa;
            failures += run_group(tests, count, is_available(isa));
            ran |= is_available(isa);
        }
    }
    isa_under_test = NULL;
    return failures != 0 ? EXIT_FAILURE : ran ? EXIT_SUCCESS : ALL_SKIPPED;
}
