#include "ops/matmul/pack.h"

#include "runtime/sizes.h"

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
        copy_words(matmul, from, block.row + row, block.column, block.columns,
                   buffer + row * row_bytes);
    }
    return (sg_left){buffer, row_bytes, SG_WORD};
}

/* One step of B across all its panels: a row of floats, or two of bfloat16 side by side. */
static const void *read_step(const sg_matmul *matmul, const sg_rows *from, sg_block block, int step,
                             void *buffer) {
    static const uint16_t ZEROS[SG_PIECE] = {0};
    const int64_t row = block.row + (int64_t)step * matmul->per_word;
    if (matmul->per_word == 1) {
        return sg_read_piece(from, row, block.column, block.columns, buffer);
    }
    uint16_t even[SG_PIECE];
    uint16_t odd[SG_PIECE];
    from->kernels->interleave(
        buffer, sg_read_bfloat16_piece(from, row, block.column, block.columns, even),
        row + 1 < block.row + block.rows
            ? sg_read_bfloat16_piece(from, row + 1, block.column, block.columns, odd)
            : ZEROS,
        block.columns);
    return buffer;
}

void sg_pack_right(const sg_matmul *matmul, const sg_rows *from, sg_block block, sg_panels to) {
    enum { VECTOR = SG_LANES * SG_WORD };
    const int panel_bytes = matmul->panel * SG_WORD;
    const int steps = (int)sg_words(matmul, block.rows);
    union {
        float floats[SG_PIECE];
        uint32_t pairs[SG_PIECE];
    } buffer;
    for (int step = 0; step < steps; step++) {
        const char *words = read_step(matmul, from, block, step, &buffer);
        char *panel = to.data + (ptrdiff_t)step * panel_bytes;
        int place = 0;
        int left = block.columns * SG_WORD;
        for (; left >= VECTOR; left -= VECTOR, words += VECTOR) {
            memcpy(panel + place, words, VECTOR);
            place += VECTOR;
            if (place == panel_bytes && left > VECTOR) {
                panel += to.stride;
                place = 0;
            }
        }
        if (left > 0) {
            memset(panel + place, 0, VECTOR);
            memcpy(panel + place, words, (size_t)left);
        }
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
        for (int lane = 0; lane < rows; lane++) {
            copy_words(matmul, from, row + lane, column, count, &lanes[lane]);
        }
        const int64_t first = column / matmul->per_word;
        const int words = (int)sg_words(matmul, count);
        for (int word = 0; word < words; word++) {
            uint32_t *vector = (uint32_t *)(to + (first + word) * panel_bytes);
            for (int lane = 0; lane < SG_LANES; lane++) {
                vector[lane] = lanes[lane].words[word];
            }
        }
    }
}
