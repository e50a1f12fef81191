/* The softmax's arithmetic on a tile of logits, which each kernel reads once.
 *
 * A work-group takes one row: one token. Its size, SG_GROUP, is any power of two. Sums are joined
 * in a fixed order through shared memory, so there are no atomics and nothing depends on a warp's
 * width. portable/softmax.py explains the formulas. dialects.h and batches.h come first.
 */

enum { WANT_ENTROPY = 1, WANT_SMOOTH = 2, WANT_ARGMAX = 4 };
/* The rows of `running`, which is [10, rows], as in RunningStats. */
enum { MAX, SUM_EXP, MOMENT, TOP, SMOOTH, WEIGHT, LABEL_PRODUCT, REFERENCE, EXACT, ROUNDED };
/* The rows of `terms`, which is [5, rows], as in TileTerms. */
enum { OFFSET, CONSTANT, LINEAR, SMOOTH_SHARE, LABEL_VALUE };

/* Raises an exponent to where exp() is exactly 0, which makes -inf safe to multiply. Keeps NaN. */
SG_FUNCTION float floored(float x) {
    return x < -800.0F ? -800.0F : x;
}

SG_FUNCTION float larger(float a, float b) {
    return b > a ? b : a;
}

/* Sums over some of a row's entries. */
typedef struct summary {
    float max; /* these five leave out the label */
    float sum_exp;
    float moment;
    float exact; /* of the exponentials that were written, before and after rounding */
    float rounded;
    float top;
    float smooth;
    float weight;
    int column; /* the first that holds `top` */
} summary;

SG_FUNCTION summary with_max(summary part, float max) {
    const float gap = floored(part.max - max);
    const float shrink = expf(gap);
    part.moment = shrink * (part.moment + gap * part.sum_exp);
    part.sum_exp *= shrink;
    part.max = max;
    return part;
}

SG_FUNCTION summary with_top(summary part, float top, int column) {
    if (top > part.top || (top == part.top && column < part.column)) {
        part.smooth += part.weight == 0.0F ? 0.0F : part.weight * (part.top - top);
        part.top = top;
        part.column = column;
    }
    return part;
}

SG_FUNCTION summary joined(summary a, summary b) {
    const float max = larger(a.max, b.max);
    a = with_top(with_max(a, max), b.top, b.column);
    b = with_top(with_max(b, max), a.top, a.column);
    a.sum_exp += b.sum_exp;
    a.moment += b.moment;
    a.exact += b.exact;
    a.rounded += b.rounded;
    a.smooth += b.smooth;
    a.weight += b.weight;
    return a;
}

/* Adds a batch's logits, the label's too, to the statistics that need the largest of them. */
SG_FUNCTION summary with_top_of(summary own, const row *token, const batch *at, const float *z,
                                int wanted) {
    float top = z[0];
    int top_column = at->start;
    SG_FOR_BATCH(part) {
        top_column = z[part] > top ? column_of(at, part) : top_column;
        top = larger(top, z[part]);
    }
    own = with_top(own, top, top_column);
    if (wanted & WANT_SMOOTH) {
        SG_FOR_BATCH(part) {
            if (is_inside(token, at, part)) {
                const float weight = class_weight(token, at, part);
                own.smooth += weight * (z[part] - own.top);
                own.weight += weight;
            }
        }
    }
    return own;
}

/* Adds a batch to a thread's sums. If the row has an `out`, it gets exp(z - reference) * slope. */
SG_FUNCTION summary with_batch(summary own, const row *token, batch at, int wanted, float reference,
                               SG_GLOBAL float *label_product) {
    float z[SG_BATCH];
    float slopes[SG_BATCH];
    load_products(token, &at, z);
    SG_FOR_BATCH(part) {
        if (is_label(token, &at, part)) {
            *label_product = z[part];
        }
    }
    activate(token, &at, z, slopes);
    if (wanted & (WANT_SMOOTH | WANT_ARGMAX)) {
        own = with_top_of(own, token, &at, z, wanted);
    }
    float max = own.max;
    SG_FOR_BATCH(part) {
        z[part] = is_label(token, &at, part) ? SG_MINUS_INFINITY : z[part];
        max = larger(max, z[part]);
    }
    own = with_max(own, max);
    float e[SG_BATCH];
    SG_FOR_BATCH(part) {
        e[part] = expf(z[part] - max);
        own.sum_exp += e[part];
    }
    if (wanted & WANT_ENTROPY) {
        SG_FOR_BATCH(part) {
            own.moment += e[part] * floored(z[part] - max);
        }
    }
    if (token->out != 0) {
        const float gain = expf(max - reference);
        SG_FOR_BATCH(part) {
            e[part] *= gain * slopes[part];
            own.exact += e[part];
        }
        own.rounded += store(token, &at, e);
    }
    return own;
}

