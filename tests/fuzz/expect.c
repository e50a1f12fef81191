#include "expect.h"

#include <math.h>

#include "buffers.h"
#include "tensors.h"

double tolerance_of(int64_t dtype) {
    if (dtype == SG_BFLOAT16) {
        return 0.004;
    }
    return dtype == SG_FLOAT16 ? 0.0006 : 2e-5;
}

void expect_near(const char *name, double actual, double expected, double bound) {
    EXPECT(fabs(actual - expected) <= bound, "%s is %.9g, which is not within %.3g of %.9g.", name,
           actual, bound, expected);
}

void expect_close(const char *name, const sg_tensor *actual, const sg_tensor *expected,
                  int64_t precision, double terms) {
    const int64_t count = element_count(actual);
    double error = 0.0;
    double size = 0.0;
    for (int64_t position = 0; position < count; position++) {
        const double wanted = get_element(expected, position);
        const double difference = get_element(actual, position) - wanted;
        error += difference * difference;
        size += wanted * wanted;
        memset(element_at(actual, position), 0xFF, (size_t)element_size(actual->dtype));
    }
    const double tolerance = fmax(tolerance_of(precision), tolerance_of(actual->dtype));
    const double underflow = actual->dtype == SG_FLOAT16 ? 0x1p-25 : 0x1p-120;
    const double bound = tolerance * (sqrt(size) + terms) + underflow * sqrt((double)count);
    EXPECT(sqrt(error) <= bound && isfinite(bound),
           "%s has an error of %.3g against a norm of %.3g. The bound is %.3g.", name, sqrt(error),
           sqrt(size), bound);
    EXPECT(count == 0 || is_blank(actual->data), "%s was written between its elements.", name);
}

void expect_doubles_close(const char *name, const double *actual, const double *expected,
                          int64_t count, double terms) {
    for (int64_t index = 0; actual != NULL && index < count; index++) {
        expect_near(name, actual[index], expected[index],
                    tolerance_of(SG_FLOAT32) * (fabs(expected[index]) + terms));
    }
}
