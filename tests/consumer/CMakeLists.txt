# An outside project, for test_packaging.py: EXAMPLE in LANGUAGE, against the installed libraries.
cmake_minimum_required(VERSION 3.20)
project(consumer LANGUAGES ${LANGUAGE})
find_package(suregrad 0.1 REQUIRED)

set_source_files_properties(${EXAMPLE} PROPERTIES LANGUAGE ${LANGUAGE})
foreach(library suregrad suregrad_static)
  add_executable(with_${library} ${EXAMPLE})
  target_compile_options(with_${library} PRIVATE -Wall -Wextra -Wpedantic -Werror)
  target_link_libraries(with_${library} PRIVATE suregrad::${library})
endforeach()
