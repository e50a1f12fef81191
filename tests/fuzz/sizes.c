/* Shapes of any size, which dry runs plan without data. Beyond the limits, real calls refuse them.
 */
#include "calls.h"
#include "cases.h"
#include "choices.h"
#include "expect.h"
#include "tensors.h"

static double nothing[2];

static int64_t choose_any_size(void) {
    const int64_t power = (int64_t)1 << (one_in(4) ? choose(63) : choose(32));
    return ONE_OF(int64_t, power, power - (power > 1), power + 1, power + choose(power));
}

static sg_tensor expanded(sg_dtype dtype, shape size) {
    sg_tensor tensor = {.data = nothing, .dtype = (int32_t)dtype, .ndim = size.ndim};
    memcpy(tensor.shape, size.sizes, sizeof tensor.shape);
    return tensor;
}

/* Returns whether the call was planned. Within the limits, only its bytes can be too many. */
static bool expect_plan(call each, sg_context *context, bool beyond_limits) {
    if (beyond_limits) {
        expect_refusal(each, *context);
    }
    context->dry_run = 1;
    const sg_status status = each.function(each.arguments, context);
    const bool planned = status == SG_OK || status == SG_ERROR_BUDGET;
    EXPECT(status == SG_ERROR_OVERFLOW || (planned && !beyond_limits), "A plan gave \"%s\": %s",
           sg_status_string(status), context->message);
    return status == SG_OK;
}

typedef struct loss_arguments {
    sg_problem problem;
    sg_gradients gradients;
    int64_t saved_size; /* 0: forward and backward in one call */
    sg_soft_target target;
} loss_arguments;

static sg_status plan_loss(void *data, sg_context *context) {
    const loss_arguments *given = data;
    const sg_token_stats stats = sg_token_stats_default();
    const sg_coefficients coefficients = sg_coefficients_default();
    if (given->saved_size == 0) {
        return sg_forward_backward(&given->problem, &stats, &coefficients, &given->gradients,
                                   context);
    }
    const sg_status status =
        sg_forward(&given->problem, &stats, nothing, given->saved_size, context);
    return status != SG_OK ? status
                           : sg_backward(&given->problem, nothing, given->saved_size, &coefficients,
                                         &given->gradients, context);
}

static sg_status plan_soft(void *data, sg_context *context) {
    const loss_arguments *given = data;
    const sg_problem *problem = &given->problem;
    const sg_soft_stats stats = sg_soft_stats_default();
    const sg_soft_coefficients coefficients = sg_soft_coefficients_default();
    if (given->saved_size == 0) {
        return sg_soft_forward_backward(problem, &given->target, &stats, &coefficients,
                                        &given->gradients, context);
    }
    const sg_status status =
        sg_soft_forward(problem, &given->target, &stats, nothing, given->saved_size, context);
    return status != SG_OK ? status
                           : sg_soft_backward(problem, &given->target, nothing, given->saved_size,
                                              &coefficients, &given->gradients, context);
}

static void check_loss_sizes(sg_context context) {
    const int64_t tokens = choose_any_size();
    const int64_t hidden = choose_any_size();
    const int64_t vocab = one_in(5) ? 0 : choose_any_size();
    const sg_dtype dtype = choose_dtype();
    loss_arguments given = {sg_problem_default(), sg_gradients_default(), one_in(2) ? 0 : INT64_MAX,
                            sg_soft_target_default()};
    const library_function plan = one_in(2) ? plan_loss : plan_soft;
    const bool has_teacher = plan == plan_soft && vocab > 0 && one_in(2);
    given.target.teacher = has_teacher ? &given.problem : NULL;
    given.problem.input = expanded(dtype, (shape){2, {tokens, hidden}});
    given.problem.weight = expanded(vocab > 0 ? dtype : SG_NONE, (shape){2, {vocab, hidden}});
    given.problem.target = expanded(SG_INT64, (shape){1, {tokens}});
    given.gradients.input = sg_matrix(nothing + 1, one_in(4) ? SG_NONE : dtype, tokens, hidden);
    if (vocab > 0 && one_in(2)) {
        given.gradients.weight = sg_matrix(nothing + 1, dtype, vocab, hidden);
    }
    context.memory_budget = one_in(4) ? INT64_MAX : choose_any_size();
    const bool beyond = tokens > SG_MAX_SIZE || hidden > SG_MAX_SIZE || vocab > SG_MAX_SIZE;
    if (expect_plan((call){plan, &given, 0}, &context, beyond) &&
        context.backend == SG_BACKEND_NATIVE) {
        const double values = (double)tokens * (double)hidden * (1 + has_teacher);
        const double bound = (double)context.memory_budget + 16 * values + (16 << 20);
        EXPECT((double)context.workspace_needed <= bound,
               "The workspace of %lld bytes is above the bound of %.0f, for %lld x %lld x %lld.",
               (long long)context.workspace_needed, bound, (long long)tokens, (long long)hidden,
               (long long)vocab);
    }
}

static sg_status plan_lstm(void *data, sg_context *context) {
    const sg_lstm *lstm = data;
    sg_lstm_gradients gradients = sg_lstm_gradients_default();
    gradients.kernel =
        sg_matrix(nothing + 1, SG_FLOAT32, lstm->kernel.shape[0], lstm->kernel.shape[1]);
    const sg_status status = sg_lstm_forward(lstm, NULL, NULL, NULL, 0, context);
    return status != SG_OK ? status
                           : sg_lstm_backward(lstm, NULL, NULL, NULL, 0, &gradients, context);
}

