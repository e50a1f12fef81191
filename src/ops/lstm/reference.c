/* The LSTM as plain float64 loops. */
#include <math.h>

#include "ops/lstm/job.h"
#include "runtime/workspace.h"

/* A step's operands are the row [x, h, 1], and the weights are kernel, recurrent_kernel and bias,
 * one below the other. One sequence of the batch is held at a time. */
typedef struct reference {
    const sg_lstm_job *job;
    bool backward;
    int64_t width;       /* I + H + 1 */
    double *weights;     /* [width, 4H] */
    double *operands;    /* [T + 1, width] */
    double *gates;       /* [T, 4H], activated */
    double *c;           /* [T + 1, H] */
    double *weight_sums; /* [width, 4H] */
    double *grad_gates;  /* [4H] */
    double *grad_h;      /* [H] */
    double *grad_c;      /* [H] */
} reference;

/* A matrix ignores `t`, and a vector ignores `row` too. */
static int64_t offset_of(const sg_tensor *tensor, int64_t t, int64_t row, int64_t column) {
    const int last = tensor->ndim - 1;
    return column * tensor->strides[last] + (last > 0 ? row * tensor->strides[last - 1] : 0) +
           (last > 1 ? t * tensor->strides[0] : 0);
}

static double get(const sg_tensor *tensor, int64_t t, int64_t row, int64_t column) {
    return sg_present(tensor) ? sg_read_float(tensor, offset_of(tensor, t, row, column)) : 0.0;
}

static void put(const sg_tensor *tensor, int64_t t, int64_t row, int64_t column, double value) {
    if (sg_present(tensor)) {
        sg_write_float(tensor, offset_of(tensor, t, row, column), value);
    }
}

static double update_at(const sg_lstm_job *job, int64_t t, int64_t b, int64_t unit) {
    return sg_present(&job->lstm.update) ? get(&job->lstm.update, t, b, unit) : 1.0;
}

static double sigmoid(double x) {
    return 1.0 / (1.0 + exp(-x));
}

static void forward_step(const reference *self, int64_t t, int64_t b) {
    const sg_lstm_job *job = self->job;
    const int64_t hidden = job->hidden;
    double *operands = self->operands + t * self->width;
    double *gates = self->gates + t * 4 * hidden;
    for (int64_t column = 0; column < job->inputs; column++) {
        operands[column] = get(&job->lstm.input, t, b, column);
    }
    operands[self->width - 1] = 1.0;
    memset(gates, 0, sizeof *gates * (size_t)(4 * hidden));
    for (int64_t row = 0; row < self->width; row++) {
        for (int64_t column = 0; column < 4 * hidden; column++) {
            gates[column] += operands[row] * self->weights[row * 4 * hidden + column];
        }
    }
    for (int64_t column = 0; column < 4 * hidden; column++) {
        gates[column] = column / hidden == 1 ? tanh(gates[column]) : sigmoid(gates[column]);
    }
    for (int64_t unit = 0; unit < hidden; unit++) {
        const double *gate = gates + unit;
        const double c = gate[2 * hidden] * self->c[t * hidden + unit] + gate[0] * gate[hidden];
        const double update = update_at(job, t, b, unit);
        double *h = operands + job->inputs + unit;
        self->c[(t + 1) * hidden + unit] = c;
        h[self->width] = update * gate[3 * hidden] * tanh(c) + (1.0 - update) * h[0];
    }
}

static sg_status run_sequence(const reference *self, int64_t b, bool writes) {
    const sg_lstm_job *job = self->job;
    for (int64_t unit = 0; unit < job->hidden; unit++) {
        self->operands[job->inputs + unit] = get(&job->lstm.h0, 0, b, unit);
        self->c[unit] = get(&job->lstm.c0, 0, b, unit);
    }
    for (int64_t t = 0; t < job->time; t++) {
        if (sg_poll_cancel(job->call)) {
            return SG_ERROR_CANCELLED;
        }
        forward_step(self, t, b);
        for (int64_t unit = 0; writes && unit < job->hidden; unit++) {
            put(&job->h, t, b, unit, self->operands[(t + 1) * self->width + job->inputs + unit]);
            put(&job->c, t, b, unit, self->c[(t + 1) * job->hidden + unit]);
        }
    }
    return SG_OK;
}

