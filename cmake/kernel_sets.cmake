# Each kernel set is src/kernels/<name>/kernels.c, compiled with its own flags. Nothing else gets
# them, so one binary runs on every CPU of its architecture.
include(CheckCCompilerFlag)
include(CheckCSourceCompiles)

add_library(suregrad_kernels OBJECT src/kernels/generic/kernels.c)
target_include_directories(suregrad_kernels PRIVATE include src)
set(kernel_set_definitions "")

function(add_kernel_set name)
  string(TOUPPER ${name} upper)
  if(ARGN)
    list(JOIN ARGN " " flags)
    check_c_compiler_flag("${flags}" SUREGRAD_COMPILES_${upper})
    if(NOT SUREGRAD_COMPILES_${upper})
      message(WARNING "suregrad: this compiler cannot build the ${name} kernels")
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
  check_c_source_compiles("#include \"runtime/compiler.h\"\nint main(void) { return ${macro}; }"
                          TARGETS_${macro})
endfunction()

targets_architecture(SG_X86_64)
if(TARGETS_SG_X86_64 AND MSVC)
  add_kernel_set(avx2 /arch:AVX2)
  add_kernel_set(avx512 /arch:AVX512)
  add_kernel_set(avx512bf16 /arch:AVX512)
elseif(TARGETS_SG_X86_64)
  set(avx2 -mavx2 -mfma -mf16c)
  if(WIN32 AND CMAKE_C_COMPILER_ID STREQUAL GNU)
    # GCC spills wide registers with aligned moves, but aligns the Windows stack to only 16 bytes.
    list(APPEND avx2 -Wa,-muse-unaligned-vector-move)
  endif()
  set(avx512 ${avx2} -mavx512f -mavx512dq -mavx512bw -mavx512vl -mprefer-vector-width=512)
  add_kernel_set(avx2 ${avx2})
  add_kernel_set(avx512 ${avx512})
  add_kernel_set(avx512bf16 ${avx512} -mavx512bf16)
endif()

targets_architecture(SG_AARCH64)
if(TARGETS_SG_AARCH64)
  add_kernel_set(neon)
endif()
