# Builds on its own against an installed quantd:
#   cmake -S examples/cpp -B example -DCMAKE_PREFIX_PATH=PREFIX && cmake --build example
cmake_minimum_required(VERSION 3.25)
project(quantd_example LANGUAGES C CXX)

if(NOT TARGET quantd::client)
  find_package(quantd REQUIRED)
endif()
add_executable(smooth_layer smooth_layer.cc)
target_link_libraries(smooth_layer PRIVATE quantd::client)
