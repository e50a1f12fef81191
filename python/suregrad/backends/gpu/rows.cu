/* The softmax's arithmetic on a cell of products, which each kernel reads once.
 *
 * A work-group takes one row. Its size, SG_GROUP, is any power of two. Sums are joined in a fixed
 * order through shared memory, so there are no atomics and nothing depends on a warp's width. The
 * formulas are those of Totals and TokenGradients in portable/softmax.py. dialects.h comes first.
 */

#define SG_LOWEST (-3.402823466e38F)
/* Values that a thread loads before it uses any, which keeps the memory busy. */
#define SG_BATCH 8

enum { WANT_ENTROPY = 1, WANT_TOP = 2 };
enum { FLOAT32, BFLOAT16, FLOAT16 };
/* The rows of `totals` and of `sums`. */
enum { MAX, MASS, MOMENT, TOP, SMOOTH, WEIGHT, TARGET };
enum { EXACT, ROUNDED, LOST };

/* Raises an exponent to where exp() is exactly 0, which makes -inf safe to multiply. Keeps NaN. */
SG_FUNCTION float floored(float x) {
    return x < -800.0F ? -800.0F : x;
}

SG_FUNCTION float larger(float a, float b) {
    return b > a ? b : a;
}

typedef struct summary {
    float max; /* these three leave out the target */
    float mass;
    float moment;
    float top;
    float smooth;
    float weight;
    int column; /* the first that holds `top` */
} summary;

SG_FUNCTION summary with_max(summary part, float max) {
    const float gap = floored(part.max - max);
    const float shrink = expf(gap);
    part.moment = shrink * (part.moment + gap * part.mass);
    part.mass *= shrink;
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
    a.mass += b.mass;
    a.moment += b.moment;
    a.smooth += b.smooth;
    a.weight += b.weight;
    return a;
}

SG_FUNCTION float logit_of(float product, float scale, float softcap) {
    return softcap == 0.0F ? product * scale : softcap * tanhf(product * (scale / softcap));
}

/* Past the row's end it holds zeros. */
SG_FUNCTION void load(float *to, SG_GLOBAL const float *row, SG_GLOBAL const float *bias, int start,
                      int columns) {
#pragma unroll
    for (int part = 0; part < SG_BATCH; part++) {
        const int column = start + part * SG_GROUP;
        to[part] = column < columns ? row[column] : 0.0F;
    }
    if (bias != 0) {
#pragma unroll
        for (int part = 0; part < SG_BATCH; part++) {
            const int column = start + part * SG_GROUP;
            to[part] += column < columns ? bias[column] : 0.0F;
        }
    }
}

/* -1 if the label is in another tile. */
SG_FUNCTION int column_of(sg_long label, sg_long first, int columns) {
    return label >= first && label < first + columns ? (int)(label - first) : -1;
}

/* Whether a thread's batch lies inside the row and misses the target. Most do. */
SG_FUNCTION int is_ordinary(int start, int columns, int target) {
    const int last = start + (SG_BATCH - 1) * SG_GROUP;
    return last < columns && (target < start || target > last || (target - start) % SG_GROUP != 0);
}

/* An ordinary batch with no option, which is fast enough to keep up with the memory. */
SG_FUNCTION summary with_plain_batch(summary own, SG_GLOBAL const float *from, float scale) {
    float z[SG_BATCH];
    float max = own.max;
#pragma unroll
    for (int part = 0; part < SG_BATCH; part++) {
        z[part] = from[(sg_long)part * SG_GROUP] * scale;
        max = larger(max, z[part]);
    }
    own.mass *= expf(own.max - max);
    own.max = max;
#pragma unroll
    for (int part = 0; part < SG_BATCH; part++) {
        own.mass += expf(z[part] - max);
    }
    return own;
}