static void backward_step(const reference *self, int64_t t, int64_t b) {
    const sg_lstm_job *job = self->job;
    const int64_t hidden = job->hidden;
    for (int64_t unit = 0; unit < hidden; unit++) {
        const double *gate = self->gates + t * 4 * hidden + unit;
        const double i = gate[0];
        const double g = gate[hidden];
        const double f = gate[2 * hidden];
        const double o = gate[3 * hidden];
        const double update = update_at(job, t, b, unit);
        const double grad_h = self->grad_h[unit] + get(&job->h, t, b, unit);
        const double squashed = tanh(self->c[(t + 1) * hidden + unit]);
        const double grad_c = self->grad_c[unit] + get(&job->c, t, b, unit) +
                              update * grad_h * o * (1.0 - squashed * squashed);
        self->grad_gates[unit] = grad_c * g * i * (1.0 - i);
        self->grad_gates[hidden + unit] = grad_c * i * (1.0 - g * g);
        self->grad_gates[2 * hidden + unit] = grad_c * self->c[t * hidden + unit] * f * (1.0 - f);
        self->grad_gates[3 * hidden + unit] = update * grad_h * squashed * o * (1.0 - o);
        self->grad_h[unit] = (1.0 - update) * grad_h;
        self->grad_c[unit] = grad_c * f;
    }
    for (int64_t row = 0; row < self->width; row++) {
        const double operand = self->operands[t * self->width + row];
        double sum = 0.0;
        for (int64_t column = 0; column < 4 * hidden; column++) {
            sum += self->grad_gates[column] * self->weights[row * 4 * hidden + column];
            self->weight_sums[row * 4 * hidden + column] += operand * self->grad_gates[column];
        }
        if (row < job->inputs) {
            put(&job->gradients.input, t, b, row, sum);
        } else if (row < job->inputs + hidden) {
            self->grad_h[row - job->inputs] += sum;
        }
    }
}

/* Which of three stacked tensors holds `row`, which becomes the row within it. */
static const sg_tensor *stacked(const sg_lstm_job *job, const sg_tensor *const parts[3],
                                int64_t *row) {
    const int part = (*row >= job->inputs) + (*row >= job->inputs + job->hidden);
    *row -= part > 0 ? job->inputs : 0;
    return parts[part];
}

static sg_status differentiate(const reference *self) {
    const sg_lstm_job *job = self->job;
    const sg_lstm_gradients *out = &job->gradients;
    const int64_t columns = 4 * job->hidden;
    memset(self->weight_sums, 0, sizeof(double) * (size_t)(self->width * columns));
    for (int64_t b = 0; b < job->batch; b++) {
        SG_TRY(run_sequence(self, b, false));
        memset(self->grad_h, 0, sizeof(double) * (size_t)job->hidden);
        memset(self->grad_c, 0, sizeof(double) * (size_t)job->hidden);
        for (int64_t t = job->time - 1; t >= 0; t--) {
            if (sg_poll_cancel(job->call)) {
                return SG_ERROR_CANCELLED;
            }
            backward_step(self, t, b);
        }
        for (int64_t unit = 0; unit < job->hidden; unit++) {
            put(&out->h0, 0, b, unit, self->grad_h[unit]);
            put(&out->c0, 0, b, unit, self->grad_c[unit]);
        }
    }
    const sg_tensor *const parts[] = {&out->kernel, &out->recurrent_kernel, &out->bias};
    for (int64_t at = 0; at < self->width * columns; at++) {
        int64_t row = at / columns;
        const sg_tensor *part = stacked(job, parts, &row);
        put(part, 0, row, at % columns, self->weight_sums[at]);
    }
    return SG_OK;
}

static void lay_out(void *data, sg_workspace *workspace) {
    reference *self = data;
    const int64_t time = self->job->time;
    const int64_t hidden = self->job->hidden;
    const int64_t size = sizeof(double);
    const int64_t weights = self->width * 4 * hidden;
    self->weights = sg_workspace_take(workspace, weights, size);
    self->operands = sg_workspace_take(workspace, (time + 1) * self->width, size);
    self->gates = sg_workspace_take(workspace, time * 4 * hidden, size);
    self->c = sg_workspace_take(workspace, (time + 1) * hidden, size);
    self->weight_sums = sg_workspace_take(workspace, self->backward ? weights : 0, size);
    self->grad_gates = sg_workspace_take(workspace, 4 * hidden, size);
    self->grad_h = sg_workspace_take(workspace, hidden, size);
    self->grad_c = sg_workspace_take(workspace, hidden, size);
}

static sg_status run(void *data) {
    const reference *self = data;
    const sg_lstm_job *job = self->job;
    const sg_lstm *in = &job->lstm;
    const sg_tensor *const parts[] = {&in->kernel, &in->recurrent_kernel, &in->bias};
    for (int64_t at = 0; at < self->width * 4 * job->hidden; at++) {
        int64_t row = at / (4 * job->hidden);
        const sg_tensor *part = stacked(job, parts, &row);
        self->weights[at] = get(part, 0, row, at % (4 * job->hidden));
    }
    if (self->backward) {
        return differentiate(self);
    }
    for (int64_t b = 0; b < job->batch; b++) {
        SG_TRY(run_sequence(self, b, true));
    }
    return SG_OK;
}

sg_status sg_lstm_reference(const sg_lstm_job *job, bool backward) {
    reference self = {.job = job, .backward = backward, .width = job->inputs + job->hidden + 1};
    return sg_with_workspace(job->call, lay_out, run, &self);
}
