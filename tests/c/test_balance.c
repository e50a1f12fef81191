/* The balance of real calls on 64 threads, by counting. This program has an sg_run_matmul of its
 * own, which the linker takes in place of the library's. It counts the tasks and computes nothing.
 */
#include <stdlib.h>

#include "ops/layers/attention_tasks.h"
#include "ops/matmul/sizing.h"
#include "runtime/parallel.h"
#include "support.h"

enum { THREADS = 64 };

/* In multiply-adds: all the work, and the time until the last thread is done. */
static struct {
    double work;
    double time;
} counted;

/* Each thread's time so far. The next task goes to the one that is free first. */
typedef struct schedule {
    double busy[THREADS];
    int threads;
} schedule;

static void add_task(schedule *self, double work) {
    int free_first = 0;
    for (int thread = 1; thread < self->threads; thread++) {
        free_first = self->busy[thread] < self->busy[free_first] ? thread : free_first;
    }
    self->busy[free_first] += work;
    counted.work += work;
}

static void wait_for_all(const schedule *self) {
    double latest = 0.0;
    for (int thread = 0; thread < self->threads; thread++) {
        latest = self->busy[thread] > latest ? self->busy[thread] : latest;
    }
    counted.time += latest;
}

sg_status sg_run_matmul(sg_call *call, const sg_matmul *matmul) {
    schedule all = {.threads = call->threads};
    const int64_t splits = sg_max(matmul->splits, 1);
    for (int64_t row = 0; row < matmul->rows; row += matmul->task_rows) {
        for (int64_t column = 0; column < matmul->columns; column += matmul->task_columns) {
            const int64_t size = sg_min(matmul->task_rows, matmul->rows - row) *
                                 sg_min(matmul->task_columns, matmul->columns - column);
            for (int64_t split = 0; split < splits; split++) {
                add_task(&all, (double)(size * sg_ceil_div(matmul->depth, splits)));
            }
        }
    }
    wait_for_all(&all);
    return SG_OK;
}

static void expect_busy_threads(const char *what, int index) {
    const double busy = counted.work / (counted.time * THREADS);
    counted.work = counted.time = 0.0;
    if (!(busy >= 0.75)) {
        fail_msg("%s %d keeps the threads busy for %.2f of the time", what, index, busy);
    }
}

/* Zeros from calloc cost nothing until they are touched, and nearly none are. */
static sg_tensor zeros(sg_dtype dtype, int64_t rows, int64_t columns) {
    void *data = calloc((size_t)(rows * columns), (size_t)sg_dtype_size(dtype));
    assert_non_null(data);
    return sg_matrix(data, dtype, rows, columns);
}

static sg_context many_threads(void) {
    if (!sg_has_openmp()) {
        skip();
    }
    sg_context context = test_context();
    context.threads = THREADS;
    return context;
}

static void layer_products_are_balanced(void **state) {
    (void)state;
    static const int64_t SHAPES[][3] = {
        {1536, 576, 576}, {1536, 192, 576},   {1536, 1536, 576}, {576, 1536, 1536},
        {512, 4096, 512}, {8192, 14336, 256}, {2048, 2048, 512}, {333, 3000, 1000},
    };
    for (int index = 0; index < COUNT(SHAPES); index++) {
        const int64_t *shape = SHAPES[index];
        sg_context context = many_threads();
        sg_product product = sg_product_default();
        product.left[0] = zeros(SG_FLOAT32, shape[0], shape[2]);
        product.right[0] = zeros(SG_FLOAT32, shape[2], shape[1]);
        const sg_tensor result = zeros(SG_FLOAT32, shape[0], shape[1]);
        assert_int_equal(sg_multiply(&product, &result, &context), SG_OK);
        free(product.left[0].data);
        free(product.right[0].data);
        free(result.data);
        expect_busy_threads("product", index);
    }
}

typedef struct loss_case {
    sg_dtype dtype;
    int64_t tokens;
    int64_t hidden;
    int64_t vocab;
    bool trained;
} loss_case;

static void run_loss(loss_case given) {
    sg_context context = many_threads();
    sg_problem problem = sg_problem_default();
    sg_gradients gradients = sg_gradients_default();
    sg_loss loss = sg_loss_default();
    const sg_tensor labels = zeros(SG_INT64, 1, given.tokens);
    problem.target = sg_vector(labels.data, SG_INT64, given.tokens);
    problem.input = zeros(given.dtype, given.tokens, given.hidden);
    problem.weight = zeros(given.dtype, given.vocab, given.hidden);
    gradients.input = zeros(given.dtype, given.tokens, given.hidden);
    if (given.trained) {
        gradients.weight = zeros(given.dtype, given.vocab, given.hidden);
    }
    assert_int_equal(sg_linear_cross_entropy(&problem, &loss, &gradients, &context), SG_OK);
    free(labels.data);
    free(problem.input.data);
    free(problem.weight.data);
    free(gradients.input.data);
    free(gradients.weight.data);
}

static void losses_are_balanced(void **state) {
    (void)state;
    static const loss_case CASES[] = {
        {SG_FLOAT32, 2048, 576, 49152, true},    {SG_BFLOAT16, 2048, 576, 49152, true},
        {SG_BFLOAT16, 1024, 2048, 128256, true}, {SG_FLOAT32, 383, 576, 49152, false},
        {SG_BFLOAT16, 512, 640, 262144, false},  {SG_FLOAT32, 1111, 896, 151936, true},
    };
    for (int index = 0; index < COUNT(CASES); index++) {
        run_loss(CASES[index]);
        expect_busy_threads("loss", index);
    }
}

/* The pairs of a query and a key that a part has to score. */
static double pairs_in(const sg_attention_part *part, bool causal) {
    int64_t pairs = 0;
    for (int64_t query = part->first_query; query < part->end_query; query++) {
        const int64_t end = causal ? sg_min(query + 1, part->end_key) : part->end_key;
        pairs += sg_max(end - part->first_key, 0);
    }
    return (double)pairs;
}

static void attention_is_balanced(void **state) {
    (void)state;
    static const int64_t SHAPES[][2] = {{9, 2048}, {32, 1024}, {4, 4096}, {128, 512}, {70, 777}};
    sg_call call = {.threads = THREADS};
    for (int index = 0; index < 4 * COUNT(SHAPES); index++) {
        const int64_t *shape = SHAPES[index / 4];
        sg_attention_job job = {
            .call = &call, .batch = 1, .heads = shape[0], .queries = shape[1], .keys = shape[1]};
        job.attention.causal = index % 2;
        if (index % 4 > 1) {
            job.upstream = new_tensor(SG_FLOAT32, 1, 1);
        }
        const sg_attention_tasks tasks = sg_cut_attention(&job, SG_PANEL_MULTIPLE);
        schedule all = {.threads = THREADS};
        for (int64_t task = 0; task < tasks.count; task++) {
            const sg_attention_part part = sg_attention_part_of(&job, &tasks, task);
            add_task(&all, pairs_in(&part, job.attention.causal));
        }
        wait_for_all(&all);
        expect_busy_threads("attention", index);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(layer_products_are_balanced),
        cmocka_unit_test(losses_are_balanced),
        cmocka_unit_test(attention_is_balanced),
    };
    return run_on_each_isa(tests, COUNT(tests));
}
