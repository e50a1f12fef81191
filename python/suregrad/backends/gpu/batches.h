/* How a thread reads and writes its share of a row: in batches of values SG_GROUP columns apart.
 *
 * Each option is tested once a batch, and not once a value. The kernels then need few enough
 * instructions to keep up with the memory. dialects.h comes first.
 */

#define SG_LOWEST (-3.402823466e38F)
#define SG_MINUS_INFINITY from_bits(0xFF800000U)
#define SG_LOG_2 0.693147181F
/* Values that a thread loads before it uses any, which keeps the memory busy. */
#define SG_BATCH 8
#define SG_FOR_BATCH(part) _Pragma("unroll") for (int(part) = 0; (part) < SG_BATCH; (part)++)

enum { FLOAT32, BFLOAT16, FLOAT16 };

/* A tile of `rows` tokens and `width` entries, of which the first is entry `first`.
 *
 *   values   [rows, width], `stride` apart   the products before the bias, or given logits
 *   bias     [width] or null
 *   classes  [width] or null                 class weights
 *   labels   [rows]                          negative for an ignored token, which is not read
 *   scales   [rows] or null                  each row's own scale, in the place of `scale`
 *   out      [rows, width] or null, `out_stride` apart */
#define SG_TILE_PARAMETERS                                                                         \
    SG_GLOBAL const void *values, sg_long dtype, sg_long stride, SG_GLOBAL const float *bias,      \
        SG_GLOBAL const float *classes, SG_GLOBAL const sg_long *labels, sg_long rows,             \
        sg_long width, sg_long first, SG_GLOBAL const float *scales, float scale, float softcap,   \
        SG_GLOBAL void *out, sg_long out_dtype, sg_long out_stride

/* The work-group's own row of a tile. */
typedef struct row {
    SG_GLOBAL const char *values;
    SG_GLOBAL char *out;
    SG_GLOBAL const float *bias;
    SG_GLOBAL const float *classes;
    int dtype;
    int out_dtype;
    int columns; /* 0 for an ignored token */
    int label;   /* its column, or -1 if it is in another tile */
    float scale;
    float softcap;
} row;

#define SG_ROW_OF_TILE                                                                             \
    {(SG_GLOBAL const char *)values + row_bytes(stride, (int)dtype),                               \
     out == 0 ? 0 : (SG_GLOBAL char *)out + row_bytes(out_stride, (int)out_dtype),                 \
     bias,                                                                                         \
     classes,                                                                                      \
     (int)dtype,                                                                                   \
     (int)out_dtype,                                                                               \
     labels[SG_ROW] < 0 ? 0 : (int)width,                                                          \
     label_column(labels[SG_ROW] - first, width),                                                  \
     scales == 0 ? scale : scales[SG_ROW],                                                         \
     softcap}

/* How far into a tile the work-group's row starts. */
SG_FUNCTION sg_long row_bytes(sg_long stride, int dtype) {
    return SG_ROW * stride * (dtype == FLOAT32 ? 4 : 2);
}

SG_FUNCTION int label_column(sg_long offset, sg_long width) {
    return offset >= 0 && offset < width ? (int)offset : -1;
}

SG_FUNCTION row row_in_place(SG_GLOBAL void *values, int dtype, int width) {
    SG_GLOBAL char *start = (SG_GLOBAL char *)values + row_bytes(width, dtype);
    const row token = {start, start, 0, 0, dtype, dtype, width, -1, 1.0F, 0.0F};
    return token;
}

/* `is_checked` is a constant wherever a batch is made. The compiler therefore builds each loop
 * twice, and leaves every test of a column out of the one for ordinary batches. */
typedef struct batch {
    int start;
    int is_checked;
} batch;

SG_FUNCTION batch ordinary(int start) {
    const batch at = {start, 0};
    return at;
}

SG_FUNCTION batch checked(int start) {
    const batch at = {start, 1};
    return at;
}

/* Whether the batch at `start` lies inside the row and misses the label. Most do. */
SG_FUNCTION int is_ordinary(const row *token, int start) {
    const int last = start + (SG_BATCH - 1) * SG_GROUP;
    const int label = token->label;
    return last < token->columns &&
           (label < start || label > last || (label - start) % SG_GROUP != 0);
}

SG_FUNCTION int column_of(const batch *at, int part) {
    return at->start + part * SG_GROUP;
}

