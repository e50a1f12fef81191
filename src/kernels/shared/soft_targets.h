/* The arithmetic of soft targets on a piece of one token's row. Each lane is an entry.
 *
 * A divergence is summed as terms that are all positive, so that nothing cancels when the two
 * distributions nearly agree: KL(a || b) = sum_v a log(a / b) - a + b. */
#ifndef SG_KERNELS_SHARED_SOFT_TARGETS_H
#define SG_KERNELS_SHARED_SOFT_TARGETS_H

#include "kernels/shared/softmax_row.h"

/* The columns of the vector that starts at `first`. */
SG_INLINE vec columns_from(int first) {
    static const float LANES[SG_LANES] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return vec_add(vec_load(LANES), vec_set((float)first));
}

/* `values`, with `value` in one column. Nearly every vector misses that column. */
SG_INLINE vec with_column(vec values, int first, int column, float value) {
    if (column < first || column >= first + SG_LANES) {
        return values;
    }
    const vec offset = vec_sub(columns_from(first), vec_set((float)column));
    return vec_if_greater(vec_mul(offset, offset), vec_set(0.0F), values, vec_set(value));
}

/* `values`, with zeros past the piece's end. */
SG_INLINE vec inside(vec values, int first, int count) {
    if (first + SG_LANES <= count) {
        return values;
    }
    return vec_if_greater(vec_set((float)count), columns_from(first), values, vec_set(0.0F));
}

SG_INLINE vec vec_negate(vec a) {
    return vec_sub(vec_set(0.0F), a);
}

/* x = z - max, which is exactly 0 at the top entry, and the softcap's slope. */
SG_INLINE vec shifted(const sg_soft_logits *head, int first, vec *slope) {
    vec z = vec_load(head->values + first);
    if (head->softcap != 0) {
        z = vec_tanh(vec_mul(z, vec_set(1.0F / head->softcap)), slope);
        z = vec_mul(z, vec_set(head->softcap));
    }
    return with_column(vec_sub(z, vec_set(head->max)), first, head->top, 0.0F);
}

/* ---- Making rows ----------------------------------------------------------------------------- */

static void transpose_logits(const sg_logits *logits, float *const rows[SG_LANES]) {
    for (int first = 0; first < logits->rows; first += SG_LANES) {
        float by_entry[SG_LANES][SG_LANES];
        float by_token[SG_LANES][SG_LANES];
        memcpy(by_entry, logits->values + (ptrdiff_t)first * SG_LANES, sizeof by_entry);
        for (int token = 0; token < SG_LANES; token++) {
            SG_UNROLL
            for (int entry = 0; entry < SG_LANES; entry++) {
                by_token[token][entry] = by_entry[entry][token];
            }
        }
        const vec bias = vec_load(logits->bias + first);
        for (int token = 0; token < SG_LANES && rows[token] != NULL; token++) {
            const vec z = vec_add(vec_load(by_token[token]), bias);
            const vec scaled = vec_mul(z, vec_set(logits->scale[token]));
            vec_store(rows[token] + first, inside(scaled, first, logits->rows));
        }
    }
}

static float largest(const float *values, int count) {
    const sg_logits whole_vectors = {.values = (float *)values, .rows = count / SG_LANES};
    float max = max_of(&whole_vectors, -INFINITY);
    for (int index = count / SG_LANES * SG_LANES; index < count; index++) {
        max = values[index] > max ? values[index] : max;
    }
    return max;
}

