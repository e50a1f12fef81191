#include "ops/matmul/product.h"

#include "runtime/sizes.h"
#include "runtime/workspace.h"

/* More requests at once than this would stall the core until memory answered. */
enum { MOST_LINES_AT_ONCE = 48 };

typedef struct prefetcher {
    const sg_region *region;
    const sg_region *end;
    int64_t row;
    int64_t offset;
    int64_t share; /* lines for each register tile */
} prefetcher;

static prefetcher start_prefetch(const sg_region *regions, int64_t tiles) {
    int64_t lines = 0;
    for (int index = 0; index < SG_REGIONS; index++) {
        lines += regions[index].rows * sg_ceil_div(regions[index].bytes, SG_CACHE_LINE);
    }
    const int64_t share = sg_min(sg_ceil_div(lines, sg_max(tiles, 1)), MOST_LINES_AT_ONCE);
    return (prefetcher){regions, regions + SG_REGIONS, 0, 0, share};
}

SG_INLINE void prefetch_share(prefetcher *at) {
    int64_t left = at->share * SG_CACHE_LINE;
    while (left > 0 && at->region < at->end) {
        if (at->row >= at->region->rows) {
            at->region++;
            at->row = 0;
            continue;
        }
        const char *row = at->region->data + at->row * at->region->stride;
        const int64_t stop = sg_min(at->region->bytes, at->offset + left);
        for (; at->offset < stop; at->offset += SG_CACHE_LINE, left -= SG_CACHE_LINE) {
            SG_PREFETCH(row + at->offset);
        }
        if (at->offset >= at->region->bytes) {
            at->row++;
            at->offset = 0;
        }
    }
}

void sg_multiply(const sg_matmul *matmul, const sg_product *product) {
    const int panels = (int)sg_ceil_div(product->columns, matmul->panel);
    prefetcher ahead =
        start_prefetch(product->ahead, panels * sg_ceil_div(product->rows, matmul->rows));
    sg_micro_product tile = {
        .a_row = product->a.row,
        .a_step = product->a.step,
        .c_row = product->c_row,
        .c_vector = product->c_vector,
        .steps = product->steps,
        .accumulate = product->accumulate,
    };
    for (int panel = 0; panel < panels; panel++) {
        const int column = panel * matmul->panel;
        float *c = product->c + column / SG_LANES * product->c_vector;
        tile.b = product->b.data + panel * product->b.stride;
        tile.vectors = (int)sg_ceil_div(sg_min(matmul->panel, product->columns - column), SG_LANES);
        for (int row = 0; row < product->rows; row += matmul->rows) {
            tile.a = product->a.data + row * product->a.row;
            tile.c = c + row * product->c_row;
            tile.row_scale = product->row_scale != NULL ? product->row_scale + row : NULL;
            tile.rows = (int)sg_min(matmul->rows, product->rows - row);
            prefetch_share(&ahead);
            matmul->multiply(&tile);
        }
    }
}
