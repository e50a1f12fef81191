/* The compiler's own OpenMP runtime, or none. */
#include "runtime/openmp.h"

#if defined(_OPENMP)
#include <omp.h>

bool sg_has_openmp(void) {
    return true;
}

int sg_openmp_default_threads(void) {
    return omp_get_max_threads();
}

bool sg_openmp_is_llvm(void) {
#if defined(KMP_VERSION_MAJOR)
    return true;
#else
    return false;
#endif
}

sg_nesting sg_openmp_nesting(void) {
    /* OpenMP 5 replaced omp_get_nested by a limit on levels. LLVM prints a notice if it is used. */
#if defined(KMP_VERSION_MAJOR) || defined(__clang__) || (defined(__GNUC__) && __GNUC__ >= 11)
    const bool alone = omp_get_active_level() >= omp_get_max_active_levels();
#else
    const bool alone = omp_in_parallel() && !omp_get_nested();
#endif
#if _OPENMP >= 200805
    const bool nested = omp_get_level() > 0;
#else
    const bool nested = omp_in_parallel();
#endif
    return alone ? SG_NESTED_ALONE : nested ? SG_NESTED : SG_OUTERMOST;
}

void sg_openmp_run(int threads, sg_team_body body, void *data) {
#pragma omp parallel num_threads(threads)
    body(data, omp_get_thread_num());
}

#else

bool sg_has_openmp(void) {
    return false;
}

int sg_openmp_default_threads(void) {
    return 1;
}

bool sg_openmp_is_llvm(void) {
    return false;
}

sg_nesting sg_openmp_nesting(void) {
    return SG_NESTED_ALONE;
}

void sg_openmp_run(int threads, sg_team_body body, void *data) {
    (void)threads;
    body(data, 0);
}

#endif
