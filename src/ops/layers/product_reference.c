/* A sum of products, and the activations, as plain float64 loops. */
#include <math.h>

#include "ops/layers/product.h"
#include "runtime/parallel.h"

static double get(const sg_tensor *matrix, int64_t row, int64_t column) {
    return sg_read_float(matrix, row * matrix->strides[0] + column * matrix->strides[1]);
}

static void put(const sg_tensor *matrix, int64_t row, int64_t column, double value) {
    if (sg_present(matrix)) {
        sg_write_float(matrix, row * matrix->strides[0] + column * matrix->strides[1], value);
    }
}

static double product_at(const sg_product_job *job, int64_t row, int64_t column) {
    const sg_product *product = &job->product;
    double sum = 0.0;
    for (int term = 0; term < job->terms; term++) {
        for (int64_t k = 0; k < product->left[term].shape[1]; k++) {
            sum += sg_round_to(product->round_to, get(&product->left[term], row, k)) *
                   sg_round_to(product->round_to, get(&product->right[term], k, column));
        }
    }
    const sg_tensor *bias = &product->bias;
    const double added = sg_present(bias) ? sg_read_float(bias, column * bias->strides[0]) : 0.0;
    return product->scale * sum + sg_round_to(product->round_to, added);
}

/* x * sigmoid(u) and its derivative, where u has the derivative du. */
static double times_sigmoid(double x, double u, double du, double *slope) {
    const double sigmoid = 1.0 / (1.0 + exp(-u));
    *slope = sigmoid + x * du * sigmoid / (1.0 + exp(u));
    return x * sigmoid;
}

static double activated(int activation, double x, double *slope) {
    const double root = sqrt(2.0 / acos(-1.0));
    const double positive = x < 0.0 ? 0.0 : x;
    const double below = erfc(-x / sqrt(2.0)) / 2.0;
    switch (activation) {
    case SG_RELU:
        *slope = x > 0.0;
        return positive;
    case SG_RELU_SQUARED:
        *slope = 2.0 * positive;
        return positive * positive;
    case SG_SILU:
        return times_sigmoid(x, x, 1.0, slope);
    case SG_GELU_SIGMOID:
        return times_sigmoid(x, 1.702 * x, 1.702, slope);
    case SG_GELU_TANH:
        return times_sigmoid(x, 2.0 * root * (x + 0.044715 * x * x * x),
                             2.0 * root * (1.0 + 3.0 * 0.044715 * x * x), slope);
    default:
        *slope = below + x * exp(-x * x / 2.0) * root / 2.0;
        return x * below;
    }
}

static void compute_element(const sg_product_job *job, int64_t row, int64_t column) {
    const double product = product_at(job, row, column);
    const double up = job->backward ? get(&job->up, row, column) : product;
    if (!job->backward) {
        put(&job->up, row, column, up);
    }
    if (job->activation == 0) {
        return;
    }
    const bool gated = sg_present(&job->gate);
    double slope;
    const double value =
        activated(job->activation, gated ? get(&job->gate, row, column) : up, &slope);
    put(&job->hidden, row, column, gated ? value * up : value);
    put(&job->gate_gradient, row, column, product * up * slope);
    put(&job->up_gradient, row, column, product * (gated ? value : slope));
}

static void run_task(const void *data, sg_task task) {
    const sg_product_job *job = data;
    for (int64_t at = task.begin; at < task.end; at++) {
        compute_element(job, at / job->columns, at % job->columns);
    }
}

sg_status sg_product_reference(const sg_product_job *job) {
    if (job->call->context.dry_run) {
        return SG_OK;
    }
    SG_TRY(sg_check_overlaps(job->call));
    return sg_parallel_for(job->call, job->rows * job->columns, 256, run_task, job);
}
