set(generated ${CMAKE_CURRENT_BINARY_DIR}/script.pb.cc ${CMAKE_CURRENT_BINARY_DIR}/script.pb.h)
add_custom_command(OUTPUT ${generated}
  COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} -I ${PROJECT_SOURCE_DIR}/proto
          --cpp_out=${CMAKE_CURRENT_BINARY_DIR} ${CMAKE_CURRENT_SOURCE_DIR}/script.proto
  DEPENDS script.proto)
add_custom_target(fuzz_generate DEPENDS ${generated})
add_dependencies(quantd_generate fuzz_generate)
set_source_files_properties(${generated} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS -w)

quantd_program(fuzz fuzz.cc jobs.cc mutate.cc parsers.cc streams.cc ${generated})
add_dependencies(fuzz fuzz_generate)
target_include_directories(fuzz SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
# Only the product's branches should guide the search.
target_compile_options(fuzz PRIVATE -fno-sanitize=fuzzer-no-link,float-cast-overflow)
target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
target_link_libraries(fuzz PRIVATE quantd_client quantd_server quantd_no_gpu CLI11::CLI11
                                   nlohmann_json::nlohmann_json)
