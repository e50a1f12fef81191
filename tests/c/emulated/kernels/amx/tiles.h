/* AMX in plain C, as Intel's manual defines it. Where the CPU would fault, this aborts. */
#ifndef SG_KERNELS_AMX_TILES_H
#define SG_KERNELS_AMX_TILES_H

#include <immintrin.h>
#include <stdlib.h>

static _Thread_local struct {
    uint8_t config[64];
    __m512i rows[8][16];
} tiles;

static inline void tile_load_config(const void *from) {
    memset(&tiles, 0, sizeof tiles);
    memcpy(tiles.config, from, sizeof tiles.config);
    /* Only this is emulated: palette 1, with eight tiles of 16 rows of 64 bytes. */
    for (int byte = 0; byte < 64; byte++) {
        const int width = byte >= 16 && byte < 32 && byte % 2 == 0 ? 64 : 0;
        const int height = byte >= 48 && byte < 56 ? 16 : 0;
        if (tiles.config[byte] != (byte == 0 ? 1 : width + height)) {
            abort();
        }
    }
}

static inline void tile_store_config(void *to) {
    memcpy(to, tiles.config, sizeof tiles.config);
}

static inline __m512i *rows_of(int tile) {
    if (tiles.config[0] != 1) {
        abort();
    }
    return tiles.rows[tile];
}

static inline void tile_zero(int tile) {
    memset(rows_of(tile), 0, sizeof *tiles.rows);
}

static inline void tile_load(int tile, const void *from, ptrdiff_t stride) {
    for (int row = 0; row < 16; row++) {
        memcpy(rows_of(tile) + row, (const char *)from + row * stride, 64);
    }
}

static inline void tile_store(int tile, void *to, ptrdiff_t stride) {
    for (int row = 0; row < 16; row++) {
        memcpy((char *)to + row * stride, rows_of(tile) + row, 64);
    }
}

/* Each row sums its even and its odd products apart, and adds both to c at the end. */
__attribute__((no_sanitize("address", "undefined"))) static void tile_multiply(int c, int a,
                                                                               int b) {
    if (c == a || c == b || a == b) {
        abort();
    }
    __m512i *sums = rows_of(c);
    const __m512i *left = rows_of(a);
    const __m512i *right = rows_of(b);
    for (int row = 0; row < 16; row++) {
        __m512 even = {0};
        __m512 odd = {0};
        for (int step = 0; step < 16; step++) {
            const uint32_t word = left[row][step];
            even += (__m512)(right[step] << 16) * sg_bits_float(word << 16);
            odd += (__m512)(right[step] & 0xFFFF0000U) * sg_bits_float(word & 0xFFFF0000U);
        }
        sums[row] = (__m512i)((__m512)sums[row] + (even + odd));
    }
}

#endif
