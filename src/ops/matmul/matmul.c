#include "ops/matmul/matmul.h"

#include "ops/matmul/slice.h"
#include "runtime/parallel.h"

typedef struct driver {
    const sg_matmul *matmul;
    int64_t row_tasks;
    int64_t column_tasks;
    int64_t tasks;
    int threads;
} driver;

/* A task, and the slice of it that is being summed. */
typedef struct cursor {
    sg_rect task;
    int64_t split;
    int64_t first_k; /* the task sums over the depth from first_k up to end_k */
    int64_t end_k;
    sg_rect slice; /* the slice adds to this part of C, over the depth from k up to k + depth */
    int64_t k;
    int depth; /* 0 once the task has no slice left */
} cursor;

/* ---- The order of tasks and slices ----------------------------------------------------------- */

/* Cuts the slice to what is left of the task. It takes its rows from one panel of A. */
static void size_slice(const sg_matmul *matmul, cursor *at) {
    const int64_t rows = at->task.row + at->task.rows - at->slice.row;
    const int64_t columns = at->task.column + at->task.columns - at->slice.column;
    const int64_t panel_rows = matmul->a.panels.width;
    at->slice.rows =
        (int)(panel_rows > 0 ? sg_min(panel_rows - at->slice.row % panel_rows, rows) : rows);
    at->slice.columns =
        (int)(matmul->slice_columns > 0 ? sg_min(matmul->slice_columns, columns) : columns);
    at->depth = columns > 0 ? (int)sg_min(matmul->slice_depth, at->end_k - at->k) : 0;
}

static void first_slice(const driver *self, int64_t index, cursor *at) {
    const sg_matmul *matmul = self->matmul;
    at->split = 0;
    at->first_k = 0;
    at->end_k = matmul->depth;
    if (matmul->splits > 1) {
        const int64_t slices = sg_ceil_div(matmul->depth, matmul->slice_depth);
        at->split = index / (self->row_tasks * self->column_tasks);
        index %= self->row_tasks * self->column_tasks;
        at->first_k = slices * at->split / matmul->splits * matmul->slice_depth;
        at->end_k =
            sg_min(slices * (at->split + 1) / matmul->splits * matmul->slice_depth, matmul->depth);
    }
    const int64_t inner_tasks = matmul->share_columns ? self->row_tasks : self->column_tasks;
    const int64_t outer = index / inner_tasks;
    const int64_t inner = index % inner_tasks;
    at->task.row = (matmul->share_columns ? inner : outer) * matmul->task_rows;
    at->task.column = (matmul->share_columns ? outer : inner) * matmul->task_columns;
    at->task.rows = (int)sg_min(matmul->task_rows, matmul->rows - at->task.row);
    at->task.columns = (int)sg_min(matmul->task_columns, matmul->columns - at->task.column);
    at->slice.row = at->task.row;
    at->slice.column = at->task.column;
    at->k = at->first_k;
    size_slice(matmul, at);
}

/* Rows change fastest, so that each slice of B is packed once; then the depth, then columns. */
static void next_slice(const sg_matmul *matmul, cursor *at) {
    at->slice.row += at->slice.rows;
    if (at->slice.row == at->task.row + at->task.rows) {
        at->slice.row = at->task.row;
        at->k += at->depth;
    }
    if (at->k == at->end_k) {
        at->k = at->first_k;
        at->slice.column += at->slice.columns;
    }
    size_slice(matmul, at);
}

/* ---- A slice's operands ---------------------------------------------------------------------- */

static sg_rect rect_of_a(const cursor *at) {
    return (sg_rect){at->slice.row, at->k, at->slice.rows, at->depth};
}

static sg_rect rect_of_b(const cursor *at) {
    return (sg_rect){at->k, at->slice.column, at->depth, at->slice.columns};
}

static sg_panels panels_of_a(const sg_matmul *matmul, const cursor *at, int thread) {
    if (matmul->a.matrix != NULL) {
        return sg_pack_left(matmul->microkernel, matmul->a.matrix, rect_of_a(at),
                            matmul->scratch[thread].packed);
    }
    return sg_panels_at(matmul->microkernel, &matmul->a.panels, at->slice.row, at->k);
}

