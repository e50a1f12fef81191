#include "ops/matmul/slice.h"

/* Spreads the cache lines of a slice's regions evenly over its microtiles. */
typedef struct prefetcher {
    const sg_region *region; /* with `row` and `line`, the next cache line to fetch */
    const sg_region *end;
    int64_t row;
    int64_t line;
    int share; /* lines that each microtile should fetch */
    int most;  /* lines that one microtile has the time to fetch */
    int owed;  /* lines that are due, but did not make up a whole row */
} prefetcher;

static int64_t row_lines(const sg_region *region) {
    const int64_t before = (int64_t)((uintptr_t)region->data % SG_CACHE_LINE);
    return sg_ceil_div(before + region->bytes, SG_CACHE_LINE);
}

static prefetcher start_prefetch(const sg_slice *slice, int64_t microtiles) {
    int64_t lines = 0;
    for (int index = 0; index < SG_REGIONS; index++) {
        lines += slice->ahead[index].rows * row_lines(&slice->ahead[index]);
    }
    const int most = slice->steps / SG_STEPS_PER_LINE;
    return (prefetcher){.region = slice->ahead,
                        .end = slice->ahead + SG_REGIONS,
                        .share = (int)sg_min(sg_ceil_div(lines, sg_max(microtiles - 2, 1)), most),
                        .most = most};
}

/* The lines for the next microtile: whole rows of a region if they are short, or part of one. */
SG_INLINE sg_lines next_share(prefetcher *at) {
    for (; at->region < at->end && at->row >= at->region->rows; at->region++) {
        at->row = 0;
    }
    if (at->region == at->end || at->share == 0) {
        return (sg_lines){0};
    }
    const sg_region *region = at->region;
    const int64_t lines = row_lines(region);
    sg_lines share = {region->data + at->row * region->stride, region->stride, 1, 0};
    at->owed = (int)sg_min(at->owed + at->share, at->most);
    if (lines <= at->most / 2) {
        share.lines = (int)lines;
        share.runs = (int)sg_min(at->owed / share.lines, region->rows - at->row);
        at->row += share.runs;
    } else {
        share.data += at->line * SG_CACHE_LINE;
        share.lines = (int)sg_min(at->owed, lines - at->line);
        at->line = at->line + share.lines < lines ? at->line + share.lines : 0;
        at->row += at->line == 0;
    }
    at->owed -= share.runs * share.lines;
    return share;
}

SG_INLINE void place_microtile(const sg_microkernel *microkernel, const sg_slice *slice, int row,
                               int panel, sg_microtile *microtile) {
    const int column = panel * microkernel->columns;
    microtile->a = slice->a.data + row * slice->a.stride;
    microtile->b = slice->b.data + panel * slice->b.panel_stride;
    microtile->c = slice->c + row * slice->c_row + column / SG_LANES * slice->c_vector;
    microtile->row_scale = slice->row_scale != NULL ? slice->row_scale + row : NULL;
    microtile->rows = (int)sg_min(microkernel->rows, slice->rows - row);
    microtile->vectors =
        (int)sg_ceil_div(sg_min(microkernel->columns, slice->columns - column), SG_LANES);
}

void sg_multiply_slice(const sg_microkernel *microkernel, const sg_slice *slice) {
    const int across = (int)sg_ceil_div(slice->columns, microkernel->columns);
    const int down = (int)sg_ceil_div(slice->rows, microkernel->rows);
    prefetcher ahead = start_prefetch(slice, (int64_t)across * down);
    sg_microtile microtile = {
        .a_row = slice->a.stride,
        .a_step = slice->a.step,
        .c_row = slice->c_row,
        .c_vector = slice->c_vector,
        .steps = slice->steps,
        .accumulate = slice->accumulate,
    };
    if (slice->rows <= SG_THIN_ROWS && microkernel->multiply_thin != NULL &&
        slice->columns % SG_PANEL_MULTIPLE == 0) {
        ahead = start_prefetch(slice, slice->columns / SG_PANEL_MULTIPLE);
        for (int panel = 0; panel < across; panel += SG_PANEL_MULTIPLE / microkernel->columns) {
            microtile.ahead = next_share(&ahead);
            place_microtile(microkernel, slice, 0, panel, &microtile);
            microkernel->multiply_thin(&microtile, slice->b.panel_stride);
        }
        return;
    }
    /* The operand of the outer loop stays in the L1 cache, and is usually a panel of B. But panels
     * that are one vector wide stream from L2 as fast as they are used. Then the rows of A stay
     * instead, because their stride may map many of them to the same few sets of L2. */
    const bool rows_outside = microkernel->columns == SG_LANES;
    for (int outer = 0; outer < (rows_outside ? down : across); outer++) {
        for (int inner = 0; inner < (rows_outside ? across : down); inner++) {
            microtile.ahead = next_share(&ahead);
            place_microtile(microkernel, slice, (rows_outside ? outer : inner) * microkernel->rows,
                            rows_outside ? inner : outer, &microtile);
            microkernel->multiply(&microtile);
        }
    }
}
