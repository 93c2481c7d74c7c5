# The stable ABI needs Python 3.12; nanobind builds an ordinary module for older ones.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
  OPTIONAL_COMPONENTS Development.SABIModule)
if(NOT nanobind_ROOT AND NOT nanobind_DIR)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native STABLE_ABI NB_SUPPRESS_WARNINGS attention.cpp module.cpp tensors.cpp)
target_include_directories(_native PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(_native PRIVATE TURNOUT_VERSION="${PROJECT_VERSION}")
target_compile_options(_native PRIVATE -Wall -Wextra $<$<BOOL:${TURNOUT_WERROR}>:-Werror>)
target_link_libraries(_native PRIVATE turnout)
# Keeps the static CUDA runtime's symbols apart from those of the one that PyTorch loads.
target_link_options(_native PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)

install(TARGETS _native LIBRARY DESTINATION turnout COMPONENT python)
