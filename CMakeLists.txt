cmake_minimum_required(VERSION 3.25)
project(quantd VERSION 0.1.0 DESCRIPTION "Quantization as a service" LANGUAGES C CXX)

option(QUANTD_TESTS "Build the tests, benchmarks and examples" ${PROJECT_IS_TOP_LEVEL})
option(QUANTD_WERROR "Treat compiler warnings as errors" OFF)
set(QUANTD_SANITIZE "" CACHE STRING "The value of -fsanitize=, if any")

include(GNUInstallDirs)
include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)
find_package(CLI11 CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(spdlog CONFIG REQUIRED)
find_package(SQLite3 REQUIRED)

add_subdirectory(kernels)
add_subdirectory(proto)
add_subdirectory(server)
add_subdirectory(client)
if(QUANTD_TESTS)
  enable_testing()
  add_subdirectory(examples/cpp)
  add_subdirectory(tests)
endif()

include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/quantd)
write_basic_package_version_file(quantdConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(TARGETS quantd_client quantd_proto quantd_kernels EXPORT quantdTargets
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT quantdTargets NAMESPACE quantd:: DESTINATION ${package_dir})
install(FILES cmake/quantdConfig.cmake cmake/Dependencies.cmake
              ${PROJECT_BINARY_DIR}/quantdConfigVersion.cmake DESTINATION ${package_dir})