/* The reference that puts the largest exponential between 2^7 and 2^8. It moves by a multiple of
 * log(2), so that earlier exponentials shrink by a power of two and are not rounded twice. */
SG_FUNCTION float moved_reference(float reference, float max) {
    const float gap = max - reference < 200.0F ? max - reference : 200.0F;
    return max - (gap - SG_LOG_2 * (floorf(gap / SG_LOG_2) - 7.0F));
}

/* Returns the tile's column that now holds the row's top, or -1 if an earlier tile does. */
SG_FUNCTION int add_to_running(SG_GLOBAL float *total, sg_long rows, summary tile, float shrink) {
    const summary before = {total[MAX * rows],
                            total[SUM_EXP * rows],
                            total[MOMENT * rows],
                            total[EXACT * rows] * shrink,
                            total[ROUNDED * rows] * shrink,
                            total[TOP * rows],
                            total[SMOOTH * rows],
                            total[WEIGHT * rows],
                            -1};
    const summary after = joined(before, tile);
    total[MAX * rows] = after.max;
    total[SUM_EXP * rows] = after.sum_exp;
    total[MOMENT * rows] = after.moment;
    total[EXACT * rows] = after.exact;
    total[ROUNDED * rows] = after.rounded;
    total[TOP * rows] = after.top;
    total[SMOOTH * rows] = after.smooth;
    total[WEIGHT * rows] = after.weight;
    return after.column;
}

/* Adds a tile to each row's `running` statistics and its `argmax`, which is [rows].
 *
 * With an `out`, it writes the row's exponentials in the same pass. If one of them exceeds
 * exp(headroom), the row's reference moves and that row alone is done again. `shrinks`, [rows],
 * gets what the row's earlier exponentials must then be multiplied by, and otherwise 1. */
SG_KERNEL summarize(SG_TILE_PARAMETERS, SG_GLOBAL float *running, SG_GLOBAL sg_long *argmax,
                    sg_long wanted, float headroom, SG_GLOBAL float *shrinks) {
    SG_SHARED summary parts[SG_GROUP];
    const row token = SG_ROW_OF_TILE;
    SG_GLOBAL float *total = running + SG_ROW;
    SG_GLOBAL float *label_product = total + LABEL_PRODUCT * rows;
    const float first_reference = total[REFERENCE * rows];
    float reference = first_reference;
    for (int attempt = 0; attempt < 2; attempt++) {
        summary own = {SG_LOWEST, 0.0F, 0.0F, 0.0F, 0.0F, SG_LOWEST, 0.0F, 0.0F, token.columns};
        for (int start = SG_THREAD; start < token.columns; start += SG_BATCH * SG_GROUP) {
            if (is_ordinary(&token, start)) {
                own = with_batch(own, &token, ordinary(start), (int)wanted, reference, 0);
            } else {
                own =
                    with_batch(own, &token, checked(start), (int)wanted, reference, label_product);
            }
        }
        SG_BARRIER(); /* every thread has read the first attempt's result */
        parts[SG_THREAD] = own;
        for (int apart = SG_GROUP / 2; apart > 0; apart /= 2) {
            SG_BARRIER();
            if (SG_THREAD < apart) {
                parts[SG_THREAD] = joined(parts[SG_THREAD], parts[SG_THREAD + apart]);
            }
        }
        SG_BARRIER();
        if (attempt > 0 || out == 0 || !(parts[0].max - reference > headroom)) {
            break;
        }
        reference = moved_reference(reference, parts[0].max);
    }
    if (SG_THREAD == 0) {
        const float shrink = expf(first_reference - reference);
        const int column = add_to_running(total, rows, parts[0], shrink);
        if (column >= 0) {
            argmax[SG_ROW] = first + column;
        }
        if (out != 0) {
            total[REFERENCE * rows] = reference;
            shrinks[SG_ROW] = shrink;
        }
    }
}

