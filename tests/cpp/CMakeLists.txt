find_package(GTest REQUIRED)

add_executable(turnout_tests
  allocation_test.cpp
  buffer.cpp
  codes_test.cpp
  cpu_bits_test.cpp
  cpu_decoders_test.cpp
  cpu_route_test.cpp
  cpu_values_test.cpp
  errors_test.cpp
  layer.cpp
  plan_test.cpp
  reference_test.cpp)
target_include_directories(turnout_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
# Tests spend their time in the library, so optimising them would only slow the build.
target_compile_options(turnout_tests PRIVATE -O0 -Wall -Wextra -Wshadow $<$<BOOL:${TURNOUT_WERROR}>:-Werror>)
target_link_libraries(turnout_tests PRIVATE turnout GTest::gtest_main OpenMP::OpenMP_CXX)
add_test(NAME turnout_tests COMMAND turnout_tests)
