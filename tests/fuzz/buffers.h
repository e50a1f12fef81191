/* Allocations of the exact size, so that AddressSanitizer sees an overrun of one byte. */
#ifndef SG_FUZZ_BUFFERS_H
#define SG_FUZZ_BUFFERS_H

#include <stdbool.h>
#include <stdint.h>

/* Bytes of 0xFF, which is NaN in every float dtype. They last until free_buffers. */
void *new_buffer(int64_t bytes);
void free_buffers(void);

/* Buffers are numbered as they are made. This is the number of the next. */
int buffer_count(void);

/* Of the contents of the first `count` buffers. */
uint64_t hash_buffers(int count);

/* Whether the buffer that holds `address` is still all 0xFF. */
bool is_blank(const void *address);

#endif
