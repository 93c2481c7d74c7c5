cmake_minimum_required(VERSION 3.25)
project(turnout VERSION 0.1.0 LANGUAGES CXX)

set(TURNOUT_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO where a toolkit is found")
option(TURNOUT_HIP "Build the HIP back end, with ROCm, in place of the CUDA one" OFF)
set(TURNOUT_TARGETS "" CACHE STRING "The GPUs to compile for: all, native, or a list such as sm_80;sm_120")
option(TURNOUT_PYTHON "Build the Python extension module" ${SKBUILD})
option(TURNOUT_TESTS "Build the C++ tests" OFF)
option(TURNOUT_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_HIP_STANDARD 20)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(OpenMP REQUIRED COMPONENTS CXX)

include(cmake/gpu_targets.cmake)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/base/*.cpp src/formats/*.cpp src/ops/*.cpp src/cpu/*.cpp)
add_library(turnout STATIC ${sources})
add_library(turnout::turnout ALIAS turnout)
target_include_directories(turnout PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE src)
target_compile_features(turnout PUBLIC cxx_std_20)
target_compile_options(turnout PRIVATE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wshadow -Werror=switch $<$<BOOL:${TURNOUT_WERROR}>:-Werror>>)
target_link_libraries(turnout PRIVATE OpenMP::OpenMP_CXX)

# No file gets a -m flag: see cpu/simd/target.h. The compiler may not fuse a multiply and an add by itself, since
# it could choose differently in two loops that must give the same bits.
list(FILTER sources INCLUDE REGEX /src/cpu/simd/)
set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS -ffp-contract=off)

add_subdirectory(src/gpu)
include(cmake/install.cmake)

if(TURNOUT_PYTHON)
  add_subdirectory(python/bindings)
endif()
if(TURNOUT_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
