#include "layers.h"

#include <math.h>

#include "choices.h"
#include "corrupt.h"
#include "expect.h"

sg_dtype mostly(sg_dtype dtype) {
    return one_in(5) ? choose_dtype() : dtype;
}

static int input_count(const layer *self) {
    int count = 0;
    while (count < MOST_INPUTS && self->inputs[count] != NULL) {
        count++;
    }
    return count;
}

static int output_count(const layer *self) {
    int count = 0;
    while (count < MOST_OUTPUTS && self->outputs[count].tensor != NULL) {
        count++;
    }
    return count;
}

static void corrupt(const layer *self) {
    sg_tensor *input = self->inputs[choose(input_count(self))];
    sg_tensor *output = self->outputs[choose(output_count(self))].tensor;
    const sg_tensor *other = one_in(3) ? self->outputs[0].tensor : input;
    const int64_t fault = choose(8);
    if (fault == 0) {
        corrupt_struct_size(self->struct_size);
    } else if (fault == 1) {
        self->corrupt_option(self->arguments);
    } else if (fault <= 3) {
        corrupt_tensor(input, FIXED_SHAPE);
    } else if (fault <= 5 || !make_overlap(output, other)) {
        corrupt_tensor(output, OUTPUT);
    }
}

static void compare(const layer *self, call valid) {
    sg_tensor actual[MOST_OUTPUTS];
    sg_tensor expected[MOST_OUTPUTS];
    const int count = output_count(self);
    for (int index = 0; index < count; index++) {
        actual[index] = *self->outputs[index].tensor;
        *self->outputs[index].tensor = expected[index] = new_output(&actual[index], true, true);
    }
    expect_success(valid, SG_BACKEND_REFERENCE);
    for (int index = 0; index < count; index++) {
        *self->outputs[index].tensor = actual[index];
    }
    expect_success(valid, SG_BACKEND_NATIVE);
    for (int index = 0; index < count; index++) {
        const double terms =
            self->outputs[index].terms * sqrt((double)element_count(&actual[index]));
        expect_close(self->outputs[index].name, &actual[index], &expected[index], self->precision,
                     terms);
    }
}

void check_layer(const layer *self, int inputs) {
    const call each = {self->function, self->arguments, inputs};
    const int64_t fault = choose(16);
    if (fault == 0) {
        expect_refusal_of_context(each);
    } else if (fault <= 3) {
        corrupt(self);
        expect_refusal(each, choose_context((sg_backend)choose(2)));
    } else {
        compare(self, each);
        if (one_in(4)) {
            expect_no_trace_of_threads(each);
        }
    }
}
