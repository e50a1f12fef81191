/* Trains a word-level LSTM language model on a text file, using nothing but suregrad.h.
 * Build: cc -O2 language_model.c $(pkg-config --cflags --libs suregrad) -lm
 * Usage: language_model FILE [STEPS] */
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include <suregrad.h>

enum { WIDTH = 128, GATES = 4 * WIDTH, TIME = 24, BATCH = 16, TOKENS = TIME * BATCH };
enum { MOST_WORDS = 10000, LEAST_LENGTH = 10, MOST_BYTES = 1 << 28, SAMPLE_WORDS = 50 };
enum { EMBEDDING, KERNEL, RECURRENT_KERNEL, BIAS, HEAD, PARAMETERS };

static const char *const NAMES[] = {"embedding", "kernel", "recurrent_kernel", "bias", "head"};

_Noreturn static void fail(const char *what, const char *why) {
    (void)fprintf(stderr, "%s: %s\n", what, why);
    exit(2);
}

static void *zeros(size_t count, size_t size) {
    void *memory = calloc(count + 1, size);
    if (memory == NULL) {
        fail("language_model", "out of memory");
    }
    return memory;
}

static void check(sg_status status, const sg_context *context) {
    if (status != SG_OK) {
        fail(sg_status_string(status), context->message);
    }
}

/* From 0 to 1, and the same in every run. */
static float uniform(void) {
    static uint64_t state = 1;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (float)(state >> 40) / 16777216.0F;
}

/* ---- The text -------------------------------------------------------------------------------- */

typedef struct word {
    const char *start;
    int length;
    int position; /* in the text, or in the sorted words for an entry of the vocabulary */
    int count;
} word;

static struct {
    char *bytes;
    word *vocabulary; /* the commonest first; the last stands for all that are rarer */
    int32_t *tokens;
    int vocab;
    int length;
} text;

static size_t read_file(const char *path) {
    FILE *file = fopen(path, "rb");
    if (file == NULL) {
        fail(path, strerror(errno));
    }
    text.bytes = zeros(MOST_BYTES, 1); /* pages that are never written take no memory */
    const size_t size = fread(text.bytes, 1, MOST_BYTES, file);
    if (ferror(file)) {
        fail(path, strerror(errno));
    }
    (void)fclose(file);
    if (size == MOST_BYTES) {
        fail(path, "it is 256 MiB or more. Pass a part of it.");
    }
    if (strlen(text.bytes) < size) {
        fail(path, "it has zero bytes, so it is UTF-16 or no text. Save it as UTF-8.");
    }
    return size;
}

/* The bytes of a space at `at`. Control codes count as spaces, so that none is ever printed. */
static int space_at(const char *at) {
    const unsigned char *byte = (const unsigned char *)at;
    if (strncmp(at, "\xEF\xBB\xBF", 3) == 0) {
        return 3;
    }
    if (byte[0] == 0xC2 && byte[1] >= 0x80 && byte[1] <= 0xA0) {
        return 2;
    }
    return byte[0] <= ' ' || byte[0] == 0x7F;
}

static int is_punctuation(char byte) {
    return strchr(".,;:!?\"()", byte) != NULL;
}

/* Counts the words, and lists them if `words` is not NULL. A punctuation mark is a word. */
static int split(size_t size, word *words) {
    int count = 0;
    for (const char *at = text.bytes; at < text.bytes + size;) {
        if (space_at(at)) {
            at += space_at(at);
            continue;
        }
        const char *start = at++;
        while (!is_punctuation(*start) && !space_at(at) && !is_punctuation(*at)) {
            at++;
        }
        if (words != NULL) {
            words[count] = (word){start, (int)(at - start), count, 0};
        }
        count++;
    }
    return count;
}

static int by_spelling(const void *first, const void *second) {
    const word *a = first;
    const word *b = second;
    return a->length != b->length ? a->length - b->length
                                  : memcmp(a->start, b->start, (size_t)a->length);
}

static int by_count(const void *first, const void *second) {
    const int gap = ((const word *)second)->count - ((const word *)first)->count;
    return gap != 0 ? gap : by_spelling(first, second);
}

static void read_text(const char *path) {
    const size_t size = read_file(path);
    text.length = split(size, NULL);
    if (text.length < LEAST_LENGTH) {
        fail(path, text.length == 0 ? "it is empty." : "it has fewer than 10 words.");
    }
    word *words = zeros((size_t)text.length, sizeof *words);
    word *kinds = text.vocabulary = zeros((size_t)text.length, sizeof *kinds);
    split(size, words);
    qsort(words, (size_t)text.length, sizeof *words, by_spelling);
    int distinct = 0;
    for (int at = 0; at < text.length; at++) {
        if (at == 0 || by_spelling(&words[at - 1], &words[at]) != 0) {
            kinds[distinct++] = (word){words[at].start, words[at].length, at, 0};
        }
        kinds[distinct - 1].count++;
    }
    qsort(kinds, (size_t)distinct, sizeof *kinds, by_count);
    text.vocab = (distinct < MOST_WORDS ? distinct : MOST_WORDS) + 1;
    text.tokens = zeros((size_t)text.length, sizeof *text.tokens);
    for (int kind = 0; kind < distinct; kind++) {
        for (int each = 0; each < kinds[kind].count; each++) {
            const int position = words[kinds[kind].position + each].position;
            text.tokens[position] = kind < text.vocab ? kind : text.vocab - 1;
        }
    }
    kinds[text.vocab - 1] = (word){"<rare>", 6, 0, 0};
    free(words);
}

