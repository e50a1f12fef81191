/* The kernels of the softmax and of the conversions, against double arithmetic. */
#include <float.h>
#include <math.h>

#include "base/half.h"
#include "support.h"

static sg_logits new_logits(void) {
    sg_logits logits = {.values = new_buffer(sizeof(float) * SG_RANGE * SG_LANES),
                        .rows = SG_RANGE};
    for (int lane = 0; lane < SG_LANES; lane++) {
        logits.scale[lane] = 1.0F;
    }
    memset(logits.label, -1, sizeof logits.label);
    return logits;
}

static void the_exponential_is_within_two_roundings(void **state) {
    (void)state;
    const sg_logits logits = new_logits();
    for (int index = 0; index < SG_RANGE * SG_LANES; index++) {
        logits.values[index] = index < SG_LANES ? 0.0F : -0.0283F * (float)index;
    }
    logits.values[SG_LANES] = -INFINITY;
    sg_softmax_sums sums;
    test_call().kernels->summarize(&logits, 0, &sums);
    assert_true(logits.values[0] == 1.0F && logits.values[SG_LANES] == 0.0F);
    for (int index = SG_LANES + 1; index < SG_RANGE * SG_LANES; index++) {
        const double expected = exp((double)(-0.0283F * (float)index));
        assert_near(logits.values[index], expected, FLT_EPSILON * expected);
    }
}

static void the_softcap_keeps_its_relative_precision(void **state) {
    (void)state;
    sg_logits logits = new_logits();
    logits.slopes = new_logits().values;
    logits.softcap = 32.0F;
    logits.rows = 1;
    for (int power = -60; power < 20; power++) {
        float products[SG_LANES];
        for (int lane = 0; lane < SG_LANES; lane++) {
            logits.values[lane] = products[lane] = (float)(random_normal() * pow(1.33, power));
        }
        sg_softmax_sums sums;
        test_call().kernels->summarize(&logits, 0, &sums);
        for (int lane = 0; lane < SG_LANES; lane++) {
            const double x = products[lane] / 32.0;
            assert_near(sums.max[lane], 32 * tanh(x), 3 * FLT_EPSILON * fabs(32 * tanh(x)));
            assert_near(logits.slopes[lane] * cosh(x) * cosh(x), 1.0, 4 * FLT_EPSILON);
        }
    }
}

typedef void (*widening)(float *, const uint16_t *, int);
typedef void (*narrowing)(uint16_t *, const float *, int);

/* Every finite value survives the round trip, and the point halfway to the next goes to the even
 * one. A count of 1 takes the scalar code, and a whole vector the other. */
static void check_conversions(widening widen, narrowing narrow, uint16_t infinity, int count) {
    for (uint16_t first = 0; first < infinity; first += (uint16_t)count) {
        uint16_t codes[SG_LANES + 1];
        uint16_t back[SG_LANES];
        float values[SG_LANES + 1];
        for (int lane = 0; lane <= count; lane++) {
            codes[lane] = (uint16_t)((first + lane) | (first / SG_LANES % 2) << 15);
        }
        widen(values, codes, count);
        widen(values + count, codes + count, 1);
        narrow(back, values, count);
        assert_memory_equal(back, codes, sizeof *back * (size_t)count);
        for (int lane = 0; lane < count; lane++) {
            values[lane] = (float)(((double)values[lane] + values[lane + 1]) / 2);
        }
        narrow(back, values, count);
        for (int lane = 0; lane < count; lane++) {
            assert_int_equal(back[lane], codes[lane + codes[lane] % 2]);
        }
    }
    float specials[SG_LANES] = {sg_bits_float(0x7F800001U)};
    uint16_t codes[SG_LANES];
    narrow(codes, specials, count);
    widen(specials, codes, count);
    assert_true(isnan(specials[0]));
}

static void conversions_round_to_nearest_even(void **state) {
    (void)state;
    const sg_kernels *kernels = test_call().kernels;
    for (int count = 1; count <= SG_LANES; count += SG_LANES - 1) {
        check_conversions(kernels->from_float16, kernels->to_float16, 0x7C00, count);
        check_conversions(kernels->from_bfloat16, kernels->to_bfloat16, 0x7F80, count);
    }
    assert_true(sg_from_float16(0x3C00) == 1.0F && sg_from_float16(0x8001) == -0x1p-24F);
    assert_int_equal(sg_to_float16(65520.0F), 0x7C00);
    assert_int_equal(sg_to_bfloat16(-2.0F), 0xC000);
}

int main(void) {
    struct CMUnitTest tests[] = {
        cmocka_unit_test(the_exponential_is_within_two_roundings),
        cmocka_unit_test(the_softcap_keeps_its_relative_precision),
        cmocka_unit_test(conversions_round_to_nearest_even),
    };
    return run_on_each_isa(tests, COUNT(tests));
}
