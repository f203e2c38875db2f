quantd_library(quantd_client
  bundles.cc client.cc connection.cc credentials.cc jobs.cc memory_sink.cc model_runs.cc outbox.cc
  recipe.cc resolve.cc rewrite.cc target_bits.cc tensor_calls.cc writer.cc
  formats/assets.cc formats/compressed_tensors.cc formats/ct_scheme.cc formats/output_folder.cc
  formats/checkpoint.cc formats/files.cc formats/json.cc formats/raw.cc formats/safetensors.cc
  formats/nnue.cc formats/nnue_net.cc formats/nnue_trainer.cc formats/sinks.cc
  report/report.cc report/table.cc report/text.cc)
# The report's page becomes a string literal.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS report/page.html)
file(READ report/page.html page)
file(CONFIGURE OUTPUT generated/report_page.inc CONTENT "R\"page(@page@)page\"\n" @ONLY)
target_include_directories(quantd_client PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
add_library(quantd::client ALIAS quantd_client)
set_target_properties(quantd_client PROPERTIES EXPORT_NAME client)
target_include_directories(quantd_client PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(quantd_client
  PUBLIC quantd_proto
  PRIVATE absl::cleanup $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> PkgConfig::RE2)
install(DIRECTORY include/ TYPE INCLUDE)

quantd_program(quantctl cli/commands.cc cli/main.cc cli/progress_bar.cc cli/session_commands.cc)
target_link_libraries(quantctl PRIVATE quantd_client quantd_server quantd_gpu CLI11::CLI11 PkgConfig::RE2
                                       nlohmann_json::nlohmann_json)
install(TARGETS quantctl COMPONENT programs)

if(QUANTD_PYTHON OR SKBUILD)
  add_subdirectory(python)
endif()
