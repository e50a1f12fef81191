#include "ops/matmul/product.h"

#include "runtime/compiler.h"
#include "runtime/sizes.h"

/* Deals the lines of a product's regions out to its register tiles. */
typedef struct prefetcher {
    const sg_region *region;
    const sg_region *end;
    int64_t row;
    int64_t line;
    int share; /* lines that are due with each tile */
    int most;  /* that a tile can take */
    int owed;
} prefetcher;

static int64_t row_lines(const sg_region *region) {
    const int64_t before = (int64_t)((uintptr_t)region->data % SG_CACHE_LINE);
    return sg_ceil_div(before + region->bytes, SG_CACHE_LINE);
}

static prefetcher start_prefetch(const sg_product *product, int64_t tiles) {
    int64_t lines = 0;
    for (int index = 0; index < SG_REGIONS; index++) {
        lines += product->ahead[index].rows * row_lines(&product->ahead[index]);
    }
    const int most = product->steps / SG_STEPS_PER_LINE;
    return (prefetcher){.region = product->ahead,
                        .end = product->ahead + SG_REGIONS,
                        .share = (int)sg_min(sg_ceil_div(lines, sg_max(tiles - 2, 1)), most),
                        .most = most};
}

/* Whole rows if they are short, or else a piece of one. */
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

SG_INLINE void multiply_at(const sg_matmul *matmul, const sg_product *product, int row, int panel,
                           sg_micro_product *tile) {
    const int column = panel * matmul->panel;
    tile->a = product->a.data + row * product->a.row;
    tile->b = product->b.data + panel * product->b.stride;
    tile->c = product->c + row * product->c_row + column / SG_LANES * product->c_vector;
    tile->row_scale = product->row_scale != NULL ? product->row_scale + row : NULL;
    tile->rows = (int)sg_min(matmul->rows, product->rows - row);
    tile->vectors = (int)sg_ceil_div(sg_min(matmul->panel, product->columns - column), SG_LANES);
    matmul->multiply(tile);
}

void sg_multiply(const sg_matmul *matmul, const sg_product *product) {
    const int panels = (int)sg_ceil_div(product->columns, matmul->panel);
    const int bands = (int)sg_ceil_div(product->rows, matmul->rows);
    prefetcher ahead = start_prefetch(product, (int64_t)panels * bands);
    sg_micro_product tile = {
        .a_row = product->a.row,
        .a_step = product->a.step,
        .c_row = product->c_row,
        .c_vector = product->c_vector,
        .steps = product->steps,
        .accumulate = product->accumulate,
    };
    /* Panels of one vector stream from the second cache as fast as they are used. So a band of A,
     * whose strides may crowd a few of that cache's sets, is read only once. */
    const bool by_band = matmul->panel == SG_LANES;
    for (int outer = 0; outer < (by_band ? bands : panels); outer++) {
        for (int inner = 0; inner < (by_band ? panels : bands); inner++) {
            tile.ahead = next_share(&ahead);
            multiply_at(matmul, product, (by_band ? outer : inner) * matmul->rows,
                        by_band ? inner : outer, &tile);
        }
    }
}
