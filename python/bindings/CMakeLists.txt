# The stable ABI needs Python 3.12; nanobind builds an ordinary module for older ones.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
  OPTIONAL_COMPONENTS Development.SABIModule)
if(NOT nanobind_ROOT AND NOT nanobind_DIR)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()
find_package(nanobind CONFIG REQUIRED)

# DLPack's header, which apache-tvm-ffi ships. Nothing else of that package is used, and importing it would
# load PyTorch, so it is only located.
execute_process(COMMAND "${Python_EXECUTABLE}" -c
  "from importlib.metadata import distribution as d; print(d('apache-tvm-ffi').locate_file('tvm_ffi/include'))"
  OUTPUT_VARIABLE dlpack_include OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

file(GLOB bindings CONFIGURE_DEPENDS *.cpp)
# At -Os, which is nanobind's default, the conversions of the arguments add host time to every call.
nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${bindings})
target_include_directories(_native PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(_native SYSTEM PRIVATE ${dlpack_include})
target_compile_definitions(_native PRIVATE TURNOUT_VERSION="${PROJECT_VERSION}")
target_compile_options(_native PRIVATE -Wall -Wextra $<$<BOOL:${TURNOUT_WERROR}>:-Werror>)
target_link_libraries(_native PRIVATE turnout)
# Keeps the static CUDA runtime's symbols apart from those of the one that PyTorch loads.
target_link_options(_native PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)
if(TURNOUT_HIP)
  # HIP's runtime is a shared library, and seldom on the loader's path.
  set_target_properties(_native PROPERTIES INSTALL_RPATH ${CMAKE_HIP_COMPILER_ROCM_ROOT}/lib)
endif()

# stubgen skips __version__ unless a pattern adds it.
file(CONFIGURE OUTPUT stub_patterns.txt CONTENT "_native.__prefix__:\n    __version__: str\n")
nanobind_add_stub(_native_stub MODULE _native OUTPUT _native.pyi PYTHON_PATH $<TARGET_FILE_DIR:_native>
  PATTERN_FILE ${CMAKE_CURRENT_BINARY_DIR}/stub_patterns.txt DEPENDS _native)

install(TARGETS _native LIBRARY DESTINATION turnout COMPONENT python)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_native.pyi DESTINATION turnout COMPONENT python)
