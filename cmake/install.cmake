# The C++ package: `cmake --install`, then `find_package(turnout)`.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/turnout)
install(TARGETS turnout EXPORT turnout-targets COMPONENT cpp INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/turnout TYPE INCLUDE COMPONENT cpp)
install(EXPORT turnout-targets NAMESPACE turnout:: DESTINATION ${package_folder} COMPONENT cpp)

configure_file(cmake/turnout-config.cmake.in turnout-config.cmake @ONLY)
write_basic_package_version_file(turnout-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/turnout-config.cmake ${PROJECT_BINARY_DIR}/turnout-config-version.cmake
  DESTINATION ${package_folder} COMPONENT cpp)