static sg_panels panels_of_b(const sg_matmul *matmul, const cursor *at, int thread) {
    const sg_microkernel *microkernel = matmul->microkernel;
    if (matmul->b.matrix == NULL) {
        return sg_panels_at(microkernel, &matmul->b.panels, at->slice.column, at->k);
    }
    const sg_panels packed =
        sg_right_panels(microkernel, matmul->scratch[thread].packed, matmul->slice_depth);
    sg_pack_right(microkernel, matmul->b.matrix, rect_of_b(at), &packed, 0, 0);
    return packed;
}

/* ---- Prefetching the next slice -------------------------------------------------------------- */

static sg_region region_of_a(const sg_matmul *matmul, const cursor *at) {
    if (matmul->a.matrix != NULL) {
        return sg_region_of(matmul->a.matrix, rect_of_a(at));
    }
    const sg_panels a = sg_panels_at(matmul->microkernel, &matmul->a.panels, at->slice.row, at->k);
    const int64_t rows = at->slice.rows;
    const int64_t steps = sg_words(matmul->microkernel, at->depth);
    if (a.step == SG_WORD) {
        return (sg_region){a.data, a.stride, steps * SG_WORD, rows};
    }
    /* A is stored transposed. A full panel of it is one contiguous run. */
    return a.step == rows * SG_WORD ? (sg_region){a.data, 0, steps * a.step, 1}
                                    : (sg_region){a.data, a.step, rows * SG_WORD, steps};
}

static sg_region region_of_b(const sg_matmul *matmul, const cursor *at) {
    if (matmul->b.matrix != NULL) {
        return sg_region_of(matmul->b.matrix, rect_of_b(at));
    }
    const sg_microkernel *microkernel = matmul->microkernel;
    const sg_panels b = sg_panels_at(microkernel, &matmul->b.panels, at->slice.column, at->k);
    return (sg_region){b.data, b.panel_stride, sg_words(microkernel, at->depth) * b.step,
                       sg_ceil_div(at->slice.columns, b.width)};
}

/* Lists what the slice `next` needs that the one before it did not. */
static void look_ahead(const sg_matmul *matmul, const cursor *next, sg_region ahead[SG_REGIONS]) {
    if (next->depth == 0) {
        return;
    }
    const bool new_b = next->slice.row == next->task.row;
    const bool new_c = next->k == next->first_k;
    /* A short slice has no time to fetch it all. The regions go in order, so B comes first unless A
     * is a caller's matrix, which is the least likely to be in any cache. */
    const bool a_first = matmul->a.matrix != NULL;
    if (!matmul->a.no_prefetch) {
        ahead[a_first ? 0 : 1] = region_of_a(matmul, next);
    }
    if (!matmul->b.no_prefetch && new_b) {
        ahead[a_first ? 1 : 0] = region_of_b(matmul, next);
    }
    const sg_output *c = &matmul->c;
    if (!c->no_prefetch && c->data != NULL && new_c) {
        ahead[2] = (sg_region){(char *)(c->data + next->slice.row * c->stride + next->slice.column),
                               c->stride * SG_WORD, (int64_t)next->slice.columns * SG_WORD,
                               next->slice.rows};
    }
}

/* During a task's last slice, fetches for its next product, its epilogue or else the next task. */
static void look_past_task(const driver *self, int64_t index, const sg_matmul_task *task,
                           sg_region ahead[SG_REGIONS]) {
    const sg_matmul *matmul = self->matmul;
    if (matmul->plus != NULL) {
        driver following = *self;
        following.matmul = matmul->plus;
        cursor next;
        first_slice(&following, index, &next);
        look_ahead(matmul->plus, &next, ahead);
    } else if (matmul->epilogue_regions != NULL) {
        matmul->epilogue_regions(matmul->data, task, ahead);
    } else if (index + 1 < self->tasks && !matmul->backwards) {
        cursor next;
        first_slice(self, index + 1, &next);
        look_ahead(matmul, &next, ahead);
    }
}

