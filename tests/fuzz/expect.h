/* Checks that abort with a message, so that the fuzzer keeps the input. All fail on NaN. */
#ifndef SG_FUZZ_EXPECT_H
#define SG_FUZZ_EXPECT_H

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include "suregrad.h"

#define EXPECT(condition, ...)                                                                     \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            (void)fprintf(stderr, "%s:%d: ", __FILE__, __LINE__);                                  \
            (void)fprintf(stderr, __VA_ARGS__);                                                    \
            (void)fputc('\n', stderr);                                                             \
            abort();                                                                               \
        }                                                                                          \
    } while (0)

/* The project's bound on the relative error of results of this precision. */
double tolerance_of(int64_t dtype);

void expect_near(const char *name, double actual, double expected, double bound);

/* The error's L2 norm is within the tolerance of `precision`, or of the tensor's dtype, times
 * `expected`'s norm plus `terms`. That is the size of the terms, which in a random problem may
 * cancel. Nothing between the elements may have been written. It leaves `actual` blank. */
void expect_close(const char *name, const sg_tensor *actual, const sg_tensor *expected,
                  int64_t precision, double terms);

/* The same for arrays, which may be NULL, that have float32's precision. */
void expect_doubles_close(const char *name, const double *actual, const double *expected,
                          int64_t count, double terms);

#endif
