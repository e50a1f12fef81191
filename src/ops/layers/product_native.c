/* A sum of products on the matrix-product driver.
 *
 * The result is cut into blocks, so that the packed copies of the operands stay small. For each
 * block, the threads first pack the right operands together, and then run its tasks. A left operand
 * is read where it lies, unless it is stored transposed. */
#include "ops/layers/product.h"
#include "ops/layers/product_epilogue.h"
#include "ops/layers/product_tasks.h"
#include "ops/matmul/sizing.h"
#include "runtime/parallel.h"

enum {
    PACKED_DEPTH = 64, /* of one task that packs an operand's rows */
    MOST_STEPS = 192,  /* in one slice. Longer sums would be less accurate than torch's. */
    SHORT_DEPTH = 32,
};

/* Either operand as a matrix [depth, width], which is how it is packed. */
typedef struct operand {
    sg_rows rows;     /* [depth, width], or [width, depth] if it is `by_depth` */
    bool by_depth;    /* its neighbouring elements run along the depth */
    sg_panels panels; /* of one block */
    bool packed;      /* otherwise the driver reads `rows` */
} operand;

typedef struct term {
    const sg_microkernel *microkernel;
    int64_t depth;
    operand left;
    operand right;
} term;

typedef struct engine {
    const sg_product_job *job;
    term terms[SG_MAX_TERMS];
    sg_product_tasks tasks;
    sg_matmul_scratch *scratch;
} engine;

static int64_t magnitude(int64_t stride) {
    return stride < 0 ? -stride : stride;
}

static operand operand_of(const sg_product_job *job, const sg_tensor *matrix, int depth_dim) {
    const int width_dim = 1 - depth_dim;
    const bool by_depth =
        matrix->shape[width_dim] == 1 ||
        (matrix->shape[depth_dim] > 1 &&
         magnitude(matrix->strides[depth_dim]) <= magnitude(matrix->strides[width_dim]));
    const int outer = by_depth ? width_dim : depth_dim;
    sg_tensor seen = *matrix;
    seen.strides[0] = matrix->strides[outer];
    seen.strides[1] = matrix->strides[1 - outer];
    seen.shape[1] = matrix->shape[1 - outer];
    return (operand){.rows = sg_rows_of(job->call->kernels, &seen, (int)job->product.round_to),
                     .by_depth = by_depth};
}

static term term_of(const sg_product_job *job, int index) {
    const sg_tensor *left = &job->product.left[index];
    const sg_tensor *right = &job->product.right[index];
    const int64_t shared = left->dtype == right->dtype ? left->dtype : SG_FLOAT32;
    const int64_t dtype = job->product.round_to != SG_NONE ? job->product.round_to : shared;
    term made = {sg_microkernel_for(job->call->kernels, dtype), left->shape[1],
                 operand_of(job, left, 1), operand_of(job, right, 0)};
    made.left.packed = !made.left.by_depth;
    /* Under a few rows, each part of the right operand is used once. The task that uses it then
     * packs it, which saves writing it to memory. The driver does that for one operand at most. */
    made.right.packed = made.right.by_depth || job->rows > SG_FEW_ROWS;
    made.left.packed |= !made.right.packed;
    return made;
}

static void lay_out(void *data, sg_workspace *workspace) {
    engine *self = data;
    int steps = 0;
    for (int index = 0; index < self->job->terms; index++) {
        term *each = &self->terms[index];
        steps = (int)sg_max(steps, each->microkernel->max_steps);
        if (each->left.packed) {
            each->left.panels =
                sg_take_panels(workspace, each->microkernel, each->depth, self->tasks.block_rows);
        }
        if (each->right.packed) {
            each->right.panels = sg_take_panels(workspace, each->microkernel, each->depth,
                                                self->tasks.block_columns);
        }
    }
    const int64_t rows = self->tasks.rows;
    const int64_t columns = self->tasks.columns;
    self->scratch = sg_take_matmul_scratch(workspace, self->job->call->threads, rows * columns,
                                           sg_max(rows, columns) * steps);
}

/* ---- Packing --------------------------------------------------------------------------------- */

/* An operand's rows or columns from `first` on. */
static sg_rows part_of(const operand *of, int64_t first) {
    sg_rows part = of->rows;
    if (part.data != NULL) { /* an operand of depth 0 may have no address */
        part.data = sg_row_address(&part, of->by_depth ? first : 0, of->by_depth ? 0 : first);
    }
    return part;
}

