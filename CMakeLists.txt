cmake_minimum_required(VERSION 3.20)

file(STRINGS include/suregrad.h version_line REGEX "^#define SG_VERSION ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
# Before project(), which would choose Debug for MSVC and clang-cl.
if(NOT DEFINED ENV{CMAKE_BUILD_TYPE})
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type")
endif()
project(suregrad VERSION ${version} LANGUAGES C
        DESCRIPTION "Fused training kernels whose gradients can be trusted")

option(SUREGRAD_OPENMP "Use OpenMP's threads: the compiler's, or in a wheel torch's" ON)
option(SUREGRAD_REQUIRE_KERNELS "Fail if the compiler cannot build some kernel set" OFF)
option(SUREGRAD_TESTS "Build the C tests (needs cmocka)" OFF)
option(SUREGRAD_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(SUREGRAD_EMULATE_AMX "For tests: run the amx kernels in plain C, on any CPU with AVX2" OFF)
option(SUREGRAD_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include(GNUInstallDirs)

# The kernels say where a multiply-add is fused. If the compiler chose, a value could depend on
# whether it fell in a loop's vector body or in its tail.
set(float_flags -ffp-contract=off -fno-math-errno -fno-trapping-math)
if(MSVC)
  add_compile_options(/W3 /fp:precise)
  add_compile_definitions(_CRT_SECURE_NO_WARNINGS)
  if(CMAKE_C_COMPILER_ID STREQUAL Clang)
    # clang-cl's /fp:precise fuses.
    list(TRANSFORM float_flags PREPEND /clang:)
    add_compile_options(${float_flags})
  endif()
else()
  add_compile_options(${float_flags}
                      -Wall -Wextra -Wpedantic -Wshadow $<$<BOOL:${SUREGRAD_WERROR}>:-Werror>)
  add_compile_definitions(_DEFAULT_SOURCE)
endif()
if(SUREGRAD_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=address,undefined)
endif()

set(sources
    src/ops/layers/attention.c
    src/ops/layers/attention_native.c
    src/ops/layers/attention_reference.c
    src/ops/layers/attention_tasks.c
    src/ops/layers/checks.c
    src/ops/layers/norm.c
    src/ops/layers/product.c
    src/ops/layers/product_epilogue.c
    src/ops/layers/product_native.c
    src/ops/layers/product_reference.c
    src/ops/layers/product_tasks.c
    src/ops/layers/rotary.c
    src/ops/loss/check.c
    src/ops/loss/cross_entropy.c
    src/ops/loss/job.c
    src/ops/loss/linear/gradients.c
    src/ops/loss/linear/linear.c
    src/ops/loss/linear/plan.c
    src/ops/loss/linear/tile.c
    src/ops/loss/linear/tokens.c
    src/ops/loss/logits.c
    src/ops/loss/reference.c
    src/ops/loss/saved.c
    src/ops/loss/soft/engine.c
    src/ops/loss/soft/float64.c
    src/ops/loss/soft/gradients.c
    src/ops/loss/soft/logits.c
    src/ops/loss/soft/products.c
    src/ops/loss/soft/reference.c
    src/ops/loss/soft/rows.c
    src/ops/loss/soft/soft.c
    src/ops/loss/soft/top_k.c
    src/ops/loss/softmax.c
    src/ops/loss/stats.c
    src/ops/lstm/backward.c
    src/ops/lstm/engine.c
    src/ops/lstm/forward.c
    src/ops/lstm/lstm.c
    src/ops/lstm/reference.c
    src/ops/machine.c
    src/ops/matmul/matmul.c
    src/ops/matmul/pack.c
    src/ops/matmul/sizing.c
    src/ops/matmul/slice.c
    src/ops/scan.c
    src/runtime/call.c
    src/runtime/cpu.c
    src/runtime/dispatch.c
    src/runtime/fingerprint.c
    src/runtime/overlap.c
    src/runtime/parallel.c
    src/runtime/rows.c
    src/runtime/tensor.c
    src/runtime/thread_room.c
    src/runtime/workspace.c)

# A wheel links no OpenMP runtime. Python lends it torch's: see src/runtime/openmp.h.
if(SKBUILD AND SUREGRAD_OPENMP)
  list(APPEND sources src/runtime/openmp_borrowed.c)
else()
  list(APPEND sources src/runtime/openmp_linked.c)
  if(SUREGRAD_OPENMP)
    find_package(OpenMP COMPONENTS C)
  endif()
  if(SUREGRAD_OPENMP AND NOT OpenMP_C_FOUND)
    message(WARNING "suregrad: this compiler has no OpenMP, so the library will run on one thread")
  endif()
endif()

# The kernels are compiled once for both libraries, and the rest once for each, because only the
# shared one may mark its functions for export on Windows.
include(cmake/kernel_sets.cmake)
add_library(suregrad SHARED ${sources} $<TARGET_OBJECTS:suregrad_kernels>)
add_library(suregrad_static STATIC ${sources} $<TARGET_OBJECTS:suregrad_kernels>)
target_compile_definitions(suregrad PRIVATE SG_BUILD_SHARED)
if(NOT MSVC)
  set_target_properties(suregrad_static PROPERTIES OUTPUT_NAME suregrad)
endif()

foreach(library suregrad suregrad_static)
  add_library(suregrad::${library} ALIAS ${library})
  target_include_directories(${library} PRIVATE src PUBLIC
                             $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                             $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  target_compile_definitions(${library} PRIVATE ${kernel_set_definitions})
  # Before 2.19, glibc does not know _DEFAULT_SOURCE.
  target_compile_definitions(${library} PRIVATE $<$<PLATFORM_ID:Linux>:_GNU_SOURCE>)
  target_link_libraries(${library} PRIVATE $<$<BOOL:${UNIX}>:m> $<$<BOOL:${UNIX}>:-pthread>)
  if(OpenMP_C_FOUND)
    target_link_libraries(${library} PRIVATE OpenMP::OpenMP_C)
  endif()
endforeach()

if(SKBUILD)
  set_target_properties(suregrad PROPERTIES PREFIX lib)
  set_target_properties(suregrad_static PROPERTIES EXCLUDE_FROM_ALL ON)
  if(MINGW)
    # Python does not look on PATH for the DLLs that MinGW's own libraries would need.
    target_link_options(suregrad PRIVATE -static)
  endif()
  install(TARGETS suregrad LIBRARY DESTINATION suregrad/lib RUNTIME DESTINATION suregrad/lib
          ARCHIVE DESTINATION ${SKBUILD_NULL_DIR})
else()
  include(cmake/install.cmake)
endif()

if(SUREGRAD_TESTS)
  enable_testing()
  add_subdirectory(tests/c)
endif()