static void multiply_float64(double *sums, const double *a, const double *b, int depth) {
    /* Two registers a row make twelve sums, which every instruction set has room for. */
    for (ptrdiff_t first = 0; first < SG_LANES; first += (ptrdiff_t)2 * REG64_LANES) {
        const ptrdiff_t second = first + REG64_LANES;
        reg64 tile[SG_FLOAT64_ROWS][2];
        SG_UNROLL
        for (ptrdiff_t row = 0; row < SG_FLOAT64_ROWS; row++) {
            tile[row][0] = reg64_load(sums + row * SG_LANES + first);
            tile[row][1] = reg64_load(sums + row * SG_LANES + second);
        }
        for (ptrdiff_t k = 0; k < depth; k++) {
            const reg64 left = reg64_load(b + k * SG_LANES + first);
            const reg64 right = reg64_load(b + k * SG_LANES + second);
            SG_UNROLL
            for (ptrdiff_t row = 0; row < SG_FLOAT64_ROWS; row++) {
                const reg64 value = reg64_set(a[row * depth + k]);
                tile[row][0] = reg64_fma(value, left, tile[row][0]);
                tile[row][1] = reg64_fma(value, right, tile[row][1]);
            }
        }
        SG_UNROLL
        for (ptrdiff_t row = 0; row < SG_FLOAT64_ROWS; row++) {
            reg64_store(sums + row * SG_LANES + first, tile[row][0]);
            reg64_store(sums + row * SG_LANES + second, tile[row][1]);
        }
    }
}

/* ---- One distribution ------------------------------------------------------------------------ */

static void add_sums(double *sums, const vec *lanes, int count) {
    for (int each = 0; each < count; each++) {
        sums[each] += sum_lanes(lanes[each]);
    }
}

static void soft_moments(const sg_soft_piece *given, double *sums) {
    const sg_soft_piece piece = *given;
    vec own[4] = {vec_set(0.0F), vec_set(0.0F), vec_set(0.0F), vec_set(0.0F)};
    for (int first = 0; first < piece.count; first += SG_LANES) {
        vec slope;
        const vec x = inside(shifted(&piece.student, first, &slope), first, piece.count);
        const vec floored = vec_floor_exponent(x);
        const vec others = with_column(vec_exp(floored), first, piece.student.top, 0.0F);
        const vec e = inside(others, first, piece.count);
        own[0] = vec_add(own[0], e);
        own[1] = vec_fma(e, floored, own[1]);
        own[2] = vec_fma(e, e, own[2]);
        own[3] = vec_add(own[3], x);
    }
    add_sums(sums, own, 4);
}

static void soft_cross_entropy(const sg_soft_piece *given, double *sums) {
    const sg_soft_piece piece = *given;
    const vec zero = vec_set(0.0F);
    vec own[2] = {zero, zero};
    for (int first = 0; first < piece.count; first += SG_LANES) {
        vec slope;
        const vec x = shifted(&piece.student, first, &slope);
        const vec target = vec_load(piece.targets + first);
        /* A target of 0 counts for nothing, even if its logit is -inf. */
        const vec counted = vec_if_greater(vec_copy_sign(target, zero), zero, x, zero);
        own[0] = vec_fma(target, counted, own[0]);
        own[1] = vec_add(own[1], with_column(target, first, piece.student.top, 0.0F));
    }
    add_sums(sums, own, 2);
}

/* ---- Two distributions ----------------------------------------------------------------------- */

/* The student's and the teacher's probabilities. */
typedef struct pair {
    vec s;
    vec t;
    vec gap;       /* log(t / s) */
    vec larger;    /* of s and t */
    vec ratio;     /* of the smaller to the larger */
    vec shortfall; /* ratio - 1 */
} pair;

SG_INLINE vec by_gap(const pair *p, vec if_teacher_leads, vec otherwise) {
    return vec_if_greater(p->gap, vec_set(0.0F), if_teacher_leads, otherwise);
}

LONG_INLINE pair pair_at(const sg_soft_piece *piece, int first, vec x) {
    const vec log_s = vec_sub(x, vec_set(piece->student.log_sum));
    pair p;
    vec log_t;
    if (piece->teacher_is_gap) {
        p.gap = vec_sub(vec_load(piece->teacher.values + first), vec_set(piece->gap_offset));
        log_t = vec_add(log_s, p.gap);
    } else {
        vec slope;
        const vec other = shifted(&piece->teacher, first, &slope);
        /* Where both are -inf, their difference is taken to be 0. */
        const vec larger = vec_max(x, other);
        const vec apart = vec_if_greater(larger, vec_set(-INFINITY), vec_sub(other, x), vec_set(0));
        p.gap = vec_sub(apart, vec_set(piece->gap_offset));
        log_t = vec_sub(other, vec_set(piece->teacher.log_sum));
    }
    p.gap = inside(p.gap, first, piece->count);
    p.larger = inside(vec_exp(vec_floor_exponent(by_gap(&p, log_t, log_s))), first, piece->count);
    const exp_parts parts = vec_exp_parts(vec_floor_exponent(vec_copy_sign(p.gap, vec_set(-1.0F))));
    p.ratio = vec_fma(parts.fraction, parts.power, parts.power);
    p.shortfall = vec_fma(parts.fraction, parts.power, vec_sub(parts.power, vec_set(1.0F)));
    const vec smaller = vec_mul(p.larger, p.ratio);
    p.s = by_gap(&p, smaller, p.larger);
    p.t = by_gap(&p, p.larger, smaller);
    return p;
}

