/* Attention as plain float64 loops, a query at a time. */
#include <math.h>

#include "base/sizes.h"
#include "ops/layers/attention.h"
#include "runtime/workspace.h"

typedef struct reference {
    const sg_attention_job *job;
    double *weights;  /* [keys]: one query's softmax */
    double *slopes;   /* [keys]: the gradients of its scores */
    double *key_sums; /* [2, keys, width]: the gradients of one head's keys, and of its values */
} reference;

/* A row of a tensor [batch, heads, rows, columns]. */
typedef struct place {
    int64_t batch;
    int64_t head;
    int64_t row;
} place;

static int64_t offset_of(const sg_tensor *tensor, place at, int64_t column) {
    const int64_t *strides = tensor->strides;
    return at.batch * strides[0] + at.head * strides[1] + at.row * strides[2] + column * strides[3];
}

static double get(const sg_tensor *tensor, place at, int64_t column) {
    return sg_present(tensor) ? sg_read_float(tensor, offset_of(tensor, at, column)) : 0.0;
}

static void put(const sg_tensor *tensor, place at, int64_t column, double value) {
    if (sg_present(tensor)) {
        sg_write_float(tensor, offset_of(tensor, at, column), value);
    }
}

static place key_of(const sg_attention_job *job, place query, int64_t key) {
    return (place){query.batch, query.head / job->group, key};
}

/* The dot product of a query's row of `own` with a key's row of `other`. */
static double dot(const sg_attention_job *job, const sg_tensor *own, place query,
                  const sg_tensor *other, int64_t key) {
    double sum = 0.0;
    for (int at = 0; at < job->width; at++) {
        sum += get(own, query, at) * get(other, key_of(job, query, key), at);
    }
    return sum;
}

/* Writes the sum of the rows of `rows`, each times its factor, to the query's row of `to`. */
static void mix(const sg_attention_job *job, const double *factors, const sg_tensor *rows,
                place query, const sg_tensor *to) {
    for (int at = 0; at < job->width; at++) {
        double sum = 0.0;
        for (int64_t key = 0; key < job->keys; key++) {
            sum += factors[key] * get(rows, key_of(job, query, key), at);
        }
        put(to, query, at, sum);
    }
}

static void softmax(const reference *self, place query) {
    const sg_attention_job *job = self->job;
    const sg_attention *in = &job->attention;
    double max = -0x1.fffffep127;
    double sum = 0.0;
    for (int64_t key = 0; key < job->keys; key++) {
        const double score = in->scale * dot(job, &in->query, query, &in->key, key);
        self->weights[key] =
            in->causal && key > query.row ? -INFINITY : score + get(&in->mask, query, key);
        max = fmax(max, self->weights[key]);
    }
    for (int64_t key = 0; key < job->keys; key++) {
        sum += self->weights[key] = exp(self->weights[key] - max);
    }
    for (int64_t key = 0; key < job->keys && sum != 0.0; key++) {
        self->weights[key] /= sum;
    }
    if (!sg_present(&job->upstream)) {
        put(&job->statistics, query, 0, max);
        put(&job->statistics, query, 1, sum);
    }
}

static void differentiate(const reference *self, place query) {
    const sg_attention_job *job = self->job;
    const sg_attention *in = &job->attention;
    double mean = 0.0;
    for (int64_t key = 0; key < job->keys; key++) {
        self->slopes[key] = dot(job, &job->upstream, query, &in->value, key);
        mean += self->weights[key] * self->slopes[key];
    }
    for (int64_t key = 0; key < job->keys; key++) {
        self->slopes[key] = in->scale * self->weights[key] * (self->slopes[key] - mean);
        double *sums = self->key_sums + key * job->width;
        for (int at = 0; at < job->width; at++) {
            sums[at] += self->slopes[key] * get(&in->query, query, at);
            sums[job->keys * job->width + at] +=
                self->weights[key] * get(&job->upstream, query, at);
        }
    }
    mix(job, self->slopes, &in->key, query, &job->gradients.query);
}

static sg_status run_head(const reference *self, place query) {
    const sg_attention_job *job = self->job;
    const int64_t size = job->keys * job->width;
    if (query.head % job->group == 0) {
        memset(self->key_sums, 0, sizeof(double) * 2 * (size_t)size);
    }
    for (; query.row < job->queries; query.row++) {
        if (sg_poll_cancel(job->call)) {
            return SG_ERROR_CANCELLED;
        }
        softmax(self, query);
        if (sg_present(&job->upstream)) {
            differentiate(self, query);
        } else {
            mix(job, self->weights, &job->attention.value, query, &job->output);
        }
    }
    for (int64_t at = 0; at < size; at++) {
        const place key = key_of(job, query, at / job->width);
        put(&job->gradients.key, key, at % job->width, self->key_sums[at]);
        put(&job->gradients.value, key, at % job->width, self->key_sums[size + at]);
    }
    return SG_OK;
}

static void lay_out(void *data, sg_workspace *workspace) {
    reference *self = data;
    const sg_attention_job *job = self->job;
    self->weights = sg_workspace_take(workspace, job->keys, sizeof(double));
    self->slopes = sg_workspace_take(workspace, job->keys, sizeof(double));
    self->key_sums = sg_workspace_take(workspace, 2 * job->keys * job->width, sizeof(double));
}

static sg_status run(void *data) {
    const reference *self = data;
    const int64_t heads = self->job->heads;
    for (int64_t index = 0; index < self->job->batch * heads; index++) {
        SG_TRY(run_head(self, (place){index / heads, index % heads, 0}));
    }
    return SG_OK;
}

sg_status sg_attention_reference(const sg_attention_job *job) {
    reference self = {.job = job};
    return sg_with_workspace(job->call, lay_out, run, &self);
}
