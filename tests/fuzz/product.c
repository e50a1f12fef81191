/* sg_multiply, sg_activation_forward and sg_activation_backward. */
#include <math.h>

#include "buffers.h"
#include "cases.h"
#include "choices.h"
#include "corrupt.h"
#include "layers.h"

typedef struct arguments {
    sg_product product;
    sg_units units; /* `up` is also sg_multiply's result */
    sg_tensor gate_gradient;
    sg_tensor up_gradient;
} arguments;

static sg_status multiply(void *data, sg_context *context) {
    const arguments *given = data;
    return sg_multiply(&given->product, &given->units.up, context);
}

static sg_status forward(void *data, sg_context *context) {
    const arguments *given = data;
    return sg_activation_forward(&given->product, &given->units, context);
}

static sg_status backward(void *data, sg_context *context) {
    const arguments *given = data;
    return sg_activation_backward(&given->product, &given->units, &given->gate_gradient,
                                  &given->up_gradient, context);
}

/* The terms of each product add up to 2 at most, even where they are all equal. */
static sg_product choose_product(sg_dtype dtype, shape *result) {
    int64_t sizes[3];
    choose_sizes(sizes, 3, one_in(30) ? 1 << 21 : 1 << (9 + choose(8)));
    const int64_t rows = one_in(40) ? 0 : sizes[0];
    const int64_t columns = one_in(40) ? 0 : sizes[1];
    const int64_t terms = one_in(2) ? 1 : 1 + choose(SG_MAX_TERMS);
    const int64_t deepest = choose(terms);
    sg_product product = sg_product_default();
    for (int term = 0; term < SG_MAX_TERMS; term++) {
        const int64_t depth = term == deepest && !one_in(40) ? sizes[2] : choose(18);
        const double largest = 2.0 / fmax((double)depth, 1.0);
        product.left[term] = product.right[term] = absent_tensor();
        if (term < terms) {
            product.left[term] = random_tensor(mostly(dtype), (shape){2, {rows, depth}}, -1, 1);
            product.right[term] =
                random_tensor(mostly(dtype), (shape){2, {depth, columns}}, -largest, largest);
        }
    }
    product.bias =
        one_in(2) ? absent_tensor() : random_tensor(mostly(dtype), (shape){1, {columns}}, -1, 1);
    product.scale = ONE_OF(double, 1.0, 1.0, 0.3, -1.5, 0.0);
    product.round_to = one_in(4) ? ONE_OF(int64_t, SG_BFLOAT16, SG_FLOAT16) : SG_NONE;
    *result = (shape){2, {rows, columns}};
    return product;
}

static void corrupt_product(void *data) {
    sg_product *product = &((arguments *)data)->product;
    if (one_in(2)) {
        product->scale = ONE_OF(double, choose_non_finite(), 1e39);
    } else {
        product->round_to = ONE_OF(int64_t, -1, SG_FLOAT32, ((int64_t)1 << 32) + SG_BFLOAT16);
    }
}

static void corrupt_units(void *data) {
    sg_units *units = &((arguments *)data)->units;
    if (one_in(3)) {
        corrupt_struct_size(&units->struct_size);
    } else {
        units->activation = ONE_OF(int64_t, 0, SG_GELU_SIGMOID + 1, ((int64_t)1 << 32) + SG_RELU);
    }
}

static sg_tensor output_if(bool wanted, sg_dtype dtype, shape size) {
    return wanted ? new_tensor(mostly(dtype), size, false) : absent_tensor();
}

void fuzz_product(void) {
    const sg_dtype dtype = choose_dtype();
    shape size;
    arguments given = {.product = choose_product(dtype, &size), .units = sg_units_default()};
    sg_units *units = &given.units;
    layer self = {.function = ONE_OF(library_function, multiply, forward, backward),
                  .arguments = &given,
                  .struct_size = &given.product.struct_size,
                  .precision = SG_FLOAT32,
                  .corrupt_option = corrupt_product};
    sg_tensor **input = self.inputs;
    for (int term = 0; term < SG_MAX_TERMS; term++) {
        *input++ = &given.product.left[term];
        *input++ = &given.product.right[term];
    }
    *input++ = &given.product.bias;
    const double largest = ONE_OF(double, 1.0, 4.0, 4.0, 30.0);
    const bool gated = one_in(2);
    units->activation = SG_RELU + choose(SG_GELU_SIGMOID);
    units->gate = gated ? random_tensor(mostly(dtype), size, -largest, largest) : absent_tensor();
    units->up = random_tensor(mostly(dtype), size, -largest, largest);
    const int inputs = buffer_count();
    if (self.function != multiply) {
        *input++ = &units->gate;
        units->hidden = output_if(self.function == forward || one_in(2), dtype, size);
        self.outputs[1] = (layer_output){"hidden", &units->hidden, largest / 8};
        self.corrupt_option = one_in(2) ? corrupt_units : corrupt_product;
    }
    if (self.function == backward) {
        *input = &units->up;
        given.gate_gradient = output_if(gated && !one_in(4), dtype, size);
        given.up_gradient = output_if(!one_in(4), dtype, size);
        self.outputs[0] = (layer_output){"up_gradient", &given.up_gradient, largest / 8};
        self.outputs[2] = (layer_output){"gate_gradient", &given.gate_gradient, largest / 8};
    } else {
        units->up = output_if(self.function == multiply || one_in(2), dtype, size);
        self.outputs[0] = (layer_output){"up", &units->up, 0.1};
    }
    check_layer(&self, inputs);
}