/* s - t, without cancelling. */
SG_INLINE vec difference(const pair *p) {
    return vec_mul(by_gap(p, p->larger, vec_negate(p->larger)), p->shortfall);
}

/* a log(a / b) - a + b, given r = log(a / b). Near r = 0 it is b times a series in r. */
LONG_INLINE vec excess(vec a, vec b, vec r) {
    static const float SERIES[] = {1.0F / 840, 1.0F / 144, 1.0F / 30, 1.0F / 8, 1.0F / 3, 1.0F / 2};
    vec series = vec_set(1.0F / 5760);
    SG_UNROLL
    for (size_t term = 0; term < sizeof SERIES / sizeof *SERIES; term++) {
        series = vec_fma(series, r, vec_set(SERIES[term]));
    }
    const vec square = vec_mul(r, r);
    vec direct = vec_fma(a, vec_floor_exponent(r), vec_sub(b, a));
    direct = vec_if_greater(r, vec_set(FLT_MAX), r, direct); /* infinite, even if `a` underflowed */
    return vec_if_greater(vec_set(0.25F), square, vec_mul(vec_mul(series, square), b), direct);
}

/* log1p(x) for x from -1/2 to 1/2, as 2 atanh(x / (2 + x)). */
LONG_INLINE vec small_log1p(vec x) {
    const vec u = vec_div(x, vec_add(x, vec_set(2.0F)));
    const vec square = vec_mul(u, u);
    vec series = vec_set(2.0F / 15);
    SG_UNROLL
    for (int power = 13; power > 0; power -= 2) {
        series = vec_fma(series, square, vec_set(2.0F / (float)power));
    }
    return vec_mul(series, u);
}

/* log1p(x) for x of 0 or more. 1 + x is divided by 2^step, 2^(step / 2), ... 2 where it is large.
 */
LONG_INLINE vec log1p_within(vec x, int step) {
    vec y = vec_add(x, vec_set(1.0F));
    vec halvings = vec_set(0.0F);
    for (; step > 0; step /= 2) {
        const float power = (float)((uint64_t)1 << step);
        const vec bound = vec_set(power * 0.70710678F);
        halvings = vec_if_greater(y, bound, vec_add(halvings, vec_set((float)step)), halvings);
        y = vec_if_greater(y, bound, vec_mul(y, vec_set(1.0F / power)), y);
    }
    const vec rest = vec_if_greater(halvings, vec_set(0.0F), vec_sub(y, vec_set(1.0F)), x);
    return vec_fma(halvings, vec_set(0.69314718F), small_log1p(rest));
}

/* The step for log1p_within: a probability is at most 1 / beta or 1 / rest times the mixture. */
static int first_step(const sg_soft_piece *piece) {
    int step = 1;
    const float least = fminf(piece->beta, piece->rest);
    while (step < 32 && least * (float)((uint64_t)1 << (2 * step - 1)) < 0.75F) {
        step *= 2;
    }
    return step;
}

typedef struct mixture {
    vec m;       /* beta * t + rest * s */
    vec student; /* log(s / m) */
    vec teacher; /* log(t / m) */
} mixture;

