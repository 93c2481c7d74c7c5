# The portable kernels' HIP code, compiled for the host. Its definitions come before the library's own, which the
# linker then leaves out.
include(CheckCXXSourceCompiles)
check_cxx_source_compiles("#include <ucontext.h>\nint main() { return _Float16(0); }" TURNOUT_CAN_EMULATE)
if(NOT TURNOUT_CAN_EMULATE)
  message(STATUS "Leaving out the emulated GPU's tests: they need _Float16 and ucontext.h")
  return()
endif()

get_directory_property(kernels DIRECTORY ${PROJECT_SOURCE_DIR}/src/gpu DEFINITION portable_sources)
get_directory_property(portable_rows DIRECTORY ${PROJECT_SOURCE_DIR}/src/gpu DEFINITION portable_rows)
file(GLOB rows RELATIVE ${PROJECT_SOURCE_DIR}/src/gpu ${PROJECT_SOURCE_DIR}/src/gpu/*/portable/rows.cpp)
list(APPEND kernels ${rows} runtime/runtime.cpp runtime/kernel_tables.cpp)
list(TRANSFORM kernels PREPEND ${PROJECT_SOURCE_DIR}/src/gpu/)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
add_library(turnout_emulated_kernels OBJECT ${kernels})
target_include_directories(turnout_emulated_kernels PRIVATE . ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(turnout_emulated_kernels PRIVATE TURNOUT_HIP TURNOUT_TARGETS="gfx942"
  "TURNOUT_BACK_ENDS=${portable_rows}")
target_compile_options(turnout_emulated_kernels PRIVATE -Og -fno-strict-aliasing)
target_precompile_headers(turnout_emulated_kernels PRIVATE hip/hip_runtime.h ${PROJECT_SOURCE_DIR}/src/gpu/gpu.h)

add_executable(turnout_emulated_tests attention_test.cpp back_end.cpp linear_test.cpp moe_test.cpp rope_test.cpp wave.cpp)
set_source_files_properties(wave.cpp PROPERTIES COMPILE_OPTIONS -O2)
target_link_libraries(turnout_emulated_tests PRIVATE turnout_emulated_kernels turnout_test_support)
add_test(NAME turnout_emulated_tests COMMAND turnout_emulated_tests)
add_dependencies(turnout_tests turnout_emulated_tests)
