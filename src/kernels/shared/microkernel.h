/* The microkernel, which sums one microtile in registers. It is the same for every dtype but for
 * its multiply-add instruction. */
#ifndef SG_KERNELS_SHARED_MICROKERNEL_H
#define SG_KERNELS_SHARED_MICROKERNEL_H

#include "kernels/shared/vector.h"

enum {
    MICROTILE_COLUMNS = MICROTILE_VECTORS * SG_LANES,
    STEP_BYTES = MICROTILE_COLUMNS * SG_WORD,
};

/* Where the vector of `column` lies in one step of panels that are `stride` bytes apart. */
SG_INLINE char *panel_vector(char *step, ptrdiff_t stride, int column) {
    return step + (unsigned)column / MICROTILE_COLUMNS * stride +
           (size_t)column % MICROTILE_COLUMNS * SG_WORD;
}

/* Transposes SG_LANES by SG_LANES words at a time, in loops that compilers turn into shuffles. */
static void pack_lanes(char *to, const uint32_t *const rows[SG_LANES], int words) {
    for (int first = 0; first < words; first += SG_LANES) {
        uint32_t by_lane[SG_LANES][SG_LANES];
        uint32_t by_word[SG_LANES][SG_LANES];
        const int count = words - first < SG_LANES ? words - first : SG_LANES;
        for (int lane = 0; lane < SG_LANES; lane++) {
            if (count == SG_LANES) {
                memcpy(by_lane[lane], rows[lane] + first, SG_VECTOR_BYTES);
            } else {
                memset(by_lane[lane], 0, SG_VECTOR_BYTES);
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
            memcpy(to + (ptrdiff_t)(first + word) * STEP_BYTES, by_word[word], SG_VECTOR_BYTES);
        }
    }
}

/* sum + a * b, word by word. Callers pass a constant, so the compiler inlines it. */
typedef vec (*multiply_add)(vec a, vec b, vec sum);

/* Callers pass constants, so the compiler makes one unrolled loop for each size. */
typedef struct microtile_size {
    int rows;
    int vectors;
} microtile_size;

SG_INLINE vec vec_broadcast_word(const char *word) {
    float value;
    memcpy(&value, word, sizeof value);
    return vec_set(value);
}

SG_INLINE void store_microtile_row(const sg_microtile *microtile, int row, const vec *sums,
                                   int vectors) {
    const vec scale = vec_set(microtile->row_scale != NULL ? microtile->row_scale[row] : 1.0F);
    float *c = microtile->c + row * microtile->c_row;
    SG_UNROLL
    for (int column = 0; column < vectors; column++, c += microtile->c_vector) {
        vec_store(c, microtile->accumulate ? vec_fma(sums[column], scale, vec_load(c))
                                           : vec_mul(sums[column], scale));
    }
}

/* Adds one step of the sum: word `offset` of each row of A, times one row of the panel. */
SG_INLINE void multiply_step(vec sums[MICROTILE_ROWS][MICROTILE_VECTORS],
                             const char *const a[MICROTILE_ROWS], ptrdiff_t offset, const char *b,
                             microtile_size size, multiply_add step) {
    const int vectors = size.vectors;
    vec columns[MICROTILE_VECTORS];
    SG_UNROLL
    for (int column = 0; column < vectors; column++) {
        columns[column] = vec_load(b + (ptrdiff_t)column * SG_VECTOR_BYTES);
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

SG_INLINE void multiply_microtile(const sg_microtile *given, microtile_size size,
                                  multiply_add step) {
    const int vectors = size.vectors;
    /* A copy, because the compiler must assume that a store to C changes the original. */
    const sg_microtile microtile = *given;
    const char *a[MICROTILE_ROWS];
    vec sums[MICROTILE_ROWS][MICROTILE_VECTORS];
    SG_UNROLL
    for (int row = 0; row < MICROTILE_ROWS; row++) {
        /* A microtile with fewer rows reads its first row again in place of the missing ones. */
        a[row] = microtile.a + (row < microtile.rows ? row : 0) * microtile.a_row;
        SG_UNROLL
        for (int column = 0; column < vectors; column++) {
            sums[row][column] = vec_set(0.0F);
        }
    }
    const char *b = microtile.b;
    ptrdiff_t offset = 0;
    for (int run = 0; run < microtile.ahead.runs; run++) {
        const char *line = microtile.ahead.data + run * microtile.ahead.stride;
        for (int left = microtile.ahead.lines; left > 0; left--, line += SG_CACHE_LINE) {
            SG_PREFETCH(line);
            SG_UNROLL
            for (int index = 0; index < SG_STEPS_PER_LINE; index++) {
                multiply_step(sums, a, offset, b, size, step);
                offset += microtile.a_step;
                b += STEP_BYTES;
            }
        }
    }
    for (const char *end = microtile.b + (ptrdiff_t)microtile.steps * STEP_BYTES; b < end;) {
        multiply_step(sums, a, offset, b, size, step);
        offset += microtile.a_step;
        b += STEP_BYTES;
    }
    SG_UNROLL
    for (int row = 0; row < size.rows; row++) {
        if (row < microtile.rows) {
            store_microtile_row(&microtile, row, sums[row], vectors);
        }
    }
}

SG_INLINE void multiply_any_size(const sg_microtile *microtile, multiply_add step) {
    if (MICROTILE_VECTORS > 3 && microtile->vectors == 3) {
        multiply_microtile(microtile, (microtile_size){MICROTILE_ROWS, 3}, step);
    } else if (MICROTILE_VECTORS > 2 && microtile->vectors == 2) {
        multiply_microtile(microtile, (microtile_size){MICROTILE_ROWS, 2}, step);
    } else if (MICROTILE_VECTORS > 1 && microtile->vectors == 1) {
        multiply_microtile(microtile, (microtile_size){MICROTILE_ROWS, 1}, step);
    } else if (microtile->rows == 1) {
        multiply_microtile(microtile, (microtile_size){1, MICROTILE_VECTORS}, step);
    } else if (MICROTILE_ROWS > 2 && microtile->rows == 2) {
        multiply_microtile(microtile, (microtile_size){2, MICROTILE_VECTORS}, step);
    } else if (MICROTILE_ROWS > 4 && microtile->rows <= 4) {
        multiply_microtile(microtile,
                           (microtile_size){MICROTILE_ROWS > 4 ? 4 : 1, MICROTILE_VECTORS}, step);
    } else {
        multiply_microtile(microtile, (microtile_size){MICROTILE_ROWS, MICROTILE_VECTORS}, step);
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
