# Downloaded only where none is installed.
include(FetchContent)
set(INSTALL_GTEST OFF)
set(BUILD_GMOCK OFF)
FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.15.2
  GIT_SHALLOW ON FIND_PACKAGE_ARGS NAMES GTest)
FetchContent_MakeAvailable(googletest)

add_library(turnout_test_support STATIC buffer.cpp layer.cpp paged.cpp)
target_include_directories(turnout_test_support PUBLIC ${PROJECT_SOURCE_DIR}/src)
# Tests spend their time in the library, so optimising them would only slow the build.
target_compile_options(turnout_test_support PUBLIC -O0 -Wall -Wextra -Wshadow -Wno-missing-field-initializers
  $<$<BOOL:${TURNOUT_WERROR}>:-Werror>)
target_link_libraries(turnout_test_support PUBLIC turnout GTest::gtest_main OpenMP::OpenMP_CXX)
target_precompile_headers(turnout_test_support PRIVATE <gtest/gtest.h> <algorithm> <cmath> <functional> <random>)

file(GLOB cases CONFIGURE_DEPENDS *_test.cpp)
list(FILTER cases EXCLUDE REGEX allocation_test)
add_library(turnout_test_cases OBJECT ${cases})
target_link_libraries(turnout_test_cases PUBLIC turnout_test_support)
target_precompile_headers(turnout_test_cases REUSE_FROM turnout_test_support)

add_executable(turnout_tests allocation_test.cpp)
target_link_libraries(turnout_tests PRIVATE turnout_test_cases)
add_test(NAME turnout_tests COMMAND turnout_tests)

# The same cases on a sanitized copy of the host code, which the linker takes before the library's own.
get_target_property(host_sources turnout SOURCES)
list(FILTER host_sources EXCLUDE REGEX "\\.cu$|/src/gpu/runtime/")
set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
add_executable(turnout_sanitized_tests EXCLUDE_FROM_ALL ${host_sources})
target_compile_options(turnout_sanitized_tests PRIVATE ${sanitizers} -g1 -ffp-contract=off)
target_compile_definitions(turnout_sanitized_tests PRIVATE _GLIBCXX_ASSERTIONS TURNOUT_PLANS_ONLY)
target_precompile_headers(turnout_sanitized_tests PRIVATE <algorithm> <cmath> <functional> <memory> <sstream>)
target_link_options(turnout_sanitized_tests PRIVATE ${sanitizers})
target_link_libraries(turnout_sanitized_tests PRIVATE turnout_test_cases)

# These do the tests' own arithmetic, and take longer to run than to optimise.
list(FILTER host_sources INCLUDE REGEX "/reference\\.cpp$")
set_source_files_properties(buffer.cpp ${host_sources} PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)

add_subdirectory(../emulated emulated)