/* ---- The model ------------------------------------------------------------------------------- */

typedef struct parameter {
    sg_tensor value;
    sg_tensor gradient;
    float *moments; /* Adam's two, side by side */
} parameter;

static parameter parameters[PARAMETERS];
static float inputs[TOKENS][WIDTH], input_gradients[TOKENS][WIDTH];
static float h[TOKENS][WIDTH], h_gradients[TOKENS][WIDTH], c[TOKENS][WIDTH];
static float h0[BATCH][WIDTH], c0[BATCH][WIDTH];
static int64_t saved[SG_LSTM_SAVED(TIME, BATCH, WIDTH) / 8];

static float *row_of(const sg_tensor *matrix, int64_t row) {
    return (float *)matrix->data + row * matrix->strides[0];
}

static void initialise(void) {
    const int64_t rows[PARAMETERS] = {text.vocab, WIDTH, WIDTH, 1, text.vocab};
    for (int index = 0; index < PARAMETERS; index++) {
        const int64_t columns = index == EMBEDDING || index == HEAD ? WIDTH : GATES;
        const size_t count = (size_t)(rows[index] * columns);
        float *values = zeros(2 * count, sizeof(float));
        for (size_t at = 0; at < count; at++) {
            const float random = (2 * uniform() - 1) * (index == EMBEDDING ? 1.0F : 0.1F);
            values[at] = index == BIAS ? (float)(at >= 2UL * WIDTH && at < 3UL * WIDTH) : random;
        }
        parameter *each = &parameters[index];
        each->value = index == BIAS ? sg_vector(values, SG_FLOAT32, columns)
                                    : sg_matrix(values, SG_FLOAT32, rows[index], columns);
        each->gradient = each->value;
        each->gradient.data = values + count;
        each->moments = zeros(2 * count, sizeof(float));
    }
}

static sg_tensor sequence(void *data, int time, int batch) {
    return (sg_tensor){
        data, SG_FLOAT32, 3, {time, batch, WIDTH}, {(int64_t)batch * WIDTH, WIDTH, 1}};
}

/* Runs the LSTM from h0 and c0. `tokens` has time first. */
static sg_lstm run_layer(const int32_t *tokens, int time, int batch, sg_context *context) {
    for (int token = 0; token < time * batch; token++) {
        memcpy(inputs[token], row_of(&parameters[EMBEDDING].value, tokens[token]), sizeof *inputs);
    }
    sg_lstm lstm = sg_lstm_default();
    lstm.input = sequence(inputs, time, batch);
    lstm.kernel = parameters[KERNEL].value;
    lstm.recurrent_kernel = parameters[RECURRENT_KERNEL].value;
    lstm.bias = parameters[BIAS].value;
    lstm.h0 = sg_matrix(h0, SG_FLOAT32, batch, WIDTH);
    lstm.c0 = sg_matrix(c0, SG_FLOAT32, batch, WIDTH);
    const sg_tensor all_h = sequence(h, time, batch);
    const sg_tensor all_c = sequence(c, time, batch);
    check(sg_lstm_forward(&lstm, &all_h, &all_c, saved, sizeof saved, context), context);
    return lstm;
}

/* The next run goes on from where this one ended. */
static void carry_state(int time, int batch) {
    memcpy(h0, h[(ptrdiff_t)(time - 1) * batch], sizeof *h0 * (size_t)batch);
    memcpy(c0, c[(ptrdiff_t)(time - 1) * batch], sizeof *c0 * (size_t)batch);
}