/* Returns the tile's column that now holds the row's top, or -1 if an earlier tile does. */
SG_FUNCTION int add_to_totals(SG_GLOBAL float *total, sg_long rows, summary tile) {
    const summary before = {total[MAX * rows],
                            total[MASS * rows],
                            total[MOMENT * rows],
                            total[TOP * rows],
                            total[SMOOTH * rows],
                            total[WEIGHT * rows],
                            -1};
    const summary after = joined(before, tile);
    total[MAX * rows] = after.max;
    total[MASS * rows] = after.mass;
    total[MOMENT * rows] = after.moment;
    total[TOP * rows] = after.top;
    total[SMOOTH * rows] = after.smooth;
    total[WEIGHT * rows] = after.weight;
    return after.column;
}

/* Adds a tile, whose first entry is `first`, to each row's running `totals` and `argmax`. */
SG_KERNEL summarize(SG_GLOBAL const float *products, SG_GLOBAL const float *bias,
                    SG_GLOBAL const float *classes, SG_GLOBAL const sg_long *labels, sg_long rows,
                    sg_long width, sg_long first, float scale, float softcap,
                    SG_GLOBAL float *totals, SG_GLOBAL sg_long *argmax, sg_long wanted) {
    SG_SHARED summary parts[SG_GROUP];
    const int columns = (int)width;
    const int target = column_of(labels[SG_ROW], first, columns);
    SG_GLOBAL float *total = totals + SG_ROW;
    summary own = {SG_LOWEST, 0.0F, 0.0F, SG_LOWEST, 0.0F, 0.0F, columns};
    const int plain = bias == 0 && softcap == 0.0F && wanted == 0;
    for (int start = SG_THREAD; start < columns; start += SG_BATCH * SG_GROUP) {
        if (plain && is_ordinary(start, columns, target)) {
            own = with_plain_batch(own, products + SG_ROW * width + start, scale);
            continue;
        }
        float z[SG_BATCH];
        load(z, products + SG_ROW * width, bias, start, columns);
        float max = own.max;
#pragma unroll
        for (int part = 0; part < SG_BATCH; part++) {
            const int column = start + part * SG_GROUP;
            z[part] = logit_of(z[part], scale, softcap);
            if (column == target) {
                total[TARGET * rows] = z[part];
            } else if (column < columns) {
                max = larger(max, z[part]);
            }
            if ((wanted & WANT_TOP) && column < columns) {
                const float weight = classes != 0 ? classes[column] : 1.0F;
                own = with_top(own, z[part], column);
                own.smooth += weight * (z[part] - own.top);
                own.weight += weight;
            }
        }
        own = with_max(own, max);
#pragma unroll
        for (int part = 0; part < SG_BATCH; part++) {
            const int column = start + part * SG_GROUP;
            const float term = column < columns && column != target ? expf(z[part] - max) : 0.0F;
            own.mass += term;
            if ((wanted & WANT_ENTROPY) && term != 0.0F) {
                own.moment += term * (z[part] - max);
            }
        }
    }
    parts[SG_THREAD] = own;
    for (int apart = SG_GROUP / 2; apart > 0; apart /= 2) {
        SG_BARRIER();
        if (SG_THREAD < apart) {
            parts[SG_THREAD] = joined(parts[SG_THREAD], parts[SG_THREAD + apart]);
        }
    }
    if (SG_THREAD == 0) {
        const int column = add_to_totals(total, rows, parts[0]);
        if (column >= 0) {
            argmax[SG_ROW] = first + column;
        }
    }
}

/* Writes a value as `dtype`, rounded to the nearest even, and returns it as rounded. */
SG_FUNCTION float store(SG_GLOBAL void *to, sg_long at, sg_long dtype, float value) {
    if (dtype == FLOAT32) {
        ((SG_GLOBAL float *)to)[at] = value;
        return value;
    }
    if (dtype == FLOAT16) {
        const unsigned short bits = to_float16(value);
        ((SG_GLOBAL unsigned short *)to)[at] = bits;
        return from_float16(bits);
    }
    union {
        float value;
        unsigned int bits;
    } word;
    word.value = value;
    const unsigned int nearest = word.bits + 0x7FFFU + (word.bits >> 16 & 1U);
    word.bits = value == value ? nearest & 0xFFFF0000U : 0x7FC00000U;
    ((SG_GLOBAL unsigned short *)to)[at] = (unsigned short)(word.bits >> 16);
    return word.value;
}

