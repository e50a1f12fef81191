/* Turns the fuzzer's bytes into decisions and data. The same bytes always give the same calls. */
#ifndef SG_FUZZ_CHOICES_H
#define SG_FUZZ_CHOICES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define COUNT(array) ((int64_t)(sizeof(array) / sizeof *(array)))
#define ONE_OF(type, ...) ((type[]){__VA_ARGS__})[choose(COUNT(((type[]){__VA_ARGS__})))]

void start_choices(const uint8_t *bytes, size_t size);

/* Each takes one byte. `choose` gives 0 to count - 1. */
int64_t choose(int64_t count);
bool one_in(int64_t count);

/* Sizes of 1 or more, often beside the edge of a vector or a tile, whose product is within `most`.
 */
void choose_sizes(int64_t *sizes, int count, int64_t most);

/* From 0 to 1. It takes no byte, so it suits the elements of a tensor. */
double random_fraction(void);

#endif
