/* The loss's gradient from exponentials that forward kept in bfloat16. A set's pairs.h comes first,
 * and supplies vec_words, vec_load_words, even_of and odd_of. */
#ifndef SG_KERNELS_SHARED_KEPT_H
#define SG_KERNELS_SHARED_KEPT_H

#include "kernels/shared/softmax.h"

static void differentiate_kept(const sg_logits *logits, const sg_gradient_terms *terms,
                               const float *max, const char *kept) {
    const vec gap = vec_floor_exponent(vec_sub(vec_load(max), vec_load(terms->max)));
    const vec factor = vec_mul(vec_exp(gap), vec_load(terms->constant));
    float *values = logits->values;
    const int rows = logits->rows;
    for (int row = 0; row < rows; row += 2) {
        const vec_words words = vec_load_words(kept + (ptrdiff_t)row / 2 * SG_VECTOR_BYTES);
        store_row(values, row, vec_mul(even_of(words), factor));
        store_row(values, row + 1, vec_mul(odd_of(words), factor));
    }
    subtract_smoothing(logits, terms);
}

#endif