LONG_INLINE mixture mixture_of(const sg_soft_piece *piece, const pair *p, int step) {
    const vec of_larger = by_gap(p, vec_set(piece->beta), vec_set(piece->rest));
    const vec of_smaller = by_gap(p, vec_set(piece->rest), vec_set(piece->beta));
    const vec share = vec_fma(of_smaller, p->ratio, of_larger); /* m over the larger probability */
    const vec shortfall = vec_div(p->shortfall, share);
    const vec above = log1p_within(vec_negate(vec_mul(of_smaller, shortfall)), step);
    const vec near = vec_mul(of_larger, shortfall);
    const vec far = vec_add(vec_floor_exponent(vec_copy_sign(p->gap, vec_set(-1.0F))), above);
    const vec below = vec_if_greater(near, vec_set(-0.5F), small_log1p(near), far);
    return (mixture){vec_mul(share, p->larger), by_gap(p, below, above), by_gap(p, above, below)};
}

static void soft_divergence(const sg_soft_piece *given, double *sums) {
    const sg_soft_piece piece = *given;
    const int step = first_step(&piece);
    vec own[4] = {vec_set(0.0F), vec_set(0.0F), vec_set(0.0F), vec_set(0.0F)};
    for (int first = 0; first < piece.count; first += SG_LANES) {
        vec slope;
        const pair p = pair_at(&piece, first, shifted(&piece.student, first, &slope));
        if (piece.divergence == SG_DIVERGENCE_KL) {
            own[0] = vec_add(own[0], excess(p.t, p.s, p.gap));
        } else if (piece.divergence == SG_DIVERGENCE_REVERSE_KL) {
            own[1] = vec_add(own[1], excess(p.s, p.t, vec_negate(p.gap)));
        } else {
            const mixture mixed = mixture_of(&piece, &p, step);
            own[0] = vec_add(own[0], excess(p.t, mixed.m, mixed.teacher));
            own[1] = vec_add(own[1], excess(p.s, mixed.m, mixed.student));
        }
        const vec apart = difference(&p);
        own[2] = vec_add(own[2], apart);
        own[3] = vec_fma(apart, apart, own[3]);
    }
    add_sums(sums, own, 4);
}

/* ---- The gradient ---------------------------------------------------------------------------- */

SG_INLINE vec divergence_gradient(const sg_soft_piece *piece, const pair *p, float own, int step) {
    if (piece->divergence == SG_DIVERGENCE_KL) {
        return difference(p);
    }
    if (piece->divergence == SG_DIVERGENCE_REVERSE_KL) {
        return vec_mul(p->s, vec_sub(vec_floor_exponent(vec_negate(p->gap)), vec_set(own)));
    }
    const vec centred = vec_sub(mixture_of(piece, p, step).student, vec_set(own));
    return vec_mul(vec_mul(p->s, vec_set(piece->rest)), centred);
}

static float soft_gradient(const sg_soft_piece *given, const sg_soft_terms *given_terms,
                           float *out) {
    const sg_soft_piece piece = *given;
    const sg_soft_terms terms = *given_terms;
    const bool has_teacher = piece.teacher.values != NULL;
    const bool has_softmax = !has_teacher || terms.constant != 0 || terms.linear != 0;
    const int step = has_teacher ? first_step(&piece) : 0;
    vec total = vec_set(0.0F);
    for (int first = 0; first < piece.count; first += SG_LANES) {
        vec slope = vec_set(1.0F);
        const vec x = shifted(&piece.student, first, &slope);
        vec value = vec_set(0.0F);
        if (has_softmax) {
            value = softmax_gradient(x, value, vec_set(terms.constant), vec_set(terms.linear));
        }
        if (piece.targets != NULL) {
            value = vec_fma(vec_set(-terms.of_loss), vec_load(piece.targets + first), value);
        }
        value = with_column(value, first, piece.student.top, terms.top_value);
        if (has_teacher) {
            const pair p = pair_at(&piece, first, x);
            const vec gradient = divergence_gradient(&piece, &p, terms.own_divergence, step);
            value = vec_fma(vec_set(terms.of_loss), gradient, value);
        }
        value = inside(vec_mul(value, slope), first, piece.count);
        total = vec_add(total, value);
        vec_store(out + first, value);
    }
    return sum_lanes(total);
}

#endif
