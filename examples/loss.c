/* Trains a linear head with the fused loss, using nothing but suregrad.h.
 * Build: cc loss.c $(pkg-config --cflags --libs suregrad) */
#include <stdio.h>

#include <suregrad.h>

enum { TOKENS = 64, HIDDEN = 32, VOCAB = 1000, STEPS = 30 };

static float hidden[TOKENS][HIDDEN];
static float weight[VOCAB][HIDDEN];
static float weight_gradient[VOCAB][HIDDEN];
static int32_t labels[TOKENS];

int main(void) {
    for (int token = 0; token < TOKENS; token++) {
        hidden[token][token % HIDDEN] = token < HIDDEN ? 4.0F : -4.0F;
        labels[token] = 15 * token;
    }
    sg_problem problem = sg_problem_default();
    problem.input = sg_matrix(hidden, SG_FLOAT32, TOKENS, HIDDEN);
    problem.weight = sg_matrix(weight, SG_FLOAT32, VOCAB, HIDDEN);
    problem.target = sg_vector(labels, SG_INT32, TOKENS);
    sg_gradients gradients = sg_gradients_default();
    gradients.weight = sg_matrix(weight_gradient, SG_FLOAT32, VOCAB, HIDDEN);
    sg_loss loss = sg_loss_default();
    sg_context context = sg_context_default();

    for (int step = 0; step <= STEPS; step++) {
        if (sg_linear_cross_entropy(&problem, &loss, &gradients, &context) != SG_OK) {
            (void)fprintf(stderr, "%s\n", context.message);
            return 1;
        }
        for (int entry = 0; entry < VOCAB; entry++) {
            for (int column = 0; column < HIDDEN; column++) {
                weight[entry][column] -= 4.0F * weight_gradient[entry][column];
            }
        }
        if (step % 10 == 0) {
            printf("step %2d  loss %.4f\n", step, loss.value);
        }
    }
    return 0;
}
