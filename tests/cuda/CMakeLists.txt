# The CUDA backend's own sources, compiled as host C++ for the emulator.
find_package(Boost REQUIRED COMPONENTS context)
get_property(kernel_sources GLOBAL PROPERTY QUANTD_CUDA_KERNELS)
get_property(host_sources GLOBAL PROPERTY QUANTD_CUDA_HOST)
set(emulator_sources simt/runtime.cc simt/threads.cc)
quantd_library(emulated_gpu ${kernel_sources} ${host_sources} ${emulator_sources}
  simt/libraries.cc)
target_include_directories(emulated_gpu PUBLIC simt/include)
target_link_libraries(emulated_gpu PUBLIC quantd_kernels PRIVATE Boost::context)
set(optimise $<IF:$<BOOL:${sanitized}>,-O1,-O2>)
set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX
  COMPILE_OPTIONS "${optimise};-Wno-unknown-pragmas;-fno-strict-aliasing")
set_source_files_properties(${emulator_sources} PROPERTIES COMPILE_OPTIONS ${optimise})
if(QUANTD_SANITIZE STREQUAL "thread")
  set_source_files_properties(${emulator_sources} PROPERTIES
    SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS "-fno-sanitize=thread;-DQUANTD_TSAN")
endif()

quantd_program(cuda_test backend_test.cc divisor_test.cc planted_test.cc)
target_link_libraries(cuda_test PRIVATE backend_suite method_suites test_support emulated_gpu)
set_target_properties(cuda_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
set(skipped Long*)
set(orders forward reverse 1)
if(sanitized)
  # These push millions of elements through, which the sanitizers make too slow.
  set(skipped ${skipped}:*ReportsAgreeWith*)
  set(orders 2)
endif()
foreach(order ${orders})
  add_test(NAME cuda_test_${order} COMMAND cuda_test --gtest_filter=-${skipped} --gtest_brief=1
           WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(cuda_test_${order} PROPERTIES
    ENVIRONMENT SIMT_ORDER=${order} LABELS cuda TIMEOUT 1200)
endforeach()
add_custom_target(cuda_tests DEPENDS cuda_test)

set(check_sources kernel_check.cc ../support/reference.cc)
if(NOT sanitized)
  quantd_program(emulated_kernel_check ${check_sources})
  target_link_libraries(emulated_kernel_check PRIVATE emulated_gpu)
  set_target_properties(emulated_kernel_check PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  add_test(NAME kernel_check COMMAND emulated_kernel_check 4 2)
  set_tests_properties(kernel_check PROPERTIES LABELS cuda)
  add_dependencies(cuda_tests emulated_kernel_check)
endif()

if(QUANTD_HAS_CUDA)
  quantd_program(gpu_test gpu_test.cc)
  target_link_libraries(gpu_test PRIVATE backend_suite method_suites test_support quantd_gpu
                                         CUDA::cudart_static)
  set_target_properties(gpu_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
endif()

# Linked from archives alone, so that it can be copied to any machine with a GPU.
find_library(ABSL_STATUS_ARCHIVE libabsl_status.a)
if(QUANTD_HAS_CUDA AND ABSL_STATUS_ARCHIVE)
  get_filename_component(archives ${ABSL_STATUS_ARCHIVE} DIRECTORY)
  file(GLOB absl_archives ${archives}/libabsl_*.a)
  quantd_program(quantd-kernel-check ${check_sources} older_glibc.cc)
  target_link_options(quantd-kernel-check PRIVATE LINKER:--wrap=arc4random,--wrap=_dl_find_object)
  target_compile_options(quantd-kernel-check PRIVATE -O2)
  target_include_directories(quantd-kernel-check PRIVATE ${PROJECT_SOURCE_DIR}/kernels/base/include)
  target_link_libraries(quantd-kernel-check PRIVATE
    $<TARGET_FILE:quantd_gpu> $<TARGET_FILE:quantd_kernels> $<TARGET_FILE:quantd_base>
    CUDA::cudart_static
    -Wl,--start-group ${absl_archives} -Wl,--end-group -static-libstdc++ -static-libgcc -s)
  add_dependencies(quantd-kernel-check quantd_gpu quantd_kernels)
  add_dependencies(cuda_tests quantd-kernel-check)
  install(TARGETS quantd-kernel-check OPTIONAL COMPONENT programs)
  # In the GPU kit's wheel, where they share its libraries.
  install(TARGETS gpu_test quantd-kernel-check DESTINATION quantd/bin COMPONENT kit EXCLUDE_FROM_ALL)
endif()
