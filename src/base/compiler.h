/* What differs between compilers. */
#ifndef SG_BASE_COMPILER_H
#define SG_BASE_COMPILER_H

#if defined(__x86_64__) || defined(_M_X64)
#define SG_X86_64 1
#elif defined(__aarch64__) || defined(_M_ARM64)
#define SG_AARCH64 1
#endif

#if defined(__SANITIZE_ADDRESS__)
#define SG_SANITIZED 1
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define SG_SANITIZED 1
#endif
#endif

#if defined(__GNUC__) || defined(__clang__)
#define SG_INLINE static inline __attribute__((always_inline))
#define SG_OUT_OF_LINE static __attribute__((noinline, unused))
#define SG_PRINTF(string, first) __attribute__((format(printf, string, first)))
/* A function that only prefetches must be SG_INLINE, or GCC drops its calls as having no effect. */
#define SG_PREFETCH(address) __builtin_prefetch(address, 0, 2)
#define SG_LOAD_RELAXED(variable) __atomic_load_n(variable, __ATOMIC_RELAXED)
#define SG_STORE_RELAXED(variable, value) __atomic_store_n(variable, value, __ATOMIC_RELAXED)
#define SG_FETCH_INCREMENT(counter) __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED)
#else
#include <intrin.h>
/* Before Visual Studio 2022, /fp:precise lets the compiler fuse multiply-adds of its own choice. */
#pragma fp_contract(off)
#define SG_FETCH_INCREMENT(counter) (_InterlockedIncrement64(counter) - 1)
#define SG_INLINE static __forceinline
#define SG_OUT_OF_LINE static __declspec(noinline)
#define SG_PRINTF(string, first)
#define SG_PREFETCH(address) ((void)(address))
/* For variables that are declared volatile. */
#define SG_LOAD_RELAXED(variable) (*(variable))
#define SG_STORE_RELAXED(variable, value) (*(variable) = (value))
#endif

/* Unrolls a short loop of constant length in full, so that its arrays live in registers. With
 * a sanitizer's checks in every copy of the body, that takes minutes to compile. */
#if defined(SG_SANITIZED)
#define SG_UNROLL
#elif defined(__clang__)
#define SG_UNROLL _Pragma("unroll")
#elif defined(__GNUC__)
#define SG_UNROLL _Pragma("GCC unroll 16")
#else
#define SG_UNROLL
#endif

#endif
