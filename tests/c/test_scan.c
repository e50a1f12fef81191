/* sg_scan beside plain loops. */
#include <math.h>

#include "support.h"

static const sg_dtype DTYPES[] = {SG_FLOAT32, SG_BFLOAT16, SG_FLOAT16, SG_FLOAT64};

static sg_summary scan(const sg_tensor *tensor, const sg_tensor *other) {
    sg_context context = test_context();
    sg_summary summary = sg_summary_default();
    assert_int_equal(sg_scan(tensor, other, &summary, &context), SG_OK);
    return summary;
}

static double element(const sg_tensor *tensor, int64_t position) {
    return sg_read_float(tensor, sg_offset(tensor, tensor->ndim, position));
}

/* For an `other` that is finite. */
static sg_summary by_plain_loops(const sg_tensor *tensor, const sg_tensor *other) {
    sg_summary found = sg_summary_default();
    found.count = sg_count(tensor, tensor->ndim);
    for (int64_t position = 0; position < found.count; position++) {
        const double value = element(tensor, position);
        found.nans += isnan(value) != 0;
        found.infinities += isinf(value) != 0;
        found.zeros += value == 0;
        if (isfinite(value)) {
            found.largest = fmax(found.largest, fabs(value));
            found.norm = hypot(found.norm, value);
        }
        if (other != NULL) {
            const double error = value - element(other, position);
            found.different += error != 0;
            found.largest_error = fmax(found.largest_error, fabs(error));
            found.error_norm = hypot(found.error_norm, error);
        }
    }
    return found;
}

static void check(const sg_tensor *tensor, const sg_tensor *other) {
    const sg_summary actual = scan(tensor, other);
    const sg_summary expected = by_plain_loops(tensor, other);
    assert_int_equal(actual.count, expected.count);
    assert_int_equal(actual.nans, expected.nans);
    assert_int_equal(actual.infinities, expected.infinities);
    assert_int_equal(actual.zeros, expected.zeros);
    assert_int_equal(actual.different, expected.different);
    assert_true(actual.largest == expected.largest);
    assert_true(fabs(actual.norm - expected.norm) <= 1e-6 * expected.norm);
    assert_true(fabs(actual.error_norm - expected.error_norm) <= 1e-6 * expected.error_norm);
    assert_true(fabs(actual.largest_error - expected.largest_error) <=
                1e-6 * expected.largest_error);
}

static void sizes_around_a_vector_a_block_and_a_task(void **state) {
    (void)state;
    const int64_t sizes[] = {0, 1, 15, 16, 17, 63, 64, 65, 1023, 1024, 1025, 65535, 65537};
    for (int size = 0; size < COUNT(sizes); size++) {
        for (int dtype = 0; dtype < COUNT(DTYPES); dtype++) {
            const sg_tensor tensor = random_tensor(DTYPES[dtype], 0, sizes[size], 1.0);
            const sg_tensor other = random_tensor(DTYPES[(dtype + size) % 4], 0, sizes[size], 1.0);
            check(&tensor, &other);
        }
    }
}

static void one_odd_value_is_found_at_either_end(void **state) {
    (void)state;
    const double odd[] = {NAN, INFINITY, -INFINITY, -0.0, -6e4};
    const int64_t places[] = {0, 1023, 1024, 2100};
    for (int dtype = 0; dtype < COUNT(DTYPES); dtype++) {
        for (int value = 0; value < COUNT(odd); value++) {
            for (int place = 0; place < COUNT(places); place++) {
                const sg_tensor tensor = random_tensor(DTYPES[dtype], 0, 2101, 1.0);
                sg_write_float(&tensor, places[place], odd[value]);
                check(&tensor, NULL);
            }
        }
    }
}

static void huge_and_subnormal_values_keep_their_norm(void **state) {
    (void)state;
    const double deviations[] = {1e37, 1e20, 1e-20, 1e-39};
    for (int index = 0; index < COUNT(deviations); index++) {
        const sg_tensor tensor = random_tensor(SG_FLOAT32, 0, 3000, deviations[index]);
        const sg_tensor other = random_tensor(SG_BFLOAT16, 0, 3000, deviations[index]);
        check(&tensor, &other);
        check(&other, NULL);
    }
    const sg_tensor wide = random_tensor(SG_FLOAT64, 0, 3000, 1e300);
    check(&wide, NULL);
}