SG_FUNCTION int is_inside(const row *token, const batch *at, int part) {
    return !at->is_checked || column_of(at, part) < token->columns;
}

SG_FUNCTION int is_label(const row *token, const batch *at, int part) {
    return at->is_checked && column_of(at, part) == token->label;
}

SG_FUNCTION float class_weight(const row *token, const batch *at, int part) {
    return token->classes != 0 ? token->classes[column_of(at, part)] : 1.0F;
}

/* The products with their bias, and zeros past the row's end. */
SG_FUNCTION void load_products(const row *token, const batch *at, float *z) {
    if (token->dtype == FLOAT32) {
        SG_GLOBAL const float *from = (SG_GLOBAL const float *)token->values + at->start;
        SG_FOR_BATCH(part) {
            z[part] = is_inside(token, at, part) ? from[(sg_long)part * SG_GROUP] : 0.0F;
        }
    } else {
        SG_GLOBAL const sg_half *from = (SG_GLOBAL const sg_half *)token->values + at->start;
        sg_half bits[SG_BATCH];
        SG_FOR_BATCH(part) {
            bits[part] = is_inside(token, at, part) ? from[(sg_long)part * SG_GROUP] : 0;
        }
        SG_FOR_BATCH(part) {
            z[part] =
                token->dtype == FLOAT16 ? from_float16(bits[part]) : from_bfloat16(bits[part]);
        }
    }
    if (token->bias != 0) {
        SG_FOR_BATCH(part) {
            z[part] += is_inside(token, at, part) ? token->bias[column_of(at, part)] : 0.0F;
        }
    }
}

/* The slope of tanh at x, given t = tanh(x). Near t = 1 the plain 1 - t^2 would cancel. */
SG_FUNCTION float tanh_slope(float x, float t) {
    if (t * t < 0.75F) {
        return 1.0F - t * t;
    }
    const float e = expf(x < 0.0F ? 2.0F * x : -2.0F * x);
    return 4.0F * e / ((1.0F + e) * (1.0F + e));
}

/* Turns products into logits, with -inf past the row's end, and finds the softcap's slopes. */
SG_FUNCTION void activate(const row *token, const batch *at, float *z, float *slopes) {
    if (token->softcap == 0.0F) {
        SG_FOR_BATCH(part) {
            z[part] = rounded_product(z[part], token->scale);
            slopes[part] = 1.0F;
        }
    } else {
        const float inner = token->scale / token->softcap;
        SG_FOR_BATCH(part) {
            const float t = tanhf(z[part] * inner);
            slopes[part] = tanh_slope(z[part] * inner, t);
            z[part] = rounded_product(t, token->softcap);
        }
    }
    SG_FOR_BATCH(part) {
        z[part] = is_inside(token, at, part) ? z[part] : SG_MINUS_INFINITY;
    }
}

/* Writes a batch to the row's `out`, and returns the sum of its values as they were rounded. */
SG_FUNCTION float store(const row *token, const batch *at, const float *values) {
    float sum = 0.0F;
    if (token->out_dtype == FLOAT32) {
        SG_GLOBAL float *to = (SG_GLOBAL float *)token->out + at->start;
        SG_FOR_BATCH(part) {
            if (is_inside(token, at, part)) {
                to[(sg_long)part * SG_GROUP] = values[part];
                sum += values[part];
            }
        }
        return sum;
    }
    sg_half bits[SG_BATCH];
    if (token->out_dtype == FLOAT16) {
        SG_FOR_BATCH(part) {
            bits[part] = to_float16(values[part]);
            sum += from_float16(bits[part]);
        }
    } else {
        SG_FOR_BATCH(part) {
            bits[part] = to_bfloat16(values[part]);
            sum += from_bfloat16(bits[part]);
        }
    }
    SG_GLOBAL sg_half *to = (SG_GLOBAL sg_half *)token->out + at->start;
    SG_FOR_BATCH(part) {
        if (is_inside(token, at, part)) {
            to[(sg_long)part * SG_GROUP] = bits[part];
        }
    }
    return sum;
}

SG_FUNCTION void write_zeros(row token, int width) {
    const float zeros[SG_BATCH] = {0.0F};
    token.columns = width;
    for (int start = SG_THREAD; start < width; start += SG_BATCH * SG_GROUP) {
        const batch at = checked(start);
        store(&token, &at, zeros);
    }
}
