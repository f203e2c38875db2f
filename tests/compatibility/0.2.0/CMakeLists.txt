cmake_minimum_required(VERSION 3.25)
project(program LANGUAGES C CXX)

find_package(quantd REQUIRED)
add_executable(program program.cc)
target_link_libraries(program PRIVATE quantd::client)
