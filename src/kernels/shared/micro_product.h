/* The register tile of a matrix product, for either kind of word. */
#ifndef SG_KERNELS_SHARED_MICRO_PRODUCT_H
#define SG_KERNELS_SHARED_MICRO_PRODUCT_H

enum {
    PANEL = TILE_VECTORS * SG_LANES,
    VECTOR_BYTES = SG_LANES * SG_WORD,
    STEP_BYTES = PANEL * SG_WORD,
};

/* Where the vector of `column` lies in one step of panels that are `stride` bytes apart. */
SG_INLINE char *panel_vector(char *step, ptrdiff_t stride, int column) {
    return step + (unsigned)column / PANEL * stride + (size_t)column % PANEL * SG_WORD;
}

/* A square at a time, in the form that compilers turn into shuffles. */
static void pack_lanes(char *to, const uint32_t *const rows[SG_LANES], int words) {
    for (int first = 0; first < words; first += SG_LANES) {
        uint32_t by_lane[SG_LANES][SG_LANES];
        uint32_t by_word[SG_LANES][SG_LANES];
        const int count = words - first < SG_LANES ? words - first : SG_LANES;
        for (int lane = 0; lane < SG_LANES; lane++) {
            if (count == SG_LANES) {
                memcpy(by_lane[lane], rows[lane] + first, VECTOR_BYTES);
            } else {
                memset(by_lane[lane], 0, VECTOR_BYTES);
                memcpy(by_lane[lane], rows[lane] + first, (size_t)count * SG_WORD);
            }
        }
        for (int word = 0; word < SG_LANES; word++) {
            SG_UNROLL
            for (int lane = 0; lane < SG_LANES; lane++) {
                by_word[word][lane] = by_lane[lane][word];
            }
        }
        for (int word = 0; word < count; word++) {
            memcpy(to + (ptrdiff_t)(first + word) * STEP_BYTES, by_word[word], VECTOR_BYTES);
        }
    }
}

/* sum + a * b, word by word. It is always a constant, and so is inlined. */
typedef vec (*multiply_add)(vec a, vec b, vec sum);

/* Always constants, so that each size gets a loop of its own. */
typedef struct tile_size {
    int rows;
    int vectors;
} tile_size;

SG_INLINE vec vec_broadcast_word(const char *word) {
    float value;
    memcpy(&value, word, sizeof value);
    return vec_set(value);
}

SG_INLINE void store_tile_row(const sg_micro_product *product, int row, const vec *sums,
                              int vectors) {
    const vec scale = vec_set(product->row_scale != NULL ? product->row_scale[row] : 1.0F);
    float *c = product->c + row * product->c_row;
    SG_UNROLL
    for (int column = 0; column < vectors; column++, c += product->c_vector) {
        vec_store(c, product->accumulate ? vec_fma(sums[column], scale, vec_load(c))
                                         : vec_mul(sums[column], scale));
    }
}

/* Adds one step of the sum: word `offset` of each row of A, times one row of the panel. */
SG_INLINE void multiply_step(vec sums[TILE_ROWS][TILE_VECTORS], const char *const a[TILE_ROWS],
                             ptrdiff_t offset, const char *b, tile_size size, multiply_add step) {
    const int vectors = size.vectors;
    vec columns[TILE_VECTORS];
    SG_UNROLL
    for (int column = 0; column < vectors; column++) {
        columns[column] = vec_load(b + (ptrdiff_t)column * VECTOR_BYTES);
    }
    SG_UNROLL
    for (int row = 0; row < size.rows; row++) {
        const vec word = vec_broadcast_word(a[row] + offset);
        SG_UNROLL
        for (int column = 0; column < vectors; column++) {
            sums[row][column] = step(word, columns[column], sums[row][column]);
        }
    }
}

