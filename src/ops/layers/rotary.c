/* sg_rotate. A task is a range of rows, each of which is one head at one position. */
#include "base/sizes.h"
#include "ops/layers/checks.h"
#include "runtime/parallel.h"
#include "runtime/rows.h"
#include "runtime/workspace.h"

enum { TASK_ROWS = 256 };
enum { INPUT, COS, SIN, OUTPUT, TENSORS };

typedef struct job {
    sg_call *call;
    sg_rotary rotary;
    sg_tensor tensors[TENSORS];
    int width;
    int rotated;    /* the leading elements of a row that are rotated */
    float *buffers; /* [threads, TENSORS, width] */
} job;

/* Puts the leading dimensions in the order of the input's memory, so that rows are neighbours. */
static void order_dimensions(job *self) {
    for (int pass = 0; pass < 3; pass++) {
        const int dim = pass % 2;
        const int64_t *strides = self->tensors[INPUT].strides;
        const bool swap = strides[dim] < strides[dim + 1];
        for (int index = 0; swap && index < TENSORS; index++) {
            const sg_tensor before = self->tensors[index];
            for (int side = 0; side < 2; side++) {
                self->tensors[index].shape[dim + side] = before.shape[dim + 1 - side];
                self->tensors[index].strides[dim + side] = before.strides[dim + 1 - side];
            }
        }
    }
}

static double get(const job *self, int tensor, const int64_t *offsets, int column) {
    const sg_tensor *of = &self->tensors[tensor];
    return sg_read_float(of, offsets[tensor] + column * of->strides[3]);
}

static void reference_row(const job *self, const int64_t *offsets) {
    const bool transposed = self->rotary.transposed != 0;
    const int gap = self->rotary.interleaved ? 1 : self->rotated / 2;
    for (int at = 0; at < self->width; at++) {
        double value = get(self, INPUT, offsets, at);
        if (at < self->rotated) {
            const bool is_first = at / gap % 2 == 0;
            const int other = is_first ? at + gap : at - gap;
            const double turned =
                get(self, INPUT, offsets, other) * get(self, SIN, offsets, transposed ? other : at);
            value =
                value * get(self, COS, offsets, at) + (is_first != transposed ? -turned : turned);
        }
        const sg_tensor *output = &self->tensors[OUTPUT];
        sg_write_float(output, offsets[OUTPUT] + at * output->strides[3], value);
    }
}

/* Each of `rows` has the one row at its offset. */
static void native_row(const job *self, const sg_rows *rows, float *buffers) {
    const ptrdiff_t width = self->width;
    const sg_rotary_row row = {
        .x = sg_read_row(&rows[INPUT], 0, 0, self->width, buffers + INPUT * width),
        .cos = sg_read_row(&rows[COS], 0, 0, self->rotated, buffers + COS * width),
        .sin = sg_read_row(&rows[SIN], 0, 0, self->rotated, buffers + SIN * width),
        .pairs = self->rotated / 2,
        .interleaved = self->rotary.interleaved != 0,
        .transposed = self->rotary.transposed != 0,
    };
    float *out = buffers + OUTPUT * width;
    self->call->kernels->rotate(&row, out);
    memcpy(out + self->rotated, row.x + self->rotated,
           sizeof *out * (size_t)(width - self->rotated));
    sg_write_row(&rows[OUTPUT], 0, 0, self->width, out);
}

static void run_task(const void *data, sg_task task) {
    const job *self = data;
    const int64_t inner = self->tensors[INPUT].shape[2];
    int64_t offsets[TENSORS] = {0};
    sg_rows rows[TENSORS];
    for (int index = 0; index < TENSORS; index++) {
        rows[index] = sg_rows_of(self->call->kernels, &self->tensors[index], SG_NONE);
        rows[index].offsets = &offsets[index];
    }
    for (int64_t row = task.begin; row < task.end; row++) {
        const bool follows = row > task.begin && row % inner != 0;
        for (int index = 0; index < TENSORS; index++) {
            const sg_tensor *each = &self->tensors[index];
            offsets[index] = follows ? offsets[index] + each->strides[2] : sg_offset(each, 3, row);
        }
        if (sg_is_native(self->call)) {
            native_row(self, rows, self->buffers + (int64_t)task.thread * TENSORS * self->width);
        } else {
            reference_row(self, offsets);
        }
    }
}

static void lay_out(void *data, sg_workspace *workspace) {
    job *self = data;
    const int64_t buffers = (int64_t)self->call->threads * TENSORS;
    self->buffers = sg_workspace_take(workspace, buffers * self->width, sizeof(float));
}

static sg_status run(void *data) {
    job *self = data;
    if (self->rotated == 0) {
        /* Empty tables may have no address, and nothing is read from these stand-ins. */
        self->tensors[COS] = self->tensors[SIN] = self->tensors[INPUT];
    }
    order_dimensions(self);
    const int64_t rows = self->width > 0 ? sg_count(&self->tensors[INPUT], 3) : 0;
    return sg_parallel_for(self->call, rows, TASK_ROWS, run_task, self);
}

static sg_status rotate(job *self, const sg_rotary *given, const sg_tensor *output,
                        sg_context *context) {
    sg_call *call = self->call;
    const sg_rotary *rotary = &self->rotary;
    SG_TRY(sg_call_begin(call, context));
    SG_TRY(sg_read_struct(call, "rotary", given, &self->rotary, sizeof *rotary));
    SG_TRY(sg_check_operand(call, "rotary.input", &rotary->input, 4));
    SG_TRY(sg_check_operand(call, "rotary.cos", &rotary->cos, 4));
    self->width = (int)rotary->input.shape[3];
    self->rotated = (int)rotary->cos.shape[3];
    if (self->rotated % 2 != 0 || self->rotated > self->width) {
        return SG_FAIL(call, SG_ERROR_VALUE,
                       "rotary.cos has rows of %d, which must be even and at most the input's %d.",
                       self->rotated, self->width);
    }
    sg_tensor like = self->tensors[INPUT] = rotary->input;
    SG_TRY(sg_take_like(call, "output", output, &like, SG_WRITTEN, &self->tensors[OUTPUT]));
    like.shape[3] = self->rotated;
    SG_TRY(sg_take_like(call, "rotary.cos", &rotary->cos, &like, SG_READ, &self->tensors[COS]));
    SG_TRY(sg_take_like(call, "rotary.sin", &rotary->sin, &like, SG_READ, &self->tensors[SIN]));
    return sg_with_workspace(call, lay_out, run, self);
}

sg_status sg_rotate(const sg_rotary *rotary, const sg_tensor *output, sg_context *context) {
    sg_call call;
    job self = {.call = &call};
    return sg_call_end(&call, rotate(&self, rotary, output, context));
}
