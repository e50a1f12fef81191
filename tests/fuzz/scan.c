/* sg_scan, against a loop over the elements. Its reference backend shares the walk over strides. */
#include <math.h>

#include "buffers.h"
#include "calls.h"
#include "cases.h"
#include "choices.h"
#include "corrupt.h"
#include "expect.h"
#include "tensors.h"

typedef struct arguments {
    sg_tensor tensor;
    sg_tensor other;
    sg_summary summary;
} arguments;

static sg_status scan(void *data, sg_context *context) {
    arguments *given = data;
    return sg_scan(&given->tensor, &given->other, &given->summary, context);
}

static sg_dtype choose_any_float(void) {
    return one_in(4) ? SG_FLOAT64 : choose_dtype();
}

static void sprinkle(const sg_tensor *tensor) {
    const int64_t count = element_count(tensor);
    for (int64_t left = count > 0 ? choose(4) : 0; left > 0; left--) {
        set_element(tensor, choose(count),
                    ONE_OF(double, choose_non_finite(), 0.0, -0.0, 1e-40, 3e38, -3e38, 1.0));
    }
}

static arguments choose_tensors(void) {
    int64_t sizes[2];
    choose_sizes(sizes, 2, one_in(10) ? 1 << 18 : 1 << 13);
    shape size = choose_shape(one_in(30) ? 0 : sizes[0], SG_MAX_DIMS - 1);
    size.sizes[size.ndim] = sizes[1];
    size.ndim += !one_in(4);
    const double largest = ONE_OF(double, 1.0, 1.0, 1.0, 0.0, 1e-39, 1e-18, 1e17, 1e30);
    arguments given = {random_tensor(choose_any_float(), size, -largest, largest), absent_tensor(),
                       sg_summary_default()};
    sprinkle(&given.tensor);
    if (!one_in(3)) {
        given.other = new_tensor(one_in(2) ? given.tensor.dtype : choose_any_float(), size, true);
        for (int64_t position = element_count(&given.other) - 1; position >= 0; position--) {
            set_element(&given.other, position, get_element(&given.tensor, position));
        }
        sprinkle(&given.other);
    }
    return given;
}

static sg_summary summarize(const arguments *given) {
    sg_summary total = {.count = element_count(&given->tensor)};
    for (int64_t position = 0; position < total.count; position++) {
        const double value = get_element(&given->tensor, position);
        const double other =
            given->other.dtype != SG_NONE ? get_element(&given->other, position) : value;
        total.nans += isnan(value) != 0;
        total.infinities += isinf(value) != 0;
        total.zeros += value == 0;
        if (isfinite(value)) {
            total.largest = fmax(total.largest, fabs(value));
            total.norm += value * value;
        }
        if (value != other && !(isnan(value) && isnan(other))) {
            const double error = isfinite(value - other) ? fabs(value - other) : INFINITY;
            total.different++;
            total.largest_error = fmax(total.largest_error, error);
            total.error_norm += error * error;
        }
    }
    total.norm = sqrt(total.norm);
    total.error_norm = sqrt(total.error_norm);
    return total;
}

static void expect_six_digits(const char *name, double actual, double expected) {
    if (actual != expected) {
        expect_near(name, actual / expected, 1.0, 4e-6);
    }
}

static void compare(const sg_summary *actual, const sg_summary *expected) {
    expect_near("count", (double)actual->count, (double)expected->count, 0.0);
    expect_near("nans", (double)actual->nans, (double)expected->nans, 0.0);
    expect_near("infinities", (double)actual->infinities, (double)expected->infinities, 0.0);
    expect_near("zeros", (double)actual->zeros, (double)expected->zeros, 0.0);
    expect_near("different", (double)actual->different, (double)expected->different, 0.0);
    expect_near("largest", actual->largest, expected->largest, 0.0);
    expect_six_digits("norm", actual->norm, expected->norm);
    expect_six_digits("largest_error", actual->largest_error, expected->largest_error);
    expect_six_digits("error_norm", actual->error_norm, expected->error_norm);
}

void fuzz_scan(void) {
    arguments given = choose_tensors();
    const call each = {scan, &given, buffer_count()};
    given.summary.count = -1;
    const int64_t fault = choose(12);
    if (fault > 2) {
        const sg_summary expected = summarize(&given);
        expect_success(each, one_in(4) ? SG_BACKEND_REFERENCE : SG_BACKEND_NATIVE);
        compare(&given.summary, &expected);
        return;
    }
    if (fault == 0) {
        expect_refusal_of_context(each);
    } else {
        fault == 1 ? corrupt_tensor(&given.tensor, ANY_SHAPE)
                   : corrupt_tensor(&given.other, FIXED_SHAPE);
        expect_refusal(each, choose_context(SG_BACKEND_NATIVE));
    }
    EXPECT(given.summary.count == -1, "A refused call wrote the summary.");
}
