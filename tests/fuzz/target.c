/* libFuzzer's entry point. scripts/fuzz.sh builds and runs it. */
#include "buffers.h"
#include "cases.h"
#include "choices.h"

typedef void (*fuzz_case)(void);

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    start_choices(bytes, size);
    ONE_OF(fuzz_case, fuzz_loss, fuzz_loss, fuzz_stats, fuzz_stats, fuzz_soft, fuzz_soft,
           fuzz_product, fuzz_product, fuzz_norm, fuzz_rotary, fuzz_attention, fuzz_lstm, fuzz_scan,
           fuzz_sizes)();
    free_buffers();
    return 0;
}
