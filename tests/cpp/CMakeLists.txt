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

add_library(turnout_test_cases OBJECT
  codes_test.cpp
  cpu_attention_test.cpp
  cpu_bits_test.cpp
  cpu_cache_test.cpp
  cpu_decoders_test.cpp
  cpu_indexer_test.cpp
  cpu_route_test.cpp
  cpu_values_test.cpp
  errors_test.cpp
  gpu_index_test.cpp
  paged_errors_test.cpp
  paged_plan_test.cpp
  plan_test.cpp
  reference_test.cpp
  shares_test.cpp
  targets_test.cpp)
target_link_libraries(turnout_test_cases PUBLIC turnout_test_support)
target_precompile_headers(turnout_test_cases REUSE_FROM turnout_test_support)

add_executable(turnout_tests allocation_test.cpp)
target_link_libraries(turnout_tests PRIVATE turnout_test_cases)
add_test(NAME turnout_tests COMMAND turnout_tests)

# The same cases on a sanitized copy of the host code, which the linker takes before the library's own.
get_target_property(host_sources turnout SOURCES)
list(TRANSFORM host_sources PREPEND ${PROJECT_SOURCE_DIR}/ REGEX ^src/)
list(FILTER host_sources EXCLUDE REGEX "\\.cu$|/src/gpu/(runtime|sm90)/")
set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
add_executable(turnout_sanitized_tests EXCLUDE_FROM_ALL ${host_sources})
target_compile_options(turnout_sanitized_tests PRIVATE ${sanitizers} -g1 -ffp-contract=off -D_GLIBCXX_ASSERTIONS)
target_precompile_headers(turnout_sanitized_tests PRIVATE <algorithm> <cmath> <functional> <memory> <sstream>)
target_link_options(turnout_sanitized_tests PRIVATE ${sanitizers})
target_link_libraries(turnout_sanitized_tests PRIVATE turnout_test_cases)

# These do the tests' own arithmetic, and take longer to run than to optimise.
list(FILTER host_sources INCLUDE REGEX /src/reference/)
set_source_files_properties(buffer.cpp ${host_sources} PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)

add_subdirectory(../emulated emulated)