/* ---- A task ---------------------------------------------------------------------------------- */

static sg_matmul_task place_sums(const sg_matmul *matmul, const cursor *at, int thread) {
    const sg_output *c = &matmul->c;
    sg_matmul_task task = {at->task, at->split, thread, NULL, c->stride, SG_LANES};
    if (c->data != NULL) {
        task.sums = c->data + at->task.row * c->stride + at->task.column;
        return task;
    }
    task.sums = matmul->scratch[thread].sums;
    task.row_stride = c->by_vector ? SG_LANES : matmul->task_columns;
    task.vector_stride = c->by_vector ? (ptrdiff_t)matmul->task_rows * SG_LANES : SG_LANES;
    return task;
}

static float *sums_at(const sg_matmul_task *task, int64_t row, int64_t column) {
    return task->sums + row * task->row_stride + column / SG_LANES * task->vector_stride;
}

static void clear_sums(const sg_matmul_task *task) {
    for (int64_t row = 0; row < task->rect.rows; row++) {
        for (int64_t column = 0; column < task->rect.columns; column += SG_LANES) {
            memset(sums_at(task, row, column), 0, SG_VECTOR_BYTES);
        }
    }
}

static sg_matmul_task sum_task(const driver *self, sg_task given) {
    const int thread = given.thread;
    const sg_matmul *matmul = self->matmul;
    cursor at;
    first_slice(self, given.begin, &at);
    const sg_matmul_task task = place_sums(matmul, &at, thread);
    if (at.depth == 0 && !matmul->c.accumulate) {
        clear_sums(&task);
    }
    sg_slice slice = {.c_row = task.row_stride, .c_vector = task.vector_stride};
    while (at.depth > 0) {
        if (at.slice.row == at.task.row) {
            slice.b = panels_of_b(matmul, &at, thread);
        }
        slice.a = panels_of_a(matmul, &at, thread);
        slice.c = sums_at(&task, at.slice.row - at.task.row, at.slice.column - at.task.column);
        slice.rows = at.slice.rows;
        slice.columns = at.slice.columns;
        slice.steps = (int)sg_words(matmul->microkernel, at.depth);
        slice.accumulate = matmul->c.accumulate || at.k > at.first_k;
        if (matmul->row_scale != NULL) {
            slice.row_scale = matmul->row_scale + at.slice.row +
                              at.k / matmul->slice_depth * matmul->row_scale_stride;
        }
        next_slice(matmul, &at);
        memset(slice.ahead, 0, sizeof slice.ahead);
        if (at.depth > 0) {
            look_ahead(matmul, &at, slice.ahead);
        } else {
            look_past_task(self, given.begin, &task, slice.ahead);
        }
        sg_multiply_slice(matmul->microkernel, &slice);
    }
    return task;
}

static void run_task(const void *data, sg_task given) {
    driver self = *(const driver *)data;
    if (self.matmul->backwards) {
        given.begin = sg_mirror_in_share(given.begin, self.tasks, self.threads);
    }
    sg_matmul_task task = sum_task(&self, given);
    while (self.matmul->plus != NULL) {
        self.matmul = self.matmul->plus;
        task = sum_task(&self, given);
    }
    if (self.matmul->epilogue != NULL) {
        self.matmul->epilogue(self.matmul->data, &task);
    }
}

sg_status sg_run_matmul(sg_call *call, const sg_matmul *matmul) {
    if (matmul->rows == 0 || matmul->columns == 0) {
        return SG_OK;
    }
    driver self = {
        .matmul = matmul,
        .threads = call->threads,
        .row_tasks = sg_ceil_div(matmul->rows, matmul->task_rows),
        .column_tasks = sg_ceil_div(matmul->columns, matmul->task_columns),
    };
    self.tasks = sg_max(matmul->splits, 1) * self.row_tasks * self.column_tasks;
    return sg_parallel_for(call, self.tasks, 1, run_task, &self);
}
