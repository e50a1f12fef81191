# Defines cmocka_for_tests: the installed cmocka, or else one built here from its source release.
# That needs no root, and is how a cross build gets one for its target.
if(NOT CMAKE_CROSSCOMPILING)
  find_path(CMOCKA_INCLUDE cmocka.h)
  find_library(CMOCKA_LIBRARY cmocka)
endif()
add_library(cmocka_for_tests INTERFACE)
if(CMOCKA_INCLUDE AND CMOCKA_LIBRARY)
  target_include_directories(cmocka_for_tests SYSTEM INTERFACE ${CMOCKA_INCLUDE})
  target_link_libraries(cmocka_for_tests INTERFACE ${CMOCKA_LIBRARY})
  return()
endif()

set(release 1.1.5)
set(urls https://cmocka.org/files/1.1/cmocka-${release}.tar.xz)
# Where only the system's package mirror can be reached, it may hold the same archive.
execute_process(COMMAND apt-get indextargets --no-release-info --format "$(REPO_URI)"
                OUTPUT_VARIABLE mirrors ERROR_QUIET)
string(REGEX MATCHALL "https?://[^\n]+/debian/" mirrors "${mirrors}")
list(REMOVE_DUPLICATES mirrors)
list(TRANSFORM mirrors APPEND pool/main/c/cmocka/cmocka_${release}.orig.tar.xz)

if(POLICY CMP0135)
  cmake_policy(SET CMP0135 NEW)
endif()
include(FetchContent)
FetchContent_Declare(cmocka URL ${mirrors} ${urls} SOURCE_SUBDIR no-build-of-its-own
                     URL_HASH SHA256=f0ccd8242d55e2fd74b16ba518359151f6f8383ff8aef4976e48393f77bba8b6)
FetchContent_MakeAvailable(cmocka)

add_library(cmocka STATIC ${cmocka_SOURCE_DIR}/src/cmocka.c)
target_include_directories(cmocka SYSTEM PUBLIC ${cmocka_SOURCE_DIR}/include)
target_compile_definitions(cmocka PRIVATE HAVE_SIGNAL_H HAVE_INTTYPES_H)
set_target_properties(cmocka PROPERTIES C_EXTENSIONS ON COMPILE_OPTIONS -w)
target_link_libraries(cmocka_for_tests INTERFACE cmocka)
