#include "buffers.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_BUFFERS = 256 };

static struct {
    unsigned char *start;
    size_t bytes;
} buffers[MOST_BUFFERS];
static int used;

void *new_buffer(int64_t bytes) {
    unsigned char *start = malloc((size_t)bytes);
    if (start == NULL || used == MOST_BUFFERS) {
        abort();
    }
    buffers[used].start = memset(start, 0xFF, (size_t)bytes);
    buffers[used++].bytes = (size_t)bytes;
    return start;
}

void free_buffers(void) {
    while (used > 0) {
        free(buffers[--used].start);
    }
}

int buffer_count(void) {
    return used;
}

uint64_t hash_buffers(int count) {
    uint64_t hash = 0;
    for (int index = 0; index < count; index++) {
        for (size_t at = 0; at < buffers[index].bytes; at++) {
            hash = (hash ^ buffers[index].start[at]) * 0x100000001B3U + 1;
        }
    }
    return hash;
}

bool is_blank(const void *address) {
    for (int index = 0; index < used; index++) {
        const unsigned char *start = buffers[index].start;
        if ((uintptr_t)address - (uintptr_t)start < buffers[index].bytes) {
            return start[0] == 0xFF && memcmp(start, start + 1, buffers[index].bytes - 1) == 0;
        }
    }
    return true;
}