typedef struct packing {
    const term *term;
    const operand *operand;
    sg_rows from;
    int64_t width;
} packing;

static void pack_task(const void *data, sg_task task) {
    const packing *self = data;
    const int count = (int)(task.end - task.begin);
    if (self->operand->by_depth) {
        sg_pack_right_transposed(self->term->microkernel, &self->from,
                                 (sg_rect){task.begin, 0, count, (int)self->term->depth},
                                 &self->operand->panels);
    } else {
        sg_pack_right(self->term->microkernel, &self->from,
                      (sg_rect){task.begin, 0, count, (int)self->width}, &self->operand->panels,
                      task.begin, 0);
    }
}

static sg_status pack(const engine *self, bool left, int64_t first, int64_t width) {
    for (int index = 0; index < self->job->terms; index++) {
        const term *each = &self->terms[index];
        const operand *of = left ? &each->left : &each->right;
        const packing work = {each, of, part_of(of, first), width};
        if (of->packed && each->depth > 0) {
            SG_TRY(sg_parallel_for(self->job->call, of->by_depth ? width : each->depth,
                                   of->by_depth ? SG_LANES : PACKED_DEPTH, pack_task, &work));
        }
    }
    return SG_OK;
}

/* ---- Multiplying ----------------------------------------------------------------------------- */

/* Short sums lose less to rounding. A product of few rows waits for memory, so they cost it
 * nothing. */
static int slice_depth_of(const sg_product_job *job, const term *of) {
    sg_microkernel shorter = *of->microkernel;
    shorter.max_steps = (int)sg_min(shorter.max_steps, MOST_STEPS);
    return job->rows <= SG_LANES ? SHORT_DEPTH : sg_even_slice_depth(&shorter, of->depth);
}

static sg_status multiply_block(const engine *self, sg_rect block) {
    const sg_product_epilogue epilogue = sg_product_epilogue_of(self->job, block);
    sg_matmul matmuls[SG_MAX_TERMS];
    sg_rows operands[SG_MAX_TERMS][2];
    for (int index = 0; index < self->job->terms; index++) {
        const term *each = &self->terms[index];
        operands[index][0] = part_of(&each->left, block.row);
        operands[index][1] = part_of(&each->right, block.column);
        matmuls[index] = (sg_matmul){
            .microkernel = each->microkernel,
            .rows = block.rows,
            .columns = block.columns,
            .depth = each->depth,
            .a = {.matrix = each->left.packed ? NULL : &operands[index][0],
                  .panels = each->left.panels},
            .b = {.matrix = each->right.packed ? NULL : &operands[index][1],
                  .panels = each->right.panels},
            .c = {.accumulate = index > 0},
            .task_rows = self->tasks.rows,
            .task_columns = self->tasks.columns,
            .slice_depth = slice_depth_of(self->job, each),
            .plus = index + 1 < self->job->terms ? &matmuls[index + 1] : NULL,
            .epilogue = sg_finish_product,
            .epilogue_regions = sg_product_regions,
            .data = &epilogue,
            .scratch = self->scratch,
        };
    }
    return sg_run_matmul(self->job->call, matmuls);
}

static sg_status run(void *data) {
    const engine *self = data;
    const sg_product_job *job = self->job;
    sg_rect block = {0};
    for (; block.row < job->rows; block.row += block.rows) {
        block.rows = (int)sg_min(self->tasks.block_rows, job->rows - block.row);
        SG_TRY(pack(self, true, block.row, block.rows));
        for (block.column = 0; block.column < job->columns; block.column += block.columns) {
            block.columns = (int)sg_min(self->tasks.block_columns, job->columns - block.column);
            if (block.row == 0 || block.columns < job->columns) {
                SG_TRY(pack(self, false, block.column, block.columns));
            }
            SG_TRY(multiply_block(self, block));
        }
    }
    return SG_OK;
}

sg_status sg_product_native(const sg_product_job *job) {
    engine self = {.job = job};
    sg_product_sizes sizes = {job->rows, job->columns, 0, 0, job->call->threads};
    for (int index = 0; index < job->terms; index++) {
        const term each = self.terms[index] = term_of(job, index);
        const int64_t bytes = sg_words(each.microkernel, each.depth) * SG_WORD;
        sizes.row_bytes += each.left.packed ? bytes : 0;
        sizes.column_bytes += each.right.packed ? bytes : 0;
    }
    self.tasks = sg_cut_product(&sizes);
    return sg_with_workspace(job->call, lay_out, run, &self);
}