typedef struct row_terms {
    float offset;
    float factor; /* TileTerms.constant, which is a keyword in OpenCL */
    float linear;
    float smooth;
    float label_value;
} row_terms;

typedef struct row_sums {
    float exact;
    float rounded;
} row_sums;

/* Writes a batch's gradients, and adds them to a thread's sums. */
SG_FUNCTION row_sums with_gradients(row_sums own, const row *token, batch at, row_terms terms) {
    float z[SG_BATCH];
    float slopes[SG_BATCH];
    load_products(token, &at, z);
    activate(token, &at, z, slopes);
    float shares[SG_BATCH];
    SG_FOR_BATCH(part) {
        shares[part] = terms.smooth;
    }
    if (token->classes != 0) {
        SG_FOR_BATCH(part) {
            shares[part] *= is_inside(token, &at, part) ? class_weight(token, &at, part) : 0.0F;
        }
    }
    SG_FOR_BATCH(part) {
        const float x = floored(z[part] - terms.offset);
        const float other = expf(x) * (terms.factor + terms.linear * x) - shares[part];
        z[part] = is_inside(token, &at, part) ? other * slopes[part] : 0.0F;
        z[part] = is_label(token, &at, part) ? terms.label_value : z[part];
        own.exact += z[part];
    }
    own.rounded += store(token, &at, z);
    return own;
}

/* Writes the gradients of a tile's products to `out`, and zeros for an ignored token. `sums`, which
 * is [2, rows], gets each row's sum before and after rounding. */
SG_KERNEL differentiate(SG_TILE_PARAMETERS, SG_GLOBAL const float *terms, SG_GLOBAL float *sums) {
    SG_SHARED row_sums parts[SG_GROUP];
    const row token = SG_ROW_OF_TILE;
    SG_GLOBAL const float *term = terms + SG_ROW;
    const row_terms own_terms = {term[OFFSET * rows], term[CONSTANT * rows], term[LINEAR * rows],
                                 term[SMOOTH_SHARE * rows], term[LABEL_VALUE * rows]};
    row_sums own = {0.0F, 0.0F};
    for (int start = SG_THREAD; start < token.columns; start += SG_BATCH * SG_GROUP) {
        if (is_ordinary(&token, start)) {
            own = with_gradients(own, &token, ordinary(start), own_terms);
        } else {
            own = with_gradients(own, &token, checked(start), own_terms);
        }
    }
    if (token.columns == 0) {
        write_zeros(token, (int)width);
    }
    parts[SG_THREAD] = own;
    for (int apart = SG_GROUP / 2; apart > 0; apart /= 2) {
        SG_BARRIER();
        if (SG_THREAD < apart) {
            parts[SG_THREAD].exact += parts[SG_THREAD + apart].exact;
            parts[SG_THREAD].rounded += parts[SG_THREAD + apart].rounded;
        }
    }
    if (SG_THREAD == 0) {
        sums[SG_ROW] = parts[0].exact;
        sums[rows + SG_ROW] = parts[0].rounded;
    }
}

/* Multiplies each row of `values`, a contiguous [rows, width], by factors[row * factor_stride].
 * Nearly all factors are 1, and such a row is neither read nor written. */
SG_KERNEL scale_rows(SG_GLOBAL void *values, sg_long dtype, sg_long width,
                     SG_GLOBAL const float *factors, sg_long factor_stride) {
    const float factor = factors[SG_ROW * factor_stride];
    const row token = row_in_place(values, (int)dtype, factor == 1.0F ? 0 : (int)width);
    for (int start = SG_THREAD; start < token.columns; start += SG_BATCH * SG_GROUP) {
        const batch at = checked(start);
        float scaled[SG_BATCH];
        load_products(&token, &at, scaled);
        SG_FOR_BATCH(part) {
            scaled[part] *= factor;
        }
        store(&token, &at, scaled);
    }
}
