/* Guarded buffers, seeded data and comparisons for the C tests. */
#ifndef SG_TESTS_SUPPORT_H
#define SG_TESTS_SUPPORT_H

#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "runtime/tensor.h"
#include "suregrad.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

/* Bytes of 0xFF, which is NaN in every float dtype, between guards. They last until the test ends,
 * when the guards are checked. */
void *new_buffer(int64_t bytes);
bool is_untouched(const void *buffer, int64_t bytes);

/* Roughly normal, with a deviation of 1. */
double random_normal(void);
int64_t random_below(int64_t limit);

/* A vector if `rows` is 0. */
sg_tensor new_tensor(sg_dtype dtype, int64_t rows, int64_t columns);
sg_tensor random_tensor(sg_dtype dtype, int64_t rows, int64_t columns, double deviation);
int64_t tensor_bytes(const sg_tensor *tensor);

/* Gradients of the given dtype (SG_NONE: each tensor's own), for the tensors in `which`. */
enum { INPUT = 1, WEIGHT = 2, BIAS = 4 };
sg_gradients new_gradients(const sg_problem *problem, int which, sg_dtype dtype);

/* Logits of deviation 2, with every fifth token ignored. With `hidden` 0, they are the input. */
sg_problem random_problem(sg_dtype dtype, int64_t tokens, int64_t hidden, int64_t vocab);

/* Both fail on NaN. The second bounds the relative error in the L2 norm. */
void assert_near(double actual, double expected, double tolerance);
void assert_tensors_close(const sg_tensor *actual, const sg_tensor *expected, double tolerance);

/* A context, and a call that has begun, with the kernel set under test. */
sg_context test_context(void);
sg_call test_call(void);

/* Runs the tests on the kernel set that SUREGRAD_TEST_ISA names, or else on each in turn. Where
 * this CPU or this build lacks a set, they are reported as skipped. Returns the exit status, which
 * is 77 if every test was skipped. */
int run_on_each_isa(const struct CMUnitTest *tests, int count);

#endif
