# Each kernel set is src/kernels/<name>/kernels.c, compiled with its own flags. Nothing else gets
# them, so one binary runs on every CPU of its architecture.
include(CheckCCompilerFlag)
include(CheckCSourceCompiles)

add_library(suregrad_kernels OBJECT src/kernels/generic/kernels.c)
target_include_directories(suregrad_kernels PRIVATE include src)
set(kernel_set_definitions "")

function(leave_out_kernel_set name)
  if(SUREGRAD_REQUIRE_KERNELS)
    message(FATAL_ERROR "suregrad: this compiler cannot build the ${name} kernels")
  endif()
  message(WARNING "suregrad: this compiler cannot build the ${name} kernels")
endfunction()

function(add_kernel_set name)
  string(TOUPPER ${name} upper)
  if(MSVC AND CMAKE_C_COMPILER_ID STREQUAL Clang)
    list(TRANSFORM ARGN PREPEND /clang:)
  endif()
  if(ARGN)
    list(JOIN ARGN " " flags)
    check_c_compiler_flag("${flags}" SUREGRAD_COMPILES_${upper})
    if(NOT SUREGRAD_COMPILES_${upper})
      leave_out_kernel_set(${name})
      return()
    endif()
  endif()
  target_sources(suregrad_kernels PRIVATE src/kernels/${name}/kernels.c)
  set_source_files_properties(src/kernels/${name}/kernels.c PROPERTIES COMPILE_OPTIONS "${ARGN}")
  set(kernel_set_definitions ${kernel_set_definitions} SG_HAVE_${upper} PARENT_SCOPE)
endfunction()

# Asks the compiler, which knows the target when cross-compiling too.
function(targets_architecture macro)
  set(CMAKE_REQUIRED_INCLUDES ${PROJECT_SOURCE_DIR}/src)
  check_c_source_compiles("#include \"base/compiler.h\"\nint main(void) { return ${macro}; }"
                          TARGETS_${macro})
endfunction()

targets_architecture(SG_X86_64)
if(TARGETS_SG_X86_64 AND CMAKE_C_COMPILER_ID STREQUAL MSVC)
  add_kernel_set(avx2 /arch:AVX2)
  add_kernel_set(avx512 /arch:AVX512)
  # MSVC has no flag for BF16: it knows the intrinsics or it does not.
  check_c_source_compiles("#include <immintrin.h>
    __m512 dot(__m512 sum, __m512bh a) { return _mm512_dpbf16_ps(sum, a, a); }
    int main(void) { return 0; }" SUREGRAD_KNOWS_AVX512BF16)
  if(SUREGRAD_KNOWS_AVX512BF16)
    add_kernel_set(avx512bf16 /arch:AVX512)
  else()
    leave_out_kernel_set(avx512bf16)
  endif()
elseif(TARGETS_SG_X86_64)
  # clang-cl comes here too. Its /arch:AVX512 leaves out BF16, whose intrinsics it then refuses.
  set(avx2 -mavx2 -mfma -mf16c)
  if(WIN32 AND CMAKE_C_COMPILER_ID STREQUAL GNU)
    # GCC spills wide registers with aligned moves, but aligns the Windows stack to only 16 bytes.
    list(APPEND avx2 -Wa,-muse-unaligned-vector-move)
  endif()
  set(avx512 ${avx2} -mavx512f -mavx512dq -mavx512bw -mavx512vl -mprefer-vector-width=512)
  add_kernel_set(avx2 ${avx2})
  add_kernel_set(avx512 ${avx512})
  add_kernel_set(avx512bf16 ${avx512} -mavx512bf16)
  if(SUREGRAD_EMULATE_AMX)
    add_kernel_set(amx ${avx2} -Wno-psabi)
    set_source_files_properties(src/kernels/amx/kernels.c PROPERTIES INCLUDE_DIRECTORIES
                                ${PROJECT_SOURCE_DIR}/tests/c/emulated)
    list(APPEND kernel_set_definitions SUREGRAD_EMULATE_AMX)
  elseif(CMAKE_SYSTEM_NAME STREQUAL Linux)
    add_kernel_set(amx ${avx512} -mavx512bf16 -mamx-tile -mamx-bf16)
  endif()
endif()

targets_architecture(SG_AARCH64)
if(TARGETS_SG_AARCH64)
  add_kernel_set(neon)
  if(CMAKE_SYSTEM_NAME STREQUAL Linux)
    set(neonbf16 -march=armv8.2-a+bf16)
    if(CMAKE_C_COMPILER_ID STREQUAL GNU)
      # GCC would move every load to the top of the microkernel's loop, and then spill its sums.
      list(APPEND neonbf16 -fno-schedule-insns)
    endif()
    add_kernel_set(neonbf16 ${neonbf16})
  endif()
endif()
