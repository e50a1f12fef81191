#include "ops/layers/product_epilogue.h"

static sg_rows from_corner(const sg_product_job *job, const sg_tensor *tensor, sg_rect block,
                           int round_to) {
    if (!sg_present(tensor)) {
        return (sg_rows){0};
    }
    sg_rows rows = sg_rows_of(job->call->kernels, tensor, round_to);
    rows.data = sg_row_address(&rows, block.row, block.column);
    return rows;
}

sg_product_epilogue sg_product_epilogue_of(const sg_product_job *job, sg_rect block) {
    return (sg_product_epilogue){
        job,
        from_corner(job, &job->product.bias, block, (int)job->product.round_to),
        from_corner(job, &job->gate, block, SG_NONE),
        from_corner(job, &job->up, block, SG_NONE),
        from_corner(job, &job->hidden, block, SG_NONE),
        from_corner(job, &job->gate_gradient, block, SG_NONE),
        from_corner(job, &job->up_gradient, block, SG_NONE),
    };
}

void sg_product_regions(const void *data, const sg_matmul_task *task, sg_region *regions) {
    const sg_product_epilogue *self = data;
    const sg_rows *const all[] = {&self->gate, &self->up, &self->gate_gradient, &self->up_gradient,
                                  &self->hidden};
    int count = 0;
    for (size_t index = 0; index < sizeof all / sizeof *all && count < SG_REGIONS; index++) {
        if (all[index]->dtype != SG_NONE) {
            regions[count++] = sg_region_of(all[index], task->rect);
        }
    }
}

/* `sums` is one row of the product, padded to whole vectors. It is overwritten. */
static void activate_row(const sg_product_epilogue *self, sg_rect at, float *sums) {
    const sg_kernels *kernels = self->job->call->kernels;
    float gate[SG_ROW_BUFFER];
    float up[SG_ROW_BUFFER];
    sg_mlp_units units = {self->job->activation, NULL, sums, at.columns};
    if (self->gate.dtype != SG_NONE) {
        sg_copy_row(&self->gate, at.row, at.column, at.columns, gate);
        units.gate = gate;
    }
    if (self->job->backward) {
        sg_copy_row(&self->up, at.row, at.column, at.columns, up);
        units.up = up;
        kernels->units_backward(&units, sums, gate, up);
        sg_write_row(&self->gate_gradient, at.row, at.column, at.columns, gate);
        sg_write_row(&self->up_gradient, at.row, at.column, at.columns, up);
    } else {
        kernels->units_forward(&units, sums);
    }
    sg_write_row(&self->hidden, at.row, at.column, at.columns, sums);
}

void sg_finish_product(const void *data, const sg_matmul_task *task) {
    const sg_product_epilogue *self = data;
    const sg_product_job *job = self->job;
    const bool is_affine = self->bias.dtype != SG_NONE || job->product.scale != 1.0;
    sg_rect at = task->rect;
    float bias[SG_ROW_BUFFER];
    sg_copy_row(&self->bias, 0, at.column, at.columns, bias);
    for (int row = 0; row < task->rect.rows; row++, at.row++) {
        float *sums = task->sums + row * task->row_stride;
        if (is_affine) {
            job->call->kernels->accumulate(sums, bias, (float)job->product.scale, at.columns);
        }
        if (!job->backward) {
            sg_write_row(&self->up, at.row, at.column, at.columns, sums);
        }
        if (job->activation != 0) {
            activate_row(self, at, sums);
        }
    }
}
