/* The kernel set for Intel's AMX: that of AVX-512, and bfloat16 products in tile registers.
 *
 * A tile holds [16, 16] words. Tiles 0 to 3 sum two by two tiles of C, 4 and 5 hold A, and 6 and 7
 * hold B. A panel of B already has the layout that they need. */
#include "kernels/avx512/registers.h"

#include "kernels/amx/tiles.h"
#include "kernels/avx512bf16/pairs.h"
#include "kernels/shared/kept.h"
#include "kernels/shared/table.h"

enum { TILE = SG_LANES, ROWS = 2 * TILE, COPIED_STEPS = 3 * MICROTILE_COLUMNS };

/* Other libraries configure the tiles of the same threads, so a thread cannot remember having done
 * it. Reading the configuration costs much less than loading it. */
static void configure_tiles(void) {
    static const struct {
        uint8_t palette, start_row, reserved[14];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } WANTED = {.palette = 1,
                .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
    char present[sizeof WANTED] = {0};
    tile_store_config(present);
    if (memcmp(present, &WANTED, sizeof WANTED) != 0) {
        tile_load_config(&WANTED);
    }
}

/* Copies of what a tile cannot load where it lies. Rows are STEP_BYTES apart in both. */
typedef struct copies {
    _Alignas(SG_CACHE_LINE) char a[COPIED_STEPS / MICROTILE_COLUMNS][ROWS * STEP_BYTES];
    char b[TILE * STEP_BYTES];
} copies;

/* Copies `count` steps of A from `step` on, and pads them with zeros to a tile. Rows past the
 * microtile's own are left as they are, because their sums are never stored. */
static void copy_a(const sg_microtile *microtile, int step, int count, char *to) {
    const char *from = microtile->a + step * microtile->a_step;
    if (microtile->a_step != SG_WORD) {
        static const uint32_t ZEROS[ROWS];
        const uint32_t *steps[TILE];
        for (int index = 0; index < TILE; index++) {
            steps[index] = index < count ? (const void *)(from + index * microtile->a_step) : ZEROS;
        }
        pack_lanes(to, steps, microtile->rows);
        return;
    }
    const __mmask16 present = (__mmask16)((1U << count) - 1);
    for (ptrdiff_t row = 0; row < microtile->rows; row++) {
        _mm512_storeu_si512(to + row * STEP_BYTES,
                            _mm512_maskz_loadu_epi32(present, from + row * microtile->a_row));
    }
}

/* Prefetches the next `count` lines. `done` counts those of the present run. */
SG_INLINE void prefetch_lines(sg_lines *ahead, int *done, int count) {
    for (; count > 0 && ahead->runs > 0; count--) {
        SG_PREFETCH(ahead->data + (ptrdiff_t)*done * SG_CACHE_LINE);
        if (++*done >= ahead->lines) {
            *done = 0;
            ahead->data += ahead->stride;
            ahead->runs--;
        }
    }
}

/* Adds TILE steps to the sums of one or two tiles of rows, and one or two vectors. */
SG_INLINE void multiply_tiles(const char *a, ptrdiff_t a_row, const char *b, microtile_size size) {
    tile_load(4, a, a_row);
    tile_load(6, b, STEP_BYTES);
    tile_multiply(0, 4, 6);
    if (size.vectors > 1) {
        tile_load(7, b + SG_VECTOR_BYTES, STEP_BYTES);
        tile_multiply(1, 4, 7);
    }
    if (size.rows > TILE) {
        tile_load(5, a + TILE * a_row, a_row);
        tile_multiply(2, 5, 6);
        if (size.vectors > 1) {
            tile_multiply(3, 5, 7);
        }
    }
}

SG_INLINE void zero_sums(void) {
    tile_zero(0);
    tile_zero(1);
    tile_zero(2);
    tile_zero(3);
}

SG_INLINE void store_sums(sg_microtile microtile, int vector, microtile_size size) {
    vec sums[ROWS][2];
    tile_store(0, &sums[0][0], sizeof *sums);
    tile_store(1, &sums[0][1], sizeof *sums);
    if (size.rows > TILE) {
        tile_store(2, &sums[TILE][0], sizeof *sums);
        tile_store(3, &sums[TILE][1], sizeof *sums);
    }
    microtile.c += vector * microtile.c_vector;
    for (int row = 0; row < size.rows; row++) {
        store_microtile_row(&microtile, row, sums[row], size.vectors);
    }
}

/* Sums two vectors at a time. The second two reuse the copy of A, if all of it fits. */
static void multiply_bfloat16(const sg_microtile *given) {
    sg_microtile microtile = *given;
    const bool whole_rows = microtile.a_step == SG_WORD && microtile.rows % TILE == 0;
    const int lines = TILE / SG_STEPS_PER_LINE / (microtile.vectors > 2 ? 2 : 1);
    int prefetched = 0;
    copies copied;
    configure_tiles();
    for (int vector = 0; vector < microtile.vectors; vector += 2) {
        const microtile_size size = {microtile.rows, microtile.vectors - vector > 1 ? 2 : 1};
        zero_sums();
        for (int step = 0; step < microtile.steps; step += TILE) {
            const int count = microtile.steps - step < TILE ? microtile.steps - step : TILE;
            const char *b = microtile.b + (ptrdiff_t)step * STEP_BYTES;
            if (count < TILE && vector == 0) {
                const size_t bytes = (size_t)count * STEP_BYTES;
                memcpy(copied.b, b, bytes);
                memset(copied.b + bytes, 0, sizeof copied.b - bytes);
            }
            b = (count < TILE ? copied.b : b) + (ptrdiff_t)vector * SG_VECTOR_BYTES;
            prefetch_lines(&microtile.ahead, &prefetched, lines);
            if (whole_rows && count == TILE) {
                multiply_tiles(microtile.a + (ptrdiff_t)step * SG_WORD, microtile.a_row, b, size);
                continue;
            }
            char *a = panel_vector(copied.a[0], sizeof copied.a[0], step % COPIED_STEPS);
            if (vector == 0 || microtile.steps > COPIED_STEPS) {
                copy_a(&microtile, step, count, a);
            }
            multiply_tiles(a, STEP_BYTES, b, size);
        }
        store_sums(microtile, vector, size);
    }
}

static float peak_bfloat16(int rounds) {
    vec values[TILE];
    for (int row = 0; row < TILE; row++) {
        values[row] = vec_set(0.37F * (float)(row - 7));
    }
    configure_tiles();
    zero_sums();
    tile_load(4, values, sizeof *values);
    tile_load(6, values, sizeof *values);
    /* One instruction waits for the last that added to the same tile, so four tiles take turns. */
    for (int round = 0; round < rounds; round += 4) {
        tile_multiply(0, 4, 6);
        tile_multiply(1, 4, 6);
        tile_multiply(2, 4, 6);
        tile_multiply(3, 4, 6);
    }
    float sums[TILE][SG_LANES] = {{0}};
    tile_store(0, sums, sizeof *sums);
    return sums[0][0];
}

static const sg_microkernel microkernel_bfloat16 = {
    .multiply = multiply_bfloat16,
    .pack_logits = pack_logits_bfloat16,
    .pack_step = pack_step_bfloat16,
    .pack_lanes = pack_lanes,
    .peak = peak_bfloat16,
    .peak_operations = 4 * TILE * TILE * TILE,
    .dtype = SG_BFLOAT16,
    .per_word = 2,
    .rows = ROWS,
    .columns = MICROTILE_COLUMNS,
    .max_steps = COPIED_STEPS,
    .task_tokens = 256,
};

const sg_kernels sg_kernels_amx = {
    .name = "amx",
    .bfloat16 = &microkernel_bfloat16,
    .differentiate_kept = differentiate_kept,
    SHARED_KERNELS,
};
