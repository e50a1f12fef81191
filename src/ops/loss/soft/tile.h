/* A tile of the pass for the gradients, between gradients.c and products.c. */
#ifndef SG_OPS_LOSS_SOFT_TILE_H
#define SG_OPS_LOSS_SOFT_TILE_H

#include "ops/loss/soft/engine.h"

typedef struct sg_soft_tile {
    const sg_soft_engine *engine;
    int64_t chunk_start; /* the tokens of this pass over the vocabulary */
    int64_t chunk_end;
    sg_soft_rows logits;
    sg_panels by_token; /* G [tokens, entries], as the left operand of a product */
    sg_panels by_entry; /* G.T, likewise */
} sg_soft_tile;

/* Before the first block of some entries, for each block, and after the last tile. */
sg_status sg_centre_soft_tile(const sg_soft_tile *tile);
sg_status sg_multiply_soft_gradients(const sg_soft_tile *tile);
sg_status sg_write_soft_input_gradient(const sg_soft_tile *tile);

#endif
