#include "choices.h"

enum { SEED_BYTES = 4 };

static const uint8_t *next_byte;
static size_t bytes_left;
static uint64_t choice_state;
static uint64_t data_state;

static uint64_t take_byte(void) {
    if (bytes_left == 0) {
        return 0;
    }
    bytes_left--;
    return *next_byte++;
}

static uint64_t advance(uint64_t *state) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return ((*state ^ *state >> 29) * 0x9E3779B97F4A7C15U) >> 32;
}

void start_choices(const uint8_t *bytes, size_t size) {
    next_byte = bytes;
    bytes_left = size;
    choice_state = 0;
    for (int index = 0; index < SEED_BYTES; index++) {
        choice_state = choice_state << 8 | take_byte();
    }
    data_state = ~choice_state;
}

/* A byte only nudges a seeded choice, so even the shortest inputs make varied calls. */
int64_t choose(int64_t count) {
    return (int64_t)((advance(&choice_state) + take_byte()) % (uint64_t)count);
}

bool one_in(int64_t count) {
    return choose(count) == 0;
}

static int64_t choose_size(int64_t most) {
    const int64_t edge = ONE_OF(int64_t, 2, 2, 5, 16, 16, 32, 48, 64, 96, 128, 192, 192, 256, 320,
                                384, 512, 768, 2048, 2304, 4096, 4700, 6144, 12288);
    const int64_t size = one_in(3) ? 1 + choose(edge) : edge - 1 + choose(3);
    return size <= most ? size : 1 + size % most;
}

void choose_sizes(int64_t *sizes, int count, int64_t most) {
    const int64_t first = choose(count);
    const int64_t step = one_in(2) ? 1 : count - 1;
    for (int turn = 0; turn < count; turn++) {
        int64_t *size = &sizes[(first + turn * step) % count];
        *size = choose_size(most);
        most /= *size;
    }
}

double random_fraction(void) {
    return (double)advance(&data_state) * 0x1p-32;
}