static void strided_subnormal_values_are_no_zeros(void **state) {
    (void)state;
    for (int dtype = 0; dtype < COUNT(DTYPES); dtype++) {
        sg_tensor tensor = random_tensor(DTYPES[dtype], 0, 200, dtype == 2 ? 1e-6 : 1e-39);
        tensor.shape[0] = 100;
        tensor.strides[0] = 2;
        check(&tensor, NULL);
    }
}

static void any_strides(void **state) {
    (void)state;
    for (int dtype = 0; dtype < COUNT(DTYPES); dtype++) {
        const sg_tensor base = random_tensor(DTYPES[dtype], 60, 70, 1.0);
        const sg_tensor other = random_tensor(SG_FLOAT32, 30, 20, 1.0);
        const int64_t strides[][2] = {{70, 1}, {1, 70}, {1, 30},  {140, 3},
                                      {0, 1},  {1, 0},  {-70, -1}};
        for (int layout = 0; layout < COUNT(strides); layout++) {
            sg_tensor view = sg_matrix(base.data, DTYPES[dtype], 30, 20);
            memcpy(view.strides, strides[layout], sizeof strides[layout]);
            view.data = sg_address(&base, view.strides[0] < 0 ? 60 * 70 - 1 : 0);
            check(&view, NULL);
            check(&view, &other);
            check(&other, &view);
        }
        const sg_tensor scalar = {base.data, base.dtype, 0, {0}, {0}};
        check(&scalar, &scalar);
    }
}

static void nan_equals_only_nan(void **state) {
    (void)state;
    const float first[] = {NAN, INFINITY, 0.0F, 1.0F};
    float second[] = {-NAN, INFINITY, -0.0F, 1.0F};
    const sg_tensor a = sg_vector(first, SG_FLOAT32, 4);
    const sg_tensor b = sg_vector(second, SG_FLOAT32, 4);
    assert_int_equal(scan(&a, &b).different, 0);
    assert_true(scan(&a, &b).error_norm == 0);
    second[3] = NAN;
    assert_int_equal(scan(&a, &b).different, 1);
    assert_true(scan(&a, &b).error_norm == INFINITY && scan(&b, &a).largest_error == INFINITY);
}

static void threads_do_not_change_the_result(void **state) {
    (void)state;
    const sg_tensor tensor = random_tensor(SG_FLOAT32, 0, 300000, 1.0);
    const sg_summary expected = scan(&tensor, NULL);
    for (int threads = 1; threads <= 3; threads++) {
        sg_context context = test_context();
        context.threads = threads;
        sg_summary summary = sg_summary_default();
        assert_int_equal(sg_scan(&tensor, NULL, &summary, &context), SG_OK);
        assert_memory_equal(&summary, &expected, sizeof summary);
    }
}

static void bad_arguments_are_refused(void **state) {
    (void)state;
    const sg_tensor tensor = random_tensor(SG_FLOAT32, 2, 3, 1.0);
    const sg_tensor turned = random_tensor(SG_FLOAT32, 3, 2, 1.0);
    const sg_tensor integers = new_tensor(SG_INT32, 2, 3);
    sg_summary summary = sg_summary_default();
    assert_int_equal(sg_scan(NULL, NULL, &summary, NULL), SG_ERROR_VALUE);
    assert_int_equal(sg_scan(&tensor, NULL, NULL, NULL), SG_ERROR_VALUE);
    assert_int_equal(sg_scan(&tensor, &turned, &summary, NULL), SG_ERROR_VALUE);
    assert_int_equal(sg_scan(&integers, NULL, &summary, NULL), SG_ERROR_DTYPE);
    assert_int_equal(sg_scan(&tensor, &integers, &summary, NULL), SG_ERROR_DTYPE);
    assert_int_equal(summary.count, 0);
}

int main(void) {
    struct CMUnitTest tests[] = {
        cmocka_unit_test(sizes_around_a_vector_a_block_and_a_task),
        cmocka_unit_test(one_odd_value_is_found_at_either_end),
        cmocka_unit_test(huge_and_subnormal_values_keep_their_norm),
        cmocka_unit_test(strided_subnormal_values_are_no_zeros),
        cmocka_unit_test(any_strides),
        cmocka_unit_test(nan_equals_only_nan),
        cmocka_unit_test(threads_do_not_change_the_result),
        cmocka_unit_test(bad_arguments_are_refused),
    };
    return run_on_each_isa(tests, COUNT(tests));
}
