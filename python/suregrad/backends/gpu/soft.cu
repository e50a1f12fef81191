/* The passes over a tile of a soft-target loss. portable/soft/passes.py explains the formulas.
 *
 * As in rows.cu, which comes first, a work-group takes one row. All values are float32.
 */

enum { KL, REVERSE_KL, JSD };
/* The rows of `terms`, which is [5, rows], as in Terms. */
enum { SOFT_CONSTANT, SOFT_LINEAR, TOP_VALUE, OF_LOSS, OWN_DIVERGENCE };

/* The work-group's row of one head's logits, as in Logits. `values` is null for no head. */
typedef struct logits {
    SG_GLOBAL const float *values;
    float softcap;
    sg_long top;
    float max;
    float log_sum;
} logits;

#define SG_LOGITS_PARAMETERS(name)                                                                 \
    SG_GLOBAL const float *name##_values, sg_long name##_stride, float name##_softcap,             \
        SG_GLOBAL const sg_long *name##_top, SG_GLOBAL const float *name##_max,                    \
        SG_GLOBAL const float *name##_log_sum
#define SG_LOGITS(name)                                                                            \
    {name##_values == 0 ? 0 : name##_values + SG_ROW * name##_stride, name##_softcap,              \
     name##_top[SG_ROW], name##_max[SG_ROW], name##_log_sum[SG_ROW]}
#define SG_FOR_COLUMNS(column)                                                                     \
    for (int(column) = SG_THREAD; (column) < (int)width; (column) += SG_GROUP)

/* x = z - max, and the softcap's slope. */
SG_FUNCTION float shifted(const logits *head, int column, float *slope) {
    float z = head->values[column];
    *slope = 1.0F;
    if (head->softcap != 0.0F) {
        const float inner = z * (1.0F / head->softcap);
        const float t = tanhf(inner);
        *slope = tanh_slope(inner, t);
        z = rounded_product(t, head->softcap);
    }
    return column == head->top ? 0.0F : z - head->max;
}

typedef struct four_sums {
    float of[4];
} four_sums;

/* Adds up the threads' sums, and writes the first `count` to `sums`, which is [count, rows]. */
SG_FUNCTION void write_sums(SG_SHARED_POINTER four_sums *parts, four_sums own, int count,
                            SG_GLOBAL float *sums, sg_long rows) {
    parts[SG_THREAD] = own;
    for (int apart = SG_GROUP / 2; apart > 0; apart /= 2) {
        SG_BARRIER();
        if (SG_THREAD < apart) {
            for (int each = 0; each < count; each++) {
                parts[SG_THREAD].of[each] += parts[SG_THREAD + apart].of[each];
            }
        }
    }
    if (SG_THREAD == 0) {
        for (int each = 0; each < count; each++) {
            sums[each * rows + SG_ROW] = parts[0].of[each];
        }
    }
}

SG_KERNEL soft_moments(SG_LOGITS_PARAMETERS(student), sg_long rows, sg_long width,
                       SG_GLOBAL float *sums) {
    SG_SHARED four_sums parts[SG_GROUP];
    const logits head = SG_LOGITS(student);
    four_sums own = {{0.0F, 0.0F, 0.0F, 0.0F}};
    SG_FOR_COLUMNS(column) {
        float slope = 1.0F;
        const float x = shifted(&head, column, &slope);
        const float e = column == head.top ? 0.0F : expf(x);
        own.of[0] += e;
        own.of[1] += e * floored(x);
        own.of[2] += e * e;
        own.of[3] += x;
    }
    write_sums(parts, own, 4, sums, rows);
}

/* `targets` is a contiguous [rows, width]. */
SG_KERNEL soft_cross_entropy(SG_LOGITS_PARAMETERS(student), sg_long rows, sg_long width,
                             SG_GLOBAL const float *targets, SG_GLOBAL float *sums) {
    SG_SHARED four_sums parts[SG_GROUP];
    const logits head = SG_LOGITS(student);
    four_sums own = {{0.0F, 0.0F, 0.0F, 0.0F}};
    SG_FOR_COLUMNS(column) {
        float slope = 1.0F;
        const float x = shifted(&head, column, &slope);
        const float target = targets[SG_ROW * width + column];
        own.of[0] += target == 0.0F ? 0.0F : target * x;
        own.of[1] += column == head.top ? 0.0F : target;
    }
    write_sums(parts, own, 2, sums, rows);
}

/* a log(a / b) - a + b, given r = log(a / b). */
SG_FUNCTION float excess(float a, float b, float r) {
    if (r > -0.5F && r < 0.5F) {
        const float tail = 1.0F / 30 + r * (1.0F / 144 + r * (1.0F / 840 + r * (1.0F / 5760)));
        return b * r * r * (0.5F + r * (1.0F / 3 + r * (0.125F + r * tail)));
    }
    return r == -SG_MINUS_INFINITY ? r : a * floored(r) - a + b;
}

/* One entry's probabilities, the student's and the teacher's. */
typedef struct pair {
    float s;
    float t;
    float gap;       /* log(t / s) */
    float larger;    /* of s and t */
    float log_ratio; /* of the smaller to the larger */
    float ratio;
} pair;

SG_FUNCTION pair pair_at(float x, const logits *student, const logits *teacher, int column) {
    float slope = 1.0F;
    const float other = shifted(teacher, column, &slope);
    pair p;
    p.gap = (other == x ? 0.0F : other - x) - (teacher->log_sum - student->log_sum);
    p.larger = expf(p.gap > 0.0F ? other - teacher->log_sum : x - student->log_sum);
    p.log_ratio = p.gap > 0.0F ? -p.gap : p.gap;
    p.ratio = expf(p.log_ratio);
    p.s = p.gap > 0.0F ? p.larger * p.ratio : p.larger;
    p.t = p.gap > 0.0F ? p.larger : p.larger * p.ratio;
    return p;
}

typedef struct mixture {
    float m;
    float student; /* log(s / m) */
    float teacher; /* log(t / m) */
} mixture;

/* `rest` is 1 - beta, from before beta was rounded. */
SG_FUNCTION mixture mixture_of(pair p, float beta, float rest) {
    const float of_larger = p.gap > 0.0F ? beta : rest;
    const float of_smaller = p.gap > 0.0F ? rest : beta;
    const float share = of_larger + of_smaller * p.ratio;
    const float shortfall = expm1f(p.log_ratio) / share;
    const float above = log1pf(-of_smaller * shortfall);
    const float near = of_larger * shortfall;
    const float below = near > -0.5F ? log1pf(near) : floored(p.log_ratio) + above;
    const mixture mixed = {share * p.larger, p.gap > 0.0F ? below : above,
                           p.gap > 0.0F ? above : below};
    return mixed;
}

SG_KERNEL soft_divergence(SG_LOGITS_PARAMETERS(student), sg_long rows, sg_long width,
                          SG_LOGITS_PARAMETERS(teacher), sg_long kind, float beta, float rest,
                          SG_GLOBAL float *sums) {
    SG_SHARED four_sums parts[SG_GROUP];
    const logits head = SG_LOGITS(student);
    const logits other = SG_LOGITS(teacher);
    four_sums own = {{0.0F, 0.0F, 0.0F, 0.0F}};
    SG_FOR_COLUMNS(column) {
        float slope = 1.0F;
        const pair p = pair_at(shifted(&head, column, &slope), &head, &other, column);
        if (kind == KL) {
            own.of[0] += excess(p.t, p.s, p.gap);
        } else if (kind == REVERSE_KL) {
            own.of[1] += excess(p.s, p.t, -p.gap);
        } else {
            const mixture mixed = mixture_of(p, beta, rest);
            own.of[0] += excess(p.t, mixed.m, mixed.teacher);
            own.of[1] += excess(p.s, mixed.m, mixed.student);
        }
    }
    write_sums(parts, own, 2, sums, rows);
}

SG_FUNCTION float divergence_gradient(pair p, int kind, float beta, float rest, float own) {
    if (kind == KL) {
        return (p.gap > 0.0F ? p.larger : -p.larger) * expm1f(p.log_ratio);
    }
    if (kind == REVERSE_KL) {
        return p.s * (floored(-p.gap) - own);
    }
    return rest * p.s * (mixture_of(p, beta, rest).student - own);
}

/* `targets`, which may be null, and `out` are contiguous [rows, width]. */
SG_KERNEL soft_gradient(SG_LOGITS_PARAMETERS(student), sg_long rows, sg_long width,
                        SG_LOGITS_PARAMETERS(teacher), sg_long kind, float beta, float rest,
                        SG_GLOBAL const float *terms, SG_GLOBAL const float *targets,
                        SG_GLOBAL float *out) {
    const logits head = SG_LOGITS(student);
    const logits other = SG_LOGITS(teacher);
    SG_GLOBAL const float *term = terms + SG_ROW;
    const float factor = term[SOFT_CONSTANT * rows];
    const float linear = term[SOFT_LINEAR * rows];
    const float top_value = term[TOP_VALUE * rows];
    const float of_loss = term[OF_LOSS * rows];
    const float own = term[OWN_DIVERGENCE * rows];
    SG_FOR_COLUMNS(column) {
        float slope = 1.0F;
        const float x = shifted(&head, column, &slope);
        float value = expf(x) * (factor + linear * floored(x));
        if (targets != 0) {
            value -= of_loss * targets[SG_ROW * width + column];
        }
        value = column == head.top ? top_value : value;
        if (other.values != 0) {
            const pair p = pair_at(x, &head, &other, column);
            value += of_loss * divergence_gradient(p, (int)kind, beta, rest, own);
        }
        out[SG_ROW * width + column] = value * slope;
    }
}