SG_INLINE void multiply_tile(const sg_micro_product *given, tile_size size, multiply_add step) {
    const int vectors = size.vectors;
    /* A copy, because the compiler must assume that a store to C changes the original. */
    const sg_micro_product product = *given;
    const char *a[TILE_ROWS];
    vec sums[TILE_ROWS][TILE_VECTORS];
    SG_UNROLL
    for (int row = 0; row < TILE_ROWS; row++) {
        /* A short tile reads its first row again in place of the missing ones. */
        a[row] = product.a + (row < product.rows ? row : 0) * product.a_row;
        SG_UNROLL
        for (int column = 0; column < vectors; column++) {
            sums[row][column] = vec_set(0.0F);
        }
    }
    const char *b = product.b;
    ptrdiff_t offset = 0;
    for (int run = 0; run < product.ahead.runs; run++) {
        const char *line = product.ahead.data + run * product.ahead.stride;
        for (int left = product.ahead.lines; left > 0; left--, line += SG_CACHE_LINE) {
            SG_PREFETCH(line);
            SG_UNROLL
            for (int index = 0; index < SG_STEPS_PER_LINE; index++) {
                multiply_step(sums, a, offset, b, size, step);
                offset += product.a_step;
                b += STEP_BYTES;
            }
        }
    }
    for (const char *end = product.b + (ptrdiff_t)product.steps * STEP_BYTES; b < end;) {
        multiply_step(sums, a, offset, b, size, step);
        offset += product.a_step;
        b += STEP_BYTES;
    }
    SG_UNROLL
    for (int row = 0; row < size.rows; row++) {
        if (row < product.rows) {
            store_tile_row(&product, row, sums[row], vectors);
        }
    }
}

SG_INLINE void multiply_any_size(const sg_micro_product *product, multiply_add step) {
    if (TILE_VECTORS > 3 && product->vectors == 3) {
        multiply_tile(product, (tile_size){TILE_ROWS, 3}, step);
    } else if (TILE_VECTORS > 2 && product->vectors == 2) {
        multiply_tile(product, (tile_size){TILE_ROWS, 2}, step);
    } else if (TILE_VECTORS > 1 && product->vectors == 1) {
        multiply_tile(product, (tile_size){TILE_ROWS, 1}, step);
    } else if (product->rows == 1) {
        multiply_tile(product, (tile_size){1, TILE_VECTORS}, step);
    } else if (TILE_ROWS > 2 && product->rows == 2) {
        multiply_tile(product, (tile_size){2, TILE_VECTORS}, step);
    } else if (TILE_ROWS > 4 && product->rows <= 4) {
        multiply_tile(product, (tile_size){TILE_ROWS > 4 ? 4 : 1, TILE_VECTORS}, step);
    } else {
        multiply_tile(product, (tile_size){TILE_ROWS, TILE_VECTORS}, step);
    }
}

enum { PEAK_OPERATIONS = 2 * PEAK_SUMS * SG_LANES };

SG_INLINE float peak_loop(int rounds, multiply_add step) {
    /* Each sum is also a factor, so that no product can be shared or moved out of the loop. */
    float lanes[SG_LANES];
    for (int lane = 0; lane < SG_LANES; lane++) {
        lanes[lane] = -0.01F / (float)(rounds + lane);
    }
    const vec factor = vec_load(lanes);
    vec sums[PEAK_SUMS];
    SG_UNROLL
    for (int index = 0; index < PEAK_SUMS; index++) {
        sums[index] = vec_set(1.1F + (float)index);
    }
    for (int round = 0; round < rounds; round++) {
        SG_UNROLL
        for (int index = 0; index < PEAK_SUMS; index++) {
            sums[index] = step(sums[index], factor, sums[index]);
        }
    }
    SG_UNROLL
    for (int index = 1; index < PEAK_SUMS; index++) {
        sums[0] = vec_add(sums[0], sums[index]);
    }
    vec_store(lanes, sums[0]);
    float total = 0.0F;
    for (int lane = 0; lane < SG_LANES; lane++) {
        total += lanes[lane];
    }
    return total;
}

#endif
