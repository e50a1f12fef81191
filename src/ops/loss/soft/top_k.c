/* The k largest logits of a row, as a binary heap whose root is the smallest of them. */
#include "ops/loss/soft/job.h"

sg_top_k sg_start_top_k(const sg_soft_job *job, int64_t position) {
    const int64_t k = job->stats.top_k;
    return (sg_top_k){job->stats.top_logprobs + position * k, job->stats.top_ids + position * k, k,
                      0};
}

/* Of equal values, the one with the higher id ranks lower. */
static bool ranks_lower(const sg_top_k *top, int64_t a, int64_t b) {
    const double *values = top->values;
    return values[a] < values[b] || (values[a] == values[b] && top->ids[a] > top->ids[b]);
}

static void swap(const sg_top_k *top, int64_t a, int64_t b) {
    const double value = top->values[a];
    const int64_t id = top->ids[a];
    top->values[a] = top->values[b];
    top->ids[a] = top->ids[b];
    top->values[b] = value;
    top->ids[b] = id;
}

static void sift_down(const sg_top_k *top) {
    for (int64_t at = 0, child = 1; child < top->size; at = child, child = 2 * at + 1) {
        child += child + 1 < top->size && ranks_lower(top, child + 1, child);
        if (!ranks_lower(top, child, at)) {
            return;
        }
        swap(top, at, child);
    }
}

void sg_offer(sg_top_k *top, double value, int64_t id) {
    if (top->size < top->k) {
        int64_t at = top->size++;
        top->values[at] = value;
        top->ids[at] = id;
        for (; at > 0 && ranks_lower(top, at, (at - 1) / 2); at = (at - 1) / 2) {
            swap(top, at, (at - 1) / 2);
        }
    } else if (value > top->values[0]) {
        top->values[0] = value;
        top->ids[0] = id;
        sift_down(top);
    }
}

void sg_finish_top_k(sg_top_k *top) {
    while (top->size > 1) {
        swap(top, 0, --top->size);
        sift_down(top);
    }
}
