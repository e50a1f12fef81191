/* The instructions of AMX. Its eight tile registers are named by literal numbers.
 *
 * GCC's intrinsics do not tell the optimiser what memory they read, so it may drop the stores that
 * fill a buffer. These say so. tests/c/emulated has the same names in plain C. */
#ifndef SG_KERNELS_AMX_TILES_H
#define SG_KERNELS_AMX_TILES_H

#define tile_load_config(from) __asm__ volatile("ldtilecfg (%0)" : : "r"(from) : "memory")
#define tile_store_config(to) __asm__ volatile("sttilecfg (%0)" : : "r"(to) : "memory")
#define tile_zero(tile) __asm__ volatile("tilezero %%tmm" #tile : :)
#define tile_load(tile, from, stride)                                                              \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile                                            \
                     :                                                                             \
                     : "r"(from), "r"((ptrdiff_t)(stride))                                         \
                     : "memory")
#define tile_store(tile, to, stride)                                                               \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)"                                        \
                     :                                                                             \
                     : "r"(to), "r"((ptrdiff_t)(stride))                                           \
                     : "memory")
/* c += a @ b, where c holds floats and the other two hold words of two bfloat16 values. */
#define tile_multiply(c, a, b) __asm__ volatile("tdpbf16ps %%tmm" #b ", %%tmm" #a ", %%tmm" #c : :)

#endif