/* Each sequence of the batch reads on through its own part of the text. Returns the loss. */
static double compute_gradients(int64_t step, sg_context *context) {
    static int32_t tokens[TOKENS + BATCH];
    for (int at = 0; at < TOKENS + BATCH; at++) {
        const int64_t start = (int64_t)text.length * (at % BATCH) / BATCH;
        tokens[at] = text.tokens[(start + step * TIME + at / BATCH) % text.length];
    }
    const sg_lstm lstm = run_layer(tokens, TIME, BATCH, context);

    sg_problem problem = sg_problem_default();
    problem.input = sg_matrix(h, SG_FLOAT32, TOKENS, WIDTH);
    problem.weight = parameters[HEAD].value;
    problem.target = sg_vector(tokens + BATCH, SG_INT32, TOKENS);
    sg_gradients of_loss = sg_gradients_default();
    of_loss.input = sg_matrix(h_gradients, SG_FLOAT32, TOKENS, WIDTH);
    of_loss.weight = parameters[HEAD].gradient;
    sg_loss loss = sg_loss_default();
    check(sg_linear_cross_entropy(&problem, &loss, &of_loss, context), context);

    sg_lstm_gradients of_layer = sg_lstm_gradients_default();
    of_layer.input = sequence(input_gradients, TIME, BATCH);
    of_layer.kernel = parameters[KERNEL].gradient;
    of_layer.recurrent_kernel = parameters[RECURRENT_KERNEL].gradient;
    of_layer.bias = parameters[BIAS].gradient;
    const sg_tensor upstream = sequence(h_gradients, TIME, BATCH);
    check(sg_lstm_backward(&lstm, &upstream, NULL, saved, sizeof saved, &of_layer, context),
          context);
    carry_state(TIME, BATCH);

    const sg_tensor *embedding = &parameters[EMBEDDING].gradient;
    memset(embedding->data, 0, sizeof *inputs * (size_t)text.vocab);
    for (int token = 0; token < TOKENS; token++) {
        for (int column = 0; column < WIDTH; column++) {
            row_of(embedding, tokens[token])[column] += input_gradients[token][column];
        }
    }
    return loss.value;
}

/* The scan gives the norm to clip by, and stops a run that would only pretend to learn. */
static void update(int64_t step, sg_context *context) {
    sg_summary found[PARAMETERS];
    double norm = 0.0;
    for (int index = 0; index < PARAMETERS; index++) {
        found[index] = sg_summary_default();
        check(sg_scan(&parameters[index].gradient, NULL, &found[index], context), context);
        if (found[index].nans + found[index].infinities > 0 || found[index].norm == 0) {
            fail(NAMES[index], "its gradient is all zeros, or is not finite");
        }
        norm = hypot(norm, found[index].norm);
    }
    const float clip = (float)fmin(1.0, 1.0 / norm);
    const double done = (double)step + 1;
    const float rate = (float)(5e-3 * sqrt(1 - pow(0.99, done)) / (1 - pow(0.9, done)));
    for (int index = 0; index < PARAMETERS; index++) {
        float *values = parameters[index].value.data;
        const float *gradients = parameters[index].gradient.data;
        for (int64_t at = 0; at < found[index].count; at++) {
            float *moments = parameters[index].moments + 2 * at;
            const float gradient = clip * gradients[at] + 1e-15F; /* keeps subnormals away */
            moments[0] += 0.1F * (gradient - moments[0]);
            moments[1] += 0.01F * (gradient * gradient - moments[1]);
            values[at] -= rate * moments[0] / (sqrtf(moments[1]) + 1e-8F);
        }
    }
}

/* The largest of the logits plus Gumbel noise is a draw from their softmax. */
static void print_sample(sg_context *context) {
    int32_t token = text.tokens[0];
    memset(h0, 0, sizeof h0);
    memset(c0, 0, sizeof c0);
    printf("\nA sample:");
    for (int count = 0; count < SAMPLE_WORDS; count++) {
        const word *shown = &text.vocabulary[token];
        printf("%s%.*s", is_punctuation(*shown->start) ? "" : " ", shown->length, shown->start);
        run_layer(&token, 1, 1, context);
        carry_state(1, 1);
        float best = -INFINITY;
        for (int32_t entry = 0; entry < text.vocab; entry++) {
            float score = -0.8F * logf(-logf(uniform()));
            for (int column = 0; column < WIDTH; column++) {
                score += h[0][column] * row_of(&parameters[HEAD].value, entry)[column];
            }
            token = score > best ? entry : token;
            best = fmaxf(score, best);
        }
    }
    printf("\n");
}

int main(int count, char **arguments) {
    char *rest = "";
    const long steps = count == 3 ? strtol(arguments[2], &rest, 10) : 500;
    if (count < 2 || count > 3 || *rest != '\0' || steps < 1 || steps > 100000000) {
        fail("usage", "language_model FILE [STEPS], with 1 to 100000000 steps");
    }
    read_text(arguments[1]);
    printf("%d words, and a vocabulary of %d\n", text.length, text.vocab);
    initialise();
    sg_context context = sg_context_default();
    double total = 0.0;
    long reported = 0;
    for (long step = 1; step <= steps; step++) {
        total += compute_gradients(step - 1, &context);
        update(step - 1, &context);
        if (step == 1 || step % ((steps + 9) / 10) == 0 || step == steps) {
            printf("step %5ld  training perplexity %8.1f\n", step,
                   exp(total / (double)(step - reported)));
            (void)fflush(stdout);
            total = 0.0;
            reported = step;
        }
    }
    print_sample(&context);
    return 0;
}
