/* Chooses the kernel set for a call. */
#include <stdio.h>
#include <stdlib.h>

#include "runtime/call.h"
#include "runtime/cpu.h"

typedef struct kernel_set {
    const sg_kernels *kernels;
    int needs;  /* the SG_CPU_ features that it runs on */
    int unless; /* skip this entry on a CPU with these features, because an earlier one applies */
} kernel_set;

/* Best first. The build defines SG_HAVE_<ISA> for each set that it compiled. */
static const kernel_set KERNEL_SETS[] = {
#if defined(SUREGRAD_EMULATE_AMX)
    {&sg_kernels_amx, SG_CPU_AVX2, 0},
#elif defined(SG_HAVE_AMX)
    {&sg_kernels_amx, SG_CPU_AMX, 0},
#endif
#if defined(SG_HAVE_AVX512BF16)
    {&sg_kernels_avx512bf16, SG_CPU_FAST_BF16, 0},
#endif
#if defined(SG_HAVE_AVX512)
    {&sg_kernels_avx512, SG_CPU_AVX512, 0},
#endif
#if defined(SG_HAVE_AVX512BF16)
    {&sg_kernels_avx512bf16, SG_CPU_AVX512_BF16, SG_CPU_FAST_BF16},
#endif
#if defined(SG_HAVE_AVX2)
    {&sg_kernels_avx2, SG_CPU_AVX2, 0},
#endif
#if defined(SG_HAVE_NEONBF16)
    {&sg_kernels_neonbf16, SG_CPU_NEON_BF16, 0},
#endif
#if defined(SG_HAVE_NEON)
    {&sg_kernels_neon, 0, 0},
#endif
    {&sg_kernels_generic, 0, 0},
};

static const sg_kernels *available_kernels(int32_t index) {
    const int features = sg_cpu_features();
    int32_t found = 0;
    for (size_t set = 0; set < sizeof KERNEL_SETS / sizeof *KERNEL_SETS; set++) {
        const kernel_set *entry = &KERNEL_SETS[set];
        if ((features & (entry->needs | entry->unless)) == entry->needs && found++ == index) {
            return entry->kernels;
        }
    }
    return NULL;
}

const char *sg_available_isa(int32_t index) {
    const sg_kernels *kernels = available_kernels(index);
    return kernels != NULL ? kernels->name : NULL;
}

sg_status sg_select_kernels(sg_call *call) {
    const char *source = call->context.isa != NULL ? "context.isa" : "SUREGRAD_ISA";
    const char *name = call->context.isa != NULL ? call->context.isa : getenv("SUREGRAD_ISA");
    char choices[96] = "";
    const sg_kernels *kernels;
    for (int32_t index = 0; (kernels = available_kernels(index)) != NULL; index++) {
        if (name == NULL || name[0] == '\0' || strcmp(name, kernels->name) == 0) {
            call->kernels = kernels;
            return SG_OK;
        }
        const size_t used = strlen(choices);
        (void)snprintf(choices + used, sizeof choices - used, "%s%s", index > 0 ? ", " : "",
                       kernels->name);
    }
    return SG_FAIL(call, SG_ERROR_ISA,
                   "%s is \"%.40s\", but the kernel sets that this CPU can run are: %s. Choose one "
                   "of them, or leave it unset.",
                   source, name, choices);
}
