quantd_sources(sources io model observe rpc)
quantd_library(quantd_client client.cc ${sources})
# Makes a text file a string literal, for the sources to include.
function(quantd_embed file name)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  file(READ ${file} text)
  file(CONFIGURE OUTPUT generated/${name}.inc CONTENT "R\"text(@text@)text\"\n" @ONLY)
endfunction()
quantd_embed(model/report/page.html report_page)
set(tables model/formats/compressed_tensors/architectures)
quantd_embed(${tables}/transformers.jsonl transformers_table)
quantd_embed(${tables}/vllm.jsonl vllm_table)
target_include_directories(quantd_client PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
target_include_directories(quantd_client SYSTEM PRIVATE ${RAPIDJSON_INCLUDE} ${XXHASH_INCLUDE})
target_compile_definitions(quantd_client PRIVATE QUANTD_VERSION="${PROJECT_VERSION}")
add_library(quantd::client ALIAS quantd_client)
set_target_properties(quantd_client PROPERTIES EXPORT_NAME client)
target_include_directories(quantd_client PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(quantd_client
  PUBLIC quantd_proto
  PRIVATE absl::btree absl::cleanup $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> PkgConfig::RE2)
install(DIRECTORY include/ TYPE INCLUDE)

quantd_program(quantctl cli/commands.cc cli/main.cc cli/progress_bar.cc cli/session_commands.cc)
target_link_libraries(quantctl PRIVATE quantd_client quantd_server quantd_gpu CLI11::CLI11 PkgConfig::RE2
                                       nlohmann_json::nlohmann_json)
install(TARGETS quantctl COMPONENT programs)

if(QUANTD_PYTHON OR SKBUILD)
  add_subdirectory(python)
endif()
