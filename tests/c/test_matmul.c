/* The matrix-product driver and the microkernels, against double arithmetic. */
#include "ops/matmul/sizing.h"
#include "runtime/parallel.h"
#include "support.h"

enum { MAX_THREADS = 3 };

typedef enum form { AS_MATRIX, AS_PANELS, AS_TRANSPOSE } form;

/* A product to check. `matmul` has its sizes and options, and check_product fills in the rest. */
typedef struct product {
    sg_matmul matmul;
    sg_dtype dtype;
    form a_form;
    form b_form;
    bool in_scratch;
    bool scaled;
    int threads;
    sg_tensor a;     /* [rows, depth] */
    sg_tensor b;     /* [depth, columns] */
    sg_tensor scale; /* [slices, rows] */
    sg_tensor seen;  /* [splits * rows, columns]: what the epilogue was given */
} product;

static const sg_microkernel *microkernel_for(sg_dtype dtype) {
    return sg_microkernel_for(test_call().kernels, dtype);
}

static sg_tensor transposed(sg_tensor matrix) {
    return (sg_tensor){matrix.data,
                       matrix.dtype,
                       2,
                       {matrix.shape[1], matrix.shape[0]},
                       {matrix.strides[1], matrix.strides[0]}};
}

static void record_sums(const void *data, const sg_matmul_task *task) {
    const product *self = data;
    const int64_t first = task->split * self->matmul.rows + task->rect.row;
    for (int64_t row = 0; row < task->rect.rows; row++) {
        for (int64_t column = 0; column < task->rect.columns; column++) {
            const float *vector =
                task->sums + row * task->row_stride + column / SG_LANES * task->vector_stride;
            const int64_t at = (first + row) * self->matmul.columns + task->rect.column + column;
            ((float *)self->seen.data)[at] += vector[column % SG_LANES];
        }
    }
}

/* Packs `tensor` as B, either straight or by way of a view of its transpose. */
static sg_panels pack(const sg_microkernel *microkernel, sg_tensor tensor, form how) {
    const int depth = (int)tensor.shape[0];
    const int columns = (int)tensor.shape[1];
    sg_panels panels = sg_right_panels(microkernel, NULL, depth);
    panels.data = new_buffer(sg_ceil_div(columns, panels.width) * panels.panel_stride);
    if (how == AS_TRANSPOSE) {
        tensor = transposed(tensor);
    }
    const sg_rows rows = sg_rows_of(test_call().kernels, &tensor, SG_NONE);
    if (how == AS_TRANSPOSE) {
        sg_pack_right_transposed(microkernel, &rows, (sg_rect){0, 0, columns, depth}, &panels);
    } else {
        sg_pack_right(microkernel, &rows, (sg_rect){0, 0, depth, columns}, &panels, 0, 0);
    }
    return panels;
}

static void check_sums(const product *self, const sg_tensor *before) {
    const sg_matmul *matmul = &self->matmul;
    for (int64_t row = 0; row < matmul->rows; row++) {
        for (int64_t column = 0; column < matmul->columns; column++) {
            const int64_t at = row * before->shape[1] + column;
            double expected = matmul->c.accumulate ? sg_read_float(before, at) : 0.0;
            for (int64_t k = 0; k < matmul->depth; k++) {
                const int64_t scale = k / matmul->slice_depth * matmul->rows + row;
                expected += sg_read_float(&self->a, row * matmul->depth + k) *
                            sg_read_float(&self->b, k * matmul->columns + column) *
                            (self->scaled ? sg_read_float(&self->scale, scale) : 1.0);
            }
            double seen = 0.0;
            for (int64_t part = row; part < self->seen.shape[0]; part += matmul->rows) {
                seen += sg_read_float(&self->seen, part * matmul->columns + column);
            }
            assert_near(seen, expected, 1e-6 * (double)(matmul->depth + 2));
            assert_true(self->in_scratch || matmul->c.data[at] == seen);
        }
    }
}

static void check_product(product self) {
    sg_call call = test_call();
    call.threads = sg_resolve_threads(self.threads);
    sg_matmul *matmul = &self.matmul;
    const sg_microkernel *microkernel = matmul->microkernel = microkernel_for(self.dtype);
    self.a = random_tensor(self.dtype, matmul->rows, matmul->depth, 1.0);
    self.b = random_tensor(self.dtype, sg_max(matmul->depth, 1), matmul->columns, 1.0);
    self.b.shape[0] = matmul->depth;
    self.scale =
        random_tensor(SG_FLOAT32, 1 + matmul->depth / matmul->slice_depth, matmul->rows, 1.0);
    self.seen =
        random_tensor(SG_FLOAT32, sg_max(matmul->splits, 1) * matmul->rows, matmul->columns, 0.0);
    const sg_rows a = sg_rows_of(call.kernels, &self.a, SG_NONE);
    const sg_rows b = sg_rows_of(call.kernels, &self.b, SG_NONE);
    matmul->a = self.a_form == AS_MATRIX
                    ? (sg_operand){.matrix = &a}
                    : (sg_operand){.panels = pack(microkernel, transposed(self.a), self.a_form)};
    matmul->b = self.b_form == AS_MATRIX
                    ? (sg_operand){.matrix = &b}
                    : (sg_operand){.panels = pack(microkernel, self.b, self.b_form)};
    const sg_tensor before =
        random_tensor(SG_FLOAT32, matmul->rows, sg_round_up(matmul->columns, SG_LANES), 1.0);
    if (!self.in_scratch) {
        const int64_t bytes = tensor_bytes(&before);
        matmul->c.data = memcpy(new_buffer(bytes), before.data, (size_t)bytes);
        matmul->c.stride = before.shape[1];
    }
    const int64_t packed = self.a_form == AS_MATRIX ? matmul->task_rows : matmul->task_columns;
    sg_matmul_scratch scratch[MAX_THREADS];
    for (int thread = 0; thread < call.threads; thread++) {
        scratch[thread].sums = new_buffer(
            self.in_scratch ? (int64_t)matmul->task_rows * matmul->task_columns * SG_WORD : 0);
        scratch[thread].packed =
            new_buffer(packed * sg_words(microkernel, matmul->slice_depth) * SG_WORD);
    }
    matmul->scratch = scratch;
    matmul->row_scale = self.scaled ? self.scale.data : NULL;
    matmul->row_scale_stride = matmul->rows;
    matmul->epilogue = record_sums;
    matmul->data = &self;
    assert_int_equal(sg_run_matmul(&call, matmul), SG_OK);
    check_sums(&self, &before);
}

