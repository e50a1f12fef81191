include(cmocka.cmake)

# Every test runs once for each folder of kernels, and is reported as skipped where that cannot run.
file(GLOB kernel_sets RELATIVE ${PROJECT_SOURCE_DIR}/src/kernels CONFIGURE_DEPENDS
     ${PROJECT_SOURCE_DIR}/src/kernels/*/kernels.c)
list(TRANSFORM kernel_sets REPLACE "/kernels.c" "")
list(JOIN kernel_sets "," kernel_set_names)

# The tests link the static library, because those of the kernels reach behind suregrad.h.
foreach(name kernels matmul loss soft layers balance lstm scan interface overlap saved)
  add_executable(test_${name} test_${name}.c support.c)
  target_include_directories(test_${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(test_${name} PRIVATE TEST_ISA_NAMES="${kernel_set_names}")
  target_link_libraries(test_${name} PRIVATE suregrad::suregrad_static cmocka_for_tests
                                             $<$<BOOL:${UNIX}>:m>)
  if(OpenMP_C_FOUND)
    target_link_libraries(test_${name} PRIVATE OpenMP::OpenMP_C)
  endif()
  foreach(isa ${kernel_sets})
    add_test(NAME ${name}-${isa} COMMAND ${SUREGRAD_TEST_EMULATOR} $<TARGET_FILE:test_${name}>)
    set_tests_properties(${name}-${isa} PROPERTIES SKIP_RETURN_CODE 77 ENVIRONMENT
                         "SUREGRAD_TEST_ISA=${isa};ASAN_OPTIONS=allocator_may_return_null=1")
  endforeach()
endforeach()

# Linux's limits on threads and memory, which emulators and sanitizers do not keep to.
if(CMAKE_SYSTEM_NAME STREQUAL Linux AND OpenMP_C_FOUND AND NOT SUREGRAD_TEST_EMULATOR
   AND NOT SUREGRAD_SANITIZE)
  add_executable(test_threads test_threads.c)
  target_link_libraries(test_threads PRIVATE suregrad::suregrad_static cmocka_for_tests
                                             OpenMP::OpenMP_C)
  target_link_options(test_threads PRIVATE -Wl,--wrap=pthread_create)
  add_test(NAME threads COMMAND test_threads)
  add_test(NAME threads-with-large-stacks COMMAND test_threads)
  set_tests_properties(threads PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)
  set_tests_properties(threads-with-large-stacks PROPERTIES ENVIRONMENT
                       "OMP_WAIT_POLICY=passive;OMP_STACKSIZE=40 M")
endif()

# A program against the shared library, which shows that its symbols are exported.
add_executable(example ${PROJECT_SOURCE_DIR}/examples/loss.c)
target_link_libraries(example PRIVATE suregrad::suregrad)
add_test(NAME example COMMAND ${SUREGRAD_TEST_EMULATOR} $<TARGET_FILE:example>)
set_tests_properties(example PROPERTIES PASS_REGULAR_EXPRESSION "step 30  loss 0\\.0")
