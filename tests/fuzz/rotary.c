/* sg_rotate. */
#include "buffers.h"
#include "cases.h"
#include "choices.h"
#include "layers.h"

typedef struct arguments {
    sg_rotary rotary;
    sg_tensor output;
} arguments;

static sg_status rotate(void *data, sg_context *context) {
    const arguments *given = data;
    return sg_rotate(&given->rotary, &given->output, context);
}

/* Both tables get a width that is odd, or beyond the input's. They keep to their memory. */
static void corrupt_width(void *data) {
    sg_rotary *rotary = &((arguments *)data)->rotary;
    const int64_t width = one_in(2) ? rotary->cos.shape[3] | 1 : (rotary->input.shape[3] | 1) + 1;
    rotary->cos.shape[3] = rotary->sin.shape[3] = width;
    rotary->cos.strides[3] = rotary->sin.strides[3] = 0;
}

void fuzz_rotary(void) {
    shape size = {.ndim = 4};
    choose_sizes(size.sizes, 4, one_in(20) ? 1 << 16 : 1 << 12);
    if (one_in(20)) {
        size.sizes[choose(4)] = 0;
    }
    shape table = size;
    table.sizes[3] = 2 * (one_in(2) ? size.sizes[3] / 2 : choose(size.sizes[3] / 2 + 1));
    const sg_dtype dtype = choose_dtype();
    arguments given = {.rotary = sg_rotary_default()};
    sg_rotary *rotary = &given.rotary;
    rotary->input = random_tensor(dtype, size, -1.0, 1.0);
    rotary->cos = random_tensor(mostly(dtype), table, -1.0, 1.0);
    rotary->sin = random_tensor(mostly(dtype), table, -1.0, 1.0);
    rotary->interleaved = ONE_OF(int32_t, 0, 0, 1, -1);
    rotary->transposed = ONE_OF(int32_t, 0, 0, 1, 2);
    const int inputs = buffer_count();
    given.output = new_tensor(mostly(dtype), size, false);
    const layer self = {.function = rotate,
                        .arguments = &given,
                        .struct_size = &rotary->struct_size,
                        .inputs = {&rotary->input, &rotary->cos, &rotary->sin},
                        .outputs = {{"output", &given.output, 0.01}},
                        .precision = SG_FLOAT32,
                        .corrupt_option = corrupt_width};
    check_layer(&self, inputs);
}
