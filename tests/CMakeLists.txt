find_package(GTest CONFIG REQUIRED)
if(QUANTD_SANITIZE)
  set(sanitized ON)
else()
  set(sanitized OFF)
  # Tests are mostly templates and set-up: quick to compile beats quick to run.
  add_compile_options(-O0)
  set_source_files_properties(support/checks.cc support/reference.cc kernels/rules_test.cc
    PROPERTIES COMPILE_OPTIONS -O2)
endif()

quantd_library(test_support
  support/checks.cc support/main.cc support/meter.cc support/process.cc support/reference.cc
  support/service.cc)
target_link_libraries(test_support PUBLIC quantd_client quantd_server nlohmann_json::nlohmann_json
                                          GTest::gmock)
target_compile_definitions(test_support PUBLIC
  QUANTD_TEST_CYCLES=$<IF:$<BOOL:${sanitized}>,3,12>
  QUANTD_VECTORS="tests/vectors")

# Tests that run on more than one backend.
function(quantd_suite name)
  add_library(${name} OBJECT ${ARGN})
  quantd_settings(${name})
  target_link_libraries(${name} PRIVATE test_support)
endfunction()

quantd_suite(backend_suite kernels/backend_suite.cc)
quantd_suite(method_suites server/direct_test.cc server/fitting_test.cc server/histogram_test.cc
  server/methods_test.cc server/smoothing_test.cc server/stages_test.cc server/vectors_test.cc)

# Suites named Long* run only with `scripts/test long`.
function(quantd_test name)
  # As an archive, the stub could come before the server that needs it.
  quantd_program(${name} ${ARGN} $<TARGET_OBJECTS:quantd_no_gpu>)
  target_link_libraries(${name} PRIVATE test_support)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  add_test(NAME ${name} COMMAND ${name} --gtest_filter=-Long* --gtest_brief=1
           WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES TIMEOUT 900)
endfunction()

quantd_test(kernels_test kernels/cpu_test.cc kernels/rules_test.cc kernels/shapes_test.cc)
target_link_libraries(kernels_test PRIVATE backend_suite hwy::hwy TBB::tbb)

quantd_test(server_test server/protocol_test.cc server/scheduling_test.cc server/store_test.cc
  server/store_leases_test.cc server/store_values_test.cc server/parsed_size_test.cc
  server/payloads_test.cc)
target_link_libraries(server_test PRIVATE method_suites)

quantd_test(client_test client/credentials_test.cc client/files_test.cc
  client/jobs_test.cc client/packing_test.cc client/recipe_test.cc client/resume_test.cc
  client/runs_test.cc client/writer_test.cc)

quantd_test(process_test e2e/process_test.cc)
target_compile_definitions(process_test PRIVATE QUANTD_PROGRAM="$<TARGET_FILE:quantd>")
add_dependencies(process_test quantd)

set(unit_tests kernels_test server_test client_test)
set_tests_properties(${unit_tests} PROPERTIES LABELS unit)
add_custom_target(unit_tests DEPENDS ${unit_tests})

add_subdirectory(cuda)
if(QUANTD_FUZZ)
  add_subdirectory(fuzz)
endif()

add_library(kernel_calls MODULE bench/kernel_calls.cc)
quantd_settings(kernel_calls)
target_compile_options(kernel_calls PRIVATE -O3)
target_link_libraries(kernel_calls PRIVATE quantd_kernels)
set_target_properties(kernel_calls PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
