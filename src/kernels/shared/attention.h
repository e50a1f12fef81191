/* The softmax of attention, on one tile of scores. A lane is a query, so no sum crosses lanes. */
#ifndef SG_KERNELS_SHARED_ATTENTION_H
#define SG_KERNELS_SHARED_ATTENTION_H

#include <math.h>

#include "kernels/shared/maths.h"

/* The scores of one key, for the SG_LANES queries from `first` on; -inf where the key is later. */
SG_INLINE vec visible_scores(const sg_scores *tile, int key, int first) {
    static const float LANES[SG_LANES] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const vec scores = vec_load(tile->values + (ptrdiff_t)key * tile->stride + first);
    const int64_t hidden_lanes = key - tile->diagonal - first;
    if (hidden_lanes <= 0) {
        return scores;
    }
    return vec_if_greater(vec_set((float)hidden_lanes), vec_load(LANES), vec_set(-INFINITY),
                          scores);
}

static void attend(const sg_scores *given, float *max, float *sum, float *rescale) {
    const sg_scores tile = *given;
    for (int first = 0; first < tile.queries; first += SG_LANES) {
        const vec before = vec_load(max + first);
        vec top = before;
        for (int key = 0; key < tile.keys; key++) {
            top = vec_max(visible_scores(&tile, key, first), top);
        }
        vec total = vec_set(0.0F);
        for (int key = 0; key < tile.keys; key++) {
            const vec e =
                vec_exp(vec_floor_exponent(vec_sub(visible_scores(&tile, key, first), top)));
            vec_store(tile.values + (ptrdiff_t)key * tile.stride + first, e);
            total = vec_add(total, e);
        }
        const vec factor = vec_exp(vec_floor_exponent(vec_sub(before, top)));
        vec_store(max + first, top);
        vec_store(sum + first, vec_fma(vec_load(sum + first), factor, total));
        vec_store(rescale + first, factor);
    }
}

static void attend_backward(const sg_scores *given, const sg_query_terms *terms, float *gradients) {
    const sg_scores tile = *given;
    for (int first = 0; first < tile.queries; first += SG_LANES) {
        const vec top = vec_load(terms->max + first);
        const vec inverse = vec_load(terms->inverse_sum + first);
        const vec mean = vec_load(terms->mean_gradient + first);
        for (int key = 0; key < tile.keys; key++) {
            const ptrdiff_t at = (ptrdiff_t)key * tile.stride + first;
            const vec x = vec_floor_exponent(vec_sub(visible_scores(&tile, key, first), top));
            const vec p = vec_mul(vec_exp(x), inverse);
            vec_store(tile.values + at, p);
            vec_store(gradients + at, vec_mul(p, vec_sub(vec_load(gradients + at), mean)));
        }
    }
}

#endif
