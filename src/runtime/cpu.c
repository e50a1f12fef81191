#include "runtime/cpu.h"

#include <stdbool.h>

#include "base/compiler.h"

#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#if defined(SG_X86_64)
#include <xmmintrin.h>
#if defined(_MSC_VER)
#include <intrin.h>
#else
#include <cpuid.h>
#endif

typedef struct cpuid_leaf {
    uint32_t eax, ebx, ecx, edx;
} cpuid_leaf;

static cpuid_leaf read_cpuid(uint32_t leaf, uint32_t subleaf) {
#if defined(_MSC_VER)
    int values[4];
    __cpuidex(values, (int)leaf, (int)subleaf);
    return (cpuid_leaf){values[0], values[1], values[2], values[3]};
#else
    cpuid_leaf values;
    __cpuid_count(leaf, subleaf, values.eax, values.ebx, values.ecx, values.edx);
    return values;
#endif
}

/* The register sets that the operating system saves on a context switch. */
static uint32_t read_saved_state(void) {
#if defined(_MSC_VER) && !defined(__clang__)
    return (uint32_t)_xgetbv(0);
#else
    uint32_t low;
    uint32_t high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
#endif
}

static bool has_all(uint32_t bits, uint32_t wanted) {
    return (bits & wanted) == wanted;
}

/* Linux kills a process that uses the tiles without having asked. It refuses if a thread's signal
 * stack is too small to hold them. */
static bool request_tiles(void) {
#if defined(__linux__) && defined(SG_HAVE_AMX)
    const long request_permission = 0x1023; /* ARCH_REQ_XCOMP_PERM */
    const long tile_data = 18;              /* XFEATURE_XTILEDATA */
    return syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
#else
    return false;
#endif
}

static int detect_features(void) {
    const uint32_t fma_osxsave_avx_f16c = 1U << 12 | 1U << 27 | 1U << 28 | 1U << 29;
    const uint32_t avx2 = 1U << 5;
    const uint32_t avx512_f_dq_bw_vl = 1U << 16 | 1U << 17 | 1U << 30 | 1U << 31;
    const uint32_t avx512_bf16 = 1U << 5;
    const uint32_t amx_bf16_tile = 1U << 22 | 1U << 24;
    const uint32_t ymm_state = 0x06;
    const uint32_t zmm_state = 0xE6;
    const uint32_t tile_state = 1U << 17 | 1U << 18;

    if (read_cpuid(0, 0).eax < 7 || !has_all(read_cpuid(1, 0).ecx, fma_osxsave_avx_f16c)) {
        return 0;
    }
    const uint32_t state = read_saved_state();
    const cpuid_leaf extended = read_cpuid(7, 0);
    if (!has_all(state, ymm_state) || !has_all(extended.ebx, avx2)) {
        return 0;
    }
    if (!has_all(state, zmm_state) || !has_all(extended.ebx, avx512_f_dq_bw_vl)) {
        return SG_CPU_AVX2;
    }
    const bool bf16 = extended.eax >= 1 && has_all(read_cpuid(7, 1).eax, avx512_bf16);
    const bool amd = read_cpuid(0, 0).ebx == 0x68747541; /* "Auth" of "AuthenticAMD" */
    const bool amx = bf16 && has_all(extended.edx, amx_bf16_tile) && has_all(state, tile_state) &&
                     request_tiles();
    return SG_CPU_AVX2 | SG_CPU_AVX512 | (bf16 ? SG_CPU_AVX512_BF16 : 0) |
           (bf16 && amd ? SG_CPU_FAST_BF16 : 0) | (amx ? SG_CPU_AMX : 0);
}

int sg_cpu_features(void) {
    /* CPUID traps to the hypervisor, so ask once. Threads that race store the same value. */
    static volatile int cached = -1;
    int features = SG_LOAD_RELAXED(&cached);
    if (features < 0) {
        features = detect_features();
        SG_STORE_RELAXED(&cached, features);
    }
    return features;
}

uint64_t sg_enter_kernel_mode(void) {
    const uint64_t previous = _mm_getcsr();
    _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON);
    return previous;
}

void sg_leave_kernel_mode(uint64_t previous) {
    _mm_setcsr((unsigned)previous);
}

#else

int sg_cpu_features(void) {
#if defined(SG_AARCH64) && defined(__linux__)
    const unsigned long bf16 = 1UL << 14; /* HWCAP2_BF16, which older C libraries do not name */
    return (getauxval(AT_HWCAP2) & bf16) != 0 ? SG_CPU_NEON_BF16 : 0;
#else
    return 0;
#endif
}

#if defined(SG_AARCH64) && defined(__GNUC__)
uint64_t sg_enter_kernel_mode(void) {
    const uint64_t flush_to_zero = (uint64_t)1 << 24;
    uint64_t previous;
    __asm__ volatile("mrs %0, fpcr" : "=r"(previous));
    __asm__ volatile("msr fpcr, %0" : : "r"(flush_to_zero) : "memory");
    return previous;
}

void sg_leave_kernel_mode(uint64_t previous) {
    __asm__ volatile("msr fpcr, %0" : : "r"(previous) : "memory");
}
#else
uint64_t sg_enter_kernel_mode(void) {
    return 0;
}

void sg_leave_kernel_mode(uint64_t previous) {
    (void)previous;
}
#endif

#endif