/* sech^2 from e = exp(-2 |x|). Unlike 1 - tanh^2, it does not cancel. */
SG_FUNCTION float softcap_slope(float x) {
    const float e = expf(x < 0.0F ? 2.0F * x : -2.0F * x);
    return 4.0F * e / ((1.0F + e) * (1.0F + e));
}

/* Writes the gradients of a tile's products, times *unit, to `out`, which may be `products`.
 * `terms` has the rows max, constant, linear, smooth and target. `sums` gets each row's sum before
 * `unit` and after rounding, and what rounding took from its target. */
SG_KERNEL differentiate(SG_GLOBAL const float *products, SG_GLOBAL const float *bias,
                        SG_GLOBAL const float *classes, SG_GLOBAL const sg_long *labels,
                        sg_long rows, sg_long width, sg_long first, float scale, float softcap,
                        SG_GLOBAL const float *terms, SG_GLOBAL const float *unit,
                        SG_GLOBAL void *out, sg_long dtype, SG_GLOBAL float *sums) {
    SG_SHARED float parts[2][SG_GROUP];
    const int columns = (int)width;
    const int target = column_of(labels[SG_ROW], first, columns);
    const float max = terms[SG_ROW];
    const float constant_term = terms[rows + SG_ROW];
    const float linear = terms[2 * rows + SG_ROW];
    const float smooth = terms[3 * rows + SG_ROW];
    const float of_target = terms[4 * rows + SG_ROW];
    const float factor = unit != 0 ? *unit : 1.0F;
    const int plain = softcap == 0.0F && linear == 0.0F && classes == 0 && dtype == BFLOAT16;
    float exact = 0.0F;
    float rounded = 0.0F;
    for (int start = SG_THREAD; start < columns; start += SG_BATCH * SG_GROUP) {
        float z[SG_BATCH];
        load(z, products + SG_ROW * width, bias, start, columns);
        if (plain && is_ordinary(start, columns, target)) {
#pragma unroll
            for (int part = 0; part < SG_BATCH; part++) {
                const float gradient = expf(z[part] * scale - max) * constant_term - smooth;
                const sg_long at = SG_ROW * width + start + (sg_long)part * SG_GROUP;
                exact += gradient;
                rounded += store(out, at, BFLOAT16, gradient * factor);
            }
            continue;
        }
#pragma unroll
        for (int part = 0; part < SG_BATCH; part++) {
            const int column = start + part * SG_GROUP;
            if (column < columns) {
                const float x = floored(logit_of(z[part], scale, softcap) - max);
                const float shared_out = classes != 0 ? smooth * classes[column] : smooth;
                float gradient = column == target
                                     ? of_target
                                     : expf(x) * (constant_term + linear * x) - shared_out;
                if (softcap != 0.0F) {
                    gradient *= softcap_slope(z[part] * (scale / softcap));
                }
                const float kept = store(out, SG_ROW * width + column, dtype, gradient * factor);
                exact += gradient;
                rounded += kept;
                if (column == target) {
                    sums[LOST * rows + SG_ROW] = gradient * factor - kept;
                }
            }
        }
    }
    parts[EXACT][SG_THREAD] = exact;
    parts[ROUNDED][SG_THREAD] = rounded;
    for (int apart = SG_GROUP / 2; apart > 0; apart /= 2) {
        SG_BARRIER();
        if (SG_THREAD < apart) {
            parts[EXACT][SG_THREAD] += parts[EXACT][SG_THREAD + apart];
            parts[ROUNDED][SG_THREAD] += parts[ROUNDED][SG_THREAD + apart];
        }
    }
    if (SG_THREAD == 0) {
        sums[EXACT * rows + SG_ROW] = parts[EXACT][0];
        sums[ROUNDED * rows + SG_ROW] = parts[ROUNDED][0];
        if (target < 0) {
            sums[LOST * rows + SG_ROW] = 0.0F;
        }
    }
}
