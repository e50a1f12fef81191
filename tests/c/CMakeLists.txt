include(cmocka.cmake)

# The tests link the static library, because those of the kernels reach behind suregrad.h.
foreach(name kernels loss lstm scan interface)
  add_executable(test_${name} test_${name}.c support.c)
  target_include_directories(test_${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(test_${name} PRIVATE suregrad::suregrad_static cmocka_for_tests
                                             $<$<BOOL:${UNIX}>:m>)
  if(OpenMP_C_FOUND)
    target_link_libraries(test_${name} PRIVATE OpenMP::OpenMP_C)
  endif()
  add_test(NAME ${name} COMMAND ${SUREGRAD_TEST_EMULATOR} $<TARGET_FILE:test_${name}>)
  set_tests_properties(${name} PROPERTIES ENVIRONMENT ASAN_OPTIONS=allocator_may_return_null=1)
endforeach()

# A program against the shared library, which shows that its symbols are exported.
add_executable(example ${PROJECT_SOURCE_DIR}/examples/loss.c)
target_link_libraries(example PRIVATE suregrad::suregrad)
add_test(NAME example COMMAND ${SUREGRAD_TEST_EMULATOR} $<TARGET_FILE:example>)
set_tests_properties(example PROPERTIES PASS_REGULAR_EXPRESSION "step 30  loss 0\\.0")
