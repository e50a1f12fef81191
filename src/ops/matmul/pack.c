#include "ops/matmul/pack.h"

#include "runtime/compiler.h"
#include "runtime/sizes.h"

/* A block's rows are too short for the hardware to see the next ones coming. */
SG_INLINE void fetch_later_row(const sg_rows *from, sg_block block, int row) {
    enum { DISTANCE = 6 };
    if (row + DISTANCE < block.rows && from->column_stride == 1) {
        const char *start = sg_row_address(from, block.row + row + DISTANCE, block.column);
        const int64_t bytes = block.columns * sg_dtype_size(from->dtype);
        for (int64_t at = 0; at < bytes; at += SG_CACHE_LINE) {
            SG_PREFETCH(start + at);
        }
    }
}

static bool in_place(const sg_matmul *matmul, const sg_rows *from, int columns) {
    return sg_rows_are(from, matmul->per_word == 2 ? SG_BFLOAT16 : SG_FLOAT32) &&
           columns % matmul->per_word == 0;
}

/* Copies a piece of a row to `to` as words. */
static void copy_words(const sg_matmul *matmul, const sg_rows *from, int64_t row, int64_t column,
                       int count, void *to) {
    const void *piece;
    if (matmul->per_word == 2) {
        piece = sg_read_bfloat16_piece(from, row, column, count, to);
        if (count % 2 != 0) {
            ((uint16_t *)to)[count] = 0;
        }
    } else {
        piece = sg_read_piece(from, row, column, count, to);
    }
    if (piece != to) {
        memcpy(to, piece, (size_t)count * SG_WORD / (size_t)matmul->per_word);
    }
}

sg_left sg_pack_left(const sg_matmul *matmul, const sg_rows *from, sg_block block, char *buffer) {
    if (from->offsets == NULL && in_place(matmul, from, block.columns)) {
        return (sg_left){sg_row_address(from, block.row, block.column),
                         from->row_stride * sg_dtype_size(from->dtype), SG_WORD};
    }
    const ptrdiff_t row_bytes = (ptrdiff_t)matmul->depth * SG_WORD;
    for (int row = 0; row < block.rows; row++) {
        fetch_later_row(from, block, row);
        copy_words(matmul, from, block.row + row, block.column, block.columns,
                   buffer + row * row_bytes);
    }
    return (sg_left){buffer, row_bytes, SG_WORD};
}

static const void *read_values(const sg_matmul *matmul, const sg_rows *from, sg_block block,
                               int row, void *buffer) {
    if (row >= block.rows) {
        return NULL;
    }
    fetch_later_row(from, block, row);
    if (matmul->per_word == 2) {
        return sg_read_bfloat16_piece(from, block.row + row, block.column, block.columns, buffer);
    }
    return sg_read_piece(from, block.row + row, block.column, block.columns, buffer);
}

void sg_pack_right(const sg_matmul *matmul, const sg_rows *from, sg_block block, sg_panels to) {
    union {
        float floats[SG_PIECE];
        uint16_t halves[SG_PIECE];
    } even, odd;
    for (int row = 0; row < block.rows; row += matmul->per_word) {
        matmul->pack_step(to.data, to.stride, read_values(matmul, from, block, row, &even),
                          matmul->per_word == 2 ? read_values(matmul, from, block, row + 1, &odd)
                                                : NULL,
                          block.columns);
        to.data += (ptrdiff_t)matmul->panel * SG_WORD;
    }
}

void sg_pack_right_transposed(const sg_matmul *matmul, const sg_rows *from, int64_t row, int rows,
                              int64_t columns, char *to) {
    enum { WORDS = 128 };
    const int piece = WORDS * matmul->per_word;
    const ptrdiff_t panel_bytes = (ptrdiff_t)matmul->panel * SG_WORD;
    union {
        float floats[WORDS];
        uint16_t halves[2 * WORDS];
        uint32_t words[WORDS];
    } lanes[SG_LANES];
    memset(lanes + rows, 0, sizeof *lanes * (size_t)(SG_LANES - rows));
    for (int64_t column = 0; column < columns; column += piece) {
        const int count = (int)sg_min(piece, columns - column);
        const uint32_t *words[SG_LANES];
        for (int lane = 0; lane < SG_LANES; lane++) {
            words[lane] = lanes[lane].words;
            const void *own = lane < rows ? sg_row_address(from, row + lane, column) : NULL;
            if (own != NULL && in_place(matmul, from, count) && (uintptr_t)own % SG_WORD == 0) {
                words[lane] = own;
            } else if (own != NULL) {
                copy_words(matmul, from, row + lane, column, count, &lanes[lane]);
            }
        }
        matmul->pack_lanes(to + column / matmul->per_word * panel_bytes, words,
                           (int)sg_words(matmul, count));
    }
}