static void check_lstm_sizes(sg_context context) {
    const int64_t time = choose_any_size() - 1;
    const int64_t batch = choose_any_size() - 1;
    const int64_t inputs = choose_any_size();
    const int64_t hidden = 1 + choose_any_size() / 8;
    const sg_dtype dtype = choose_dtype();
    sg_lstm lstm = sg_lstm_default();
    lstm.input = expanded(dtype, (shape){3, {time, batch, inputs}});
    lstm.kernel = expanded(dtype, (shape){2, {inputs, 4 * hidden}});
    lstm.recurrent_kernel = expanded(dtype, (shape){2, {hidden, 4 * hidden}});
    lstm.bias = expanded(dtype, (shape){1, {4 * hidden}});
    const bool too_long = time > SG_MAX_SIZE || batch > SG_MAX_SIZE || time * batch > SG_MAX_SIZE;
    const bool too_wide = inputs > SG_MAX_LSTM_WIDTH || hidden > SG_MAX_LSTM_WIDTH;
    expect_plan((call){plan_lstm, &lstm, 0}, &context, too_long || too_wide);
}

/* Every tensor is made of these sizes, and every output is dense. */
typedef struct layer_arguments {
    int64_t sizes[5];
    sg_dtype dtype;
} layer_arguments;

static sg_tensor dense(sg_tensor tensor) {
    uint64_t stride = 1; /* if it wraps, the shape alone is too large */
    for (int dim = tensor.ndim - 1; dim >= 0; dim--) {
        tensor.strides[dim] = (int64_t)stride;
        stride *= (uint64_t)tensor.shape[dim];
    }
    return tensor;
}

static sg_status plan_product(void *data, sg_context *context) {
    const layer_arguments *given = data;
    const int64_t *sizes = given->sizes;
    sg_product product = sg_product_default();
    product.left[0] = product.left[1] = expanded(given->dtype, (shape){2, {sizes[0], sizes[1]}});
    product.right[0] = product.right[1] = expanded(given->dtype, (shape){2, {sizes[1], sizes[2]}});
    product.left[1].strides[1] = product.right[1].strides[0] = 1;
    const sg_tensor result = sg_matrix(nothing, given->dtype, sizes[0], sizes[2]);
    return sg_multiply(&product, &result, context);
}

static sg_status plan_norm(void *data, sg_context *context) {
    const layer_arguments *given = data;
    sg_norm norm = sg_norm_default();
    norm.input = expanded(given->dtype, (shape){2, {given->sizes[0], given->sizes[1]}});
    sg_gradients gradients = sg_gradients_default();
    gradients.bias = sg_vector(nothing, given->dtype, given->sizes[1]);
    return sg_norm_backward(&norm, &norm.input, &gradients, context);
}

static sg_status plan_rotary(void *data, sg_context *context) {
    const layer_arguments *given = data;
    const int64_t *sizes = given->sizes;
    sg_rotary rotary = sg_rotary_default();
    rotary.input = expanded(given->dtype, (shape){4, {sizes[0], sizes[1], sizes[2], sizes[3]}});
    rotary.cos = rotary.input;
    rotary.cos.shape[3] &= ~(int64_t)1;
    rotary.sin = rotary.cos;
    const sg_tensor output = dense(rotary.input);
    return sg_rotate(&rotary, &output, context);
}

static sg_status plan_attention(void *data, sg_context *context) {
    const layer_arguments *given = data;
    const int64_t *sizes = given->sizes;
    sg_attention attention = sg_attention_default();
    attention.query = expanded(given->dtype, (shape){4, {sizes[0], sizes[1], sizes[2], sizes[3]}});
    attention.key = expanded(given->dtype, (shape){4, {sizes[0], 1, sizes[4], sizes[3]}});
    attention.value = attention.key;
    const sg_tensor output = dense(attention.query);
    const sg_tensor statistics =
        dense(expanded(SG_FLOAT32, (shape){4, {sizes[0], sizes[1], sizes[2], 2}}));
    const sg_attention_gradients gradients = sg_attention_gradients_default();
    const sg_status status = sg_attention_forward(&attention, &output, &statistics, context);
    return status != SG_OK ? status
                           : sg_attention_backward(&attention, &output, &statistics, &output,
                                                   &gradients, context);
}

typedef struct layer_plan {
    library_function function;
    int sizes; /* how many it takes */
} layer_plan;

static void check_layer_sizes(sg_context context) {
    const layer_plan plan = ONE_OF(layer_plan, {plan_norm, 2}, {plan_product, 3}, {plan_rotary, 4},
                                   {plan_attention, 5});
    layer_arguments given = {.dtype = choose_dtype()};
    bool beyond = false;
    for (int index = 0; index < COUNT(given.sizes); index++) {
        given.sizes[index] = one_in(3) ? 1 + choose(3) : choose_any_size();
        beyond |= index < plan.sizes && given.sizes[index] > SG_MAX_SIZE;
    }
    expect_plan((call){plan.function, &given, 0}, &context, beyond);
}

typedef void (*size_check)(sg_context context);

void fuzz_sizes(void) {
    sg_context context = choose_context(one_in(4) ? SG_BACKEND_REFERENCE : SG_BACKEND_NATIVE);
    context.threads = ONE_OF(int32_t, 1, 2, 64, INT32_MAX);
    ONE_OF(size_check, check_loss_sizes, check_loss_sizes, check_lstm_sizes,
           check_layer_sizes)(context);
}
