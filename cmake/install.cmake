# Installs the header, both libraries, and the files that find_package and pkg-config look for.
include(CMakePackageConfigHelpers)

set_target_properties(suregrad PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
install(TARGETS suregrad suregrad_static EXPORT suregrad-targets)
install(FILES include/suregrad.h TYPE INCLUDE)

set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/suregrad)
install(EXPORT suregrad-targets NAMESPACE suregrad:: DESTINATION ${config_dir})
configure_file(cmake/suregrad-config.cmake.in suregrad-config.cmake @ONLY)
write_basic_package_version_file(suregrad-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/suregrad-config.cmake
              ${PROJECT_BINARY_DIR}/suregrad-config-version.cmake DESTINATION ${config_dir})

# Paths are relative to the .pc file, so that `cmake --install --prefix` and moving both work.
file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/suregrad.pc.in suregrad.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/suregrad.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
