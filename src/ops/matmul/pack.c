#include "ops/matmul/pack.h"

sg_panels sg_take_panels(sg_workspace *workspace, const sg_microkernel *microkernel, int64_t depth,
                         int64_t columns) {
    sg_panels panels = sg_right_panels(microkernel, NULL, depth);
    panels.data =
        sg_workspace_take(workspace, sg_ceil_div(columns, panels.width), panels.panel_stride);
    return panels;
}

static bool usable_in_place(const sg_microkernel *microkernel, const sg_rows *from, int columns) {
    return sg_rows_are(from, microkernel->dtype) && columns % microkernel->per_word == 0;
}

/* Row `row` of a rectangle in the microkernel's dtype: where it lies, or else in `buffer`. */
SG_INLINE const void *read_values(const sg_microkernel *microkernel, const sg_rows *from,
                                  sg_rect rect, int64_t row, void *buffer) {
    if (microkernel->dtype == SG_BFLOAT16) {
        return sg_read_bfloat16_row(from, rect.row + row, rect.column, rect.columns, buffer);
    }
    return sg_read_row(from, rect.row + row, rect.column, rect.columns, buffer);
}

/* The same row, always copied to `to`, and padded with a zero to a whole word. */
static void copy_words(const sg_microkernel *microkernel, const sg_rows *from, sg_rect rect,
                       int row, char *to) {
    const void *values = read_values(microkernel, from, rect, row, to);
    const size_t bytes = (size_t)(rect.columns * sg_dtype_size(microkernel->dtype));
    if (values != to) {
        memcpy(to, values, bytes);
    }
    if (bytes % SG_WORD != 0) {
        memset(to + bytes, 0, SG_WORD - bytes % SG_WORD);
    }
}

sg_panels sg_pack_left(const sg_microkernel *microkernel, const sg_rows *from, sg_rect rect,
                       char *buffer) {
    if (from->offsets == NULL && usable_in_place(microkernel, from, rect.columns)) {
        const sg_panels rows = sg_left_panel(from, rect.row);
        return sg_panels_at(microkernel, &rows, 0, rect.column);
    }
    const ptrdiff_t stride = sg_words(microkernel, rect.columns) * SG_WORD;
    for (int row = 0; row < rect.rows; row++) {
        sg_prefetch_later_row(from, rect, row);
        copy_words(microkernel, from, rect, row, buffer + row * stride);
    }
    return (sg_panels){.data = buffer, .stride = stride, .step = SG_WORD};
}

/* Packs at most SG_ROW_BUFFER columns, which start a panel or else end within it. */
static void pack_columns(const sg_microkernel *microkernel, const sg_rows *from, sg_rect rect,
                         sg_panels to) {
    union {
        float floats[SG_ROW_BUFFER];
        uint16_t halves[SG_ROW_BUFFER];
    } buffers[2];
    const int parts = microkernel->per_word > 1 ? 2 : 1; /* the even row, and perhaps the odd one */
    for (int64_t row = 0; row < rect.rows; to.data += to.step) {
        const void *values[2] = {NULL, NULL};
        for (int part = 0; part < parts && row < rect.rows; part++, row++) {
            sg_prefetch_later_row(from, rect, row);
            values[part] = read_values(microkernel, from, rect, row, &buffers[part]);
        }
        microkernel->pack_step(to.data, to.panel_stride, values[0], values[1], rect.columns);
    }
}

void sg_pack_right(const sg_microkernel *microkernel, const sg_rows *from, sg_rect rect,
                   const sg_panels *to, int64_t k, int64_t column) {
    const int64_t end = rect.column + rect.columns;
    for (; rect.column < end; rect.column += rect.columns, column += rect.columns) {
        const int64_t within = column % to->width;
        const int64_t most = within > 0 ? to->width - within : SG_ROW_BUFFER;
        rect.columns = (int)sg_min(most, end - rect.column);
        pack_columns(microkernel, from, rect, sg_panels_at(microkernel, to, column, k));
    }
}

/* Transposes at most SG_LANES rows into one vector of columns. */
static void pack_vector(const sg_microkernel *microkernel, const sg_rows *from, sg_rect rect,
                        const sg_panels *to) {
    enum { WORDS = 128 };
    union {
        float floats[WORDS];
        uint16_t halves[2 * WORDS];
        uint32_t words[WORDS];
    } lanes[SG_LANES];
    memset(lanes + rect.rows, 0, sizeof *lanes * (size_t)(SG_LANES - rect.rows));
    for (const int64_t end = rect.columns; rect.column < end; rect.column += rect.columns) {
        rect.columns = (int)sg_min((int64_t)WORDS * microkernel->per_word, end - rect.column);
        const bool in_place = usable_in_place(microkernel, from, rect.columns);
        const uint32_t *words[SG_LANES];
        for (int lane = 0; lane < SG_LANES; lane++) {
            words[lane] = lanes[lane].words;
            if (lane >= rect.rows) {
                continue;
            }
            const void *own = sg_row_address(from, rect.row + lane, rect.column);
            if (in_place && (uintptr_t)own % SG_WORD == 0) {
                words[lane] = own;
            } else {
                copy_words(microkernel, from, rect, lane, (char *)&lanes[lane]);
            }
        }
        microkernel->pack_lanes(sg_panels_at(microkernel, to, rect.row, rect.column).data, words,
                                (int)sg_words(microkernel, rect.columns));
    }
}

void sg_pack_right_transposed(const sg_microkernel *microkernel, const sg_rows *from, sg_rect rect,
                              const sg_panels *to) {
    for (const int64_t end = rect.row + rect.rows; rect.row < end; rect.row += SG_LANES) {
        rect.rows = (int)sg_min(SG_LANES, end - rect.row);
        pack_vector(microkernel, from, rect, to);
    }
}
