/* Problems for the losses and the statistics, and the check of their gradients. */
#ifndef SG_FUZZ_PROBLEMS_H
#define SG_FUZZ_PROBLEMS_H

#include <stdbool.h>

#include "suregrad.h"

typedef struct fuzzed_problem {
    sg_problem problem;
    int64_t tokens;
    int64_t hidden; /* 0 if the input holds the logits */
    int64_t vocab;
    int wanted; /* a bit for each gradient */
} fuzzed_problem;

/* A soft target takes no shift, and may have no labels. */
typedef enum target_kind { LABELS, SOFT_TARGET } target_kind;

/* Hidden states, biases and class weights are within about 1, and logits within a few times that.
 */
fuzzed_problem choose_problem(target_kind kind);

/* Another head for the same tokens and vocabulary. */
sg_problem choose_teacher(const fuzzed_problem *student);

/* One value a token, or NULL unless `wanted`. Without `size` they are NaN. */
double *new_doubles(const fuzzed_problem *self, bool wanted, double size);

sg_gradients new_gradients(const fuzzed_problem *self, sg_backend backend);

/* `coefficient` is the size of each token's share in the function that was differentiated. */
void expect_gradients_close(const fuzzed_problem *self, const sg_gradients *actual,
                            const sg_gradients *expected, double coefficient);

#endif
