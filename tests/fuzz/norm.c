/* sg_norm_forward and sg_norm_backward. */
#include <math.h>

#include "buffers.h"
#include "cases.h"
#include "choices.h"
#include "corrupt.h"
#include "layers.h"

typedef struct arguments {
    sg_norm norm;
    sg_tensor upstream;
    sg_tensor output;
    sg_gradients gradients;
} arguments;

static sg_status forward(void *data, sg_context *context) {
    const arguments *given = data;
    return sg_norm_forward(&given->norm, &given->output, context);
}

static sg_status backward(void *data, sg_context *context) {
    const arguments *given = data;
    return sg_norm_backward(&given->norm, &given->upstream, &given->gradients, context);
}

static void corrupt_option(void *data) {
    sg_norm *norm = &((arguments *)data)->norm;
    if (one_in(2)) {
        norm->epsilon = ONE_OF(double, choose_non_finite(), -1e-9);
    } else {
        norm->weight_offset = choose_non_finite();
    }
}

/* An upper bound on what any row is multiplied by, and so on how much its errors grow. */
static double largest_factor(const sg_norm *norm) {
    const int64_t width = norm->input.shape[1];
    double least = 1.0;
    for (int64_t start = 0; start < element_count(&norm->input); start += width) {
        double sum = 0.0;
        double squares = 0.0;
        for (int64_t at = start; at < start + width; at++) {
            const double value = get_element(&norm->input, at);
            sum += norm->centred ? value / (double)width : 0.0;
            squares += value * value / (double)width;
        }
        least = fmin(least, fmax(squares - sum * sum, 0.0));
    }
    return 1.0 / sqrt(least + norm->epsilon);
}

static sg_tensor optional_vector(sg_dtype dtype, shape size) {
    return one_in(3) ? absent_tensor() : random_tensor(mostly(dtype), size, -1.0, 1.0);
}

void fuzz_norm(void) {
    int64_t sizes[2];
    choose_sizes(sizes, 2, one_in(20) ? 1 << 16 : 1 << 12);
    const shape size = {2, {one_in(30) ? 0 : sizes[0], one_in(30) ? 0 : sizes[1]}};
    const shape row = {1, {size.sizes[1]}};
    const sg_dtype dtype = choose_dtype();
    arguments given = {.norm = sg_norm_default(), .gradients = sg_gradients_default()};
    sg_norm *norm = &given.norm;
    norm->input = random_tensor(dtype, size, ONE_OF(double, -1.0, 0.0), 1.0);
    norm->weight = optional_vector(dtype, row);
    norm->bias = optional_vector(dtype, row);
    norm->epsilon = ONE_OF(double, 1e-6, 1e-5, 0.1);
    norm->weight_offset = (double)choose(2);
    norm->centred = ONE_OF(int64_t, 0, 0, 1, INT64_MIN);
    given.upstream = random_tensor(mostly(dtype), size, -1.0, 1.0);
    const int inputs = buffer_count();
    const double terms = largest_factor(norm) / 50;
    const double rows = (double)size.sizes[0];
    layer self = {.function = one_in(2) ? forward : backward,
                  .arguments = &given,
                  .struct_size = &norm->struct_size,
                  .inputs = {&norm->input, &norm->weight, &norm->bias},
                  .precision = SG_FLOAT32,
                  .corrupt_option = corrupt_option};
    if (self.function == forward) {
        given.output = new_tensor(mostly(dtype), size, false);
        self.outputs[0] = (layer_output){"output", &given.output, terms};
    } else {
        sg_gradients *out = &given.gradients;
        out->input = new_output(&norm->input, !one_in(4), one_in(3));
        out->weight = new_output(&norm->weight, !one_in(4), one_in(3));
        out->bias = new_output(&norm->bias, !one_in(4), one_in(3));
        self.inputs[3] = &given.upstream;
        self.outputs[0] = (layer_output){"gradients.input", &out->input, 4 * terms};
        self.outputs[1] = (layer_output){"gradients.weight", &out->weight, rows * terms};
        self.outputs[2] = (layer_output){"gradients.bias", &out->bias, 0.0};
    }
    check_layer(&self, inputs);
}