static const sg_dtype DTYPES[] = {SG_FLOAT32, SG_BFLOAT16, SG_FLOAT16};

static void products_match_at_every_edge_of_a_microtile(void **state) {
    (void)state;
    static const int COLUMNS[] = {1, 15, 16, 17, 32, 47, 63, 64, 65, 129};
    static const int DEPTHS[] = {1, 2, 7, 80};
    for (int dtype = 0; dtype < COUNT(DTYPES); dtype++) {
        for (int rows = 1; rows <= 2 * microkernel_for(DTYPES[dtype])->rows + 1; rows++) {
            for (int index = 0; index < COUNT(COLUMNS) * COUNT(DEPTHS); index++) {
                const int depth = DEPTHS[index % COUNT(DEPTHS)];
                check_product((product){
                    .matmul = {.rows = rows,
                               .columns = COLUMNS[index / COUNT(DEPTHS)],
                               .depth = depth,
                               .c.accumulate = rows % 2,
                               .task_rows = rows,
                               .task_columns = 3 * SG_PANEL_MULTIPLE,
                               .slice_depth = 80},
                    .dtype = DTYPES[dtype],
                    .b_form = AS_PANELS,
                    .scaled = depth % 2,
                    .threads = 1,
                });
            }
        }
    }
}

/* A microkernel may copy as many steps as suit it, and must still take more. */
static void slices_may_be_deeper_than_a_microkernel_likes(void **state) {
    (void)state;
    static const int ROWS[] = {1, 2, 3, 32, 37};
    for (int round = 0; round < 4 * COUNT(ROWS); round++) {
        const sg_dtype dtype = DTYPES[round % 2];
        const sg_microkernel *microkernel = microkernel_for(dtype);
        const int depth = (microkernel->max_steps + 21) * microkernel->per_word - 1;
        check_product((product){
            .matmul = {.rows = ROWS[round / 4],
                       .columns = 150,
                       .depth = depth,
                       .task_rows = SG_PANEL_MULTIPLE,
                       .task_columns = 3 * SG_PANEL_MULTIPLE,
                       .slice_depth = depth + 1},
            .dtype = dtype,
            .a_form = round % 4 < 2 ? AS_MATRIX : AS_PANELS,
            .b_form = AS_PANELS,
            .threads = 1,
        });
    }
}

/* Includes a depth of 0, and more splits than there are slices. */
static void any_tasks_slices_and_operands_give_the_product(void **state) {
    (void)state;
    for (int round = 0; round < 120; round++) {
        product self = {.dtype = DTYPES[round % COUNT(DTYPES)]};
        sg_matmul *matmul = &self.matmul;
        self.a_form = (form)random_below(3);
        self.b_form = (form)(self.a_form == AS_MATRIX ? 1 + random_below(2) : random_below(3));
        self.in_scratch = random_below(2);
        self.scaled = random_below(2);
        self.threads = 1 + (int)random_below(MAX_THREADS);
        matmul->rows = 1 + random_below(140);
        matmul->columns = 1 + random_below(200);
        matmul->depth = round % 10 == 0 ? 0 : random_below(50);
        matmul->c.accumulate = !self.in_scratch && random_below(2);
        matmul->c.by_vector = self.in_scratch && random_below(2);
        matmul->task_rows =
            (int)(self.a_form == AS_MATRIX ? 1 + random_below(50)
                                           : SG_PANEL_MULTIPLE * (1 + random_below(2)));
        matmul->task_columns = SG_PANEL_MULTIPLE * (1 + (int)random_below(3));
        matmul->share_columns = random_below(2);
        matmul->backwards = round % 4 == 1;
        matmul->slice_depth = 2 + 2 * (int)random_below(12);
        matmul->slice_columns = SG_PANEL_MULTIPLE * (int)random_below(2);
        matmul->splits = self.in_scratch ? random_below(5) : 0;
        check_product(self);
    }
}

int main(void) {
    struct CMUnitTest tests[] = {
        cmocka_unit_test(products_match_at_every_edge_of_a_microtile),
        cmocka_unit_test(slices_may_be_deeper_than_a_microkernel_likes),
        cmocka_unit_test(any_tasks_slices_and_operands_give_the_product),
    };
    return run_on_each_isa(tests, COUNT(tests));
}
