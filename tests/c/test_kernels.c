/* The leaves, against double arithmetic, at sizes under, at and over each tile. */
#include <float.h>
#include <math.h>

#include "ops/matmul/pack.h"
#include "runtime/half.h"
#include "support.h"

static const sg_kernels *kernels_under_test(void) {
    sg_call call;
    sg_context context = test_context();
    assert_int_equal(sg_call_begin(&call, &context), SG_OK);
    return call.kernels;
}

static void check_product(const sg_matmul *matmul, sg_dtype dtype, int rows, int columns,
                          int depth) {
    const sg_kernels *kernels = kernels_under_test();
    const sg_tensor a = random_tensor(dtype, rows, depth, 1.0);
    const sg_tensor b = random_tensor(dtype, depth, columns, 1.0);
    const int padded = (columns + SG_LANES - 1) / SG_LANES * SG_LANES;
    const sg_tensor before = random_tensor(SG_FLOAT32, rows, padded, 1.0);
    const sg_tensor scale = random_tensor(SG_FLOAT32, 0, rows, 1.0);
    const int steps = (int)sg_words(matmul, depth);
    const ptrdiff_t stride = (ptrdiff_t)steps * matmul->panel * SG_WORD;
    const sg_rows a_rows = sg_rows_of(kernels, &a, SG_NONE);
    const sg_rows b_rows = sg_rows_of(kernels, &b, SG_NONE);
    const sg_product product = {
        .a = sg_pack_left(matmul, &a_rows, (sg_block){0, 0, rows, depth},
                          new_buffer((int64_t)rows * matmul->depth * SG_WORD)),
        .b = {new_buffer(stride * ((columns - 1) / matmul->panel + 1)), stride},
        .c = memcpy(new_buffer(tensor_bytes(&before)), before.data, (size_t)tensor_bytes(&before)),
        .c_row = padded,
        .c_vector = SG_LANES,
        .row_scale = depth % 2 ? scale.data : NULL,
        .rows = rows,
        .columns = columns,
        .steps = steps,
        .accumulate = rows % 2,
        .ahead = {{b.data, 0, tensor_bytes(&b), 1}, {a.data, 0, 1, rows}},
    };
    sg_pack_right(matmul, &b_rows, (sg_block){0, 0, depth, columns}, product.b);
    sg_multiply(matmul, &product);
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t column = 0; column < columns; column++) {
            double sum = 0.0;
            for (int64_t k = 0; k < depth; k++) {
                sum += sg_read_float(&a, row * depth + k) * sg_read_float(&b, k * columns + column);
            }
            sum *= product.row_scale != NULL ? product.row_scale[row] : 1.0;
            sum += product.accumulate ? sg_read_float(&before, row * padded + column) : 0.0;
            assert_near(product.c[row * padded + column], sum, 1e-6 * (depth + 2));
        }
    }
}

static void products_match_at_every_edge(void **state) {
    (void)state;
    static const int COLUMNS[] = {1, 15, 16, 17, 32, 47, 63, 64, 65, 129};
    static const int DEPTHS[] = {1, 2, 7, 80};
    static const sg_dtype DTYPES[] = {SG_FLOAT32, SG_BFLOAT16, SG_FLOAT16};
    for (int dtype = 0; dtype < COUNT(DTYPES); dtype++) {
        const sg_matmul *matmul = sg_matmul_for(kernels_under_test(), DTYPES[dtype] == SG_BFLOAT16);
        for (int rows = 1; rows <= 2 * matmul->rows + 1; rows++) {
            for (int index = 0; index < COUNT(COLUMNS) * COUNT(DEPTHS); index++) {
                check_product(matmul, DTYPES[dtype], rows, COLUMNS[index / COUNT(DEPTHS)],
                              DEPTHS[index % COUNT(DEPTHS)]);
            }
        }
    }
}

static sg_strip new_strip(void) {
    sg_strip strip = {
        .values = new_buffer(sizeof(float) * SG_TILE * SG_LANES), .rows = SG_TILE, .scale = 1.0F};
    memset(strip.target, -1, sizeof strip.target);
    return strip;
}

static void the_exponential_is_within_two_roundings(void **state) {
    (void)state;
    const sg_strip strip = new_strip();
    for (int index = 0; index < SG_TILE * SG_LANES; index++) {
        strip.values[index] = index < SG_LANES ? 0.0F : -0.0283F * (float)index;
    }
    strip.values[SG_LANES] = -INFINITY;
    sg_strip_sums sums;
    kernels_under_test()->summarize(&strip, 0, &sums);
    assert_true(strip.values[0] == 1.0F && strip.values[SG_LANES] == 0.0F);
    for (int index = SG_LANES + 1; index < SG_TILE * SG_LANES; index++) {
        const double expected = exp((double)(-0.0283F * (float)index));
        assert_near(strip.values[index], expected, FLT_EPSILON * expected);
    }
}

static void the_softcap_keeps_its_relative_precision(void **state) {
    (void)state;
    sg_strip strip = new_strip();
    strip.slopes = new_strip().values;
    strip.softcap = 32.0F;
    strip.rows = 1;
    for (int power = -60; power < 20; power++) {
        float products[SG_LANES];
        for (int lane = 0; lane < SG_LANES; lane++) {
            strip.values[lane] = products[lane] = (float)(random_normal() * pow(1.33, power));
        }
        sg_strip_sums sums;
        kernels_under_test()->summarize(&strip, 0, &sums);
        for (int lane = 0; lane < SG_LANES; lane++) {
            const double x = products[lane] / 32.0;
            assert_near(sums.max[lane], 32 * tanh(x), 3 * FLT_EPSILON * fabs(32 * tanh(x)));
            assert_near(strip.slopes[lane] * cosh(x) * cosh(x), 1.0, 4 * FLT_EPSILON);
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
    const sg_kernels *kernels = kernels_under_test();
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
        cmocka_unit_test(products_match_at_every_edge),
        cmocka_unit_test(the_exponential_is_within_two_roundings),
        cmocka_unit_test(the_softcap_keeps_its_relative_precision),
        cmocka_unit_test(conversions_round_to_nearest_even),
    };
    return run_on_each_isa(tests, COUNT(tests));
}
