find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

quantd_sources(native_sources native)
nanobind_add_module(_native NB_SUPPRESS_WARNINGS ${native_sources})
quantd_settings(_native)
target_link_libraries(_native PRIVATE quantd_client quantd_server quantd_gpu
                                      nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
# The host process may have its own CUDA runtime and Protobuf messages.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)

if(SKBUILD)
  install(TARGETS _native DESTINATION quantd COMPONENT wheel)
  install(TARGETS quantd quantctl DESTINATION quantd/bin COMPONENT wheel)
else()
  # Beside the package's Python, so that PYTHONPATH=client/python is enough.
  set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/quantd)
endif()
