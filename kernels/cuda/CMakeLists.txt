# Programs link quantd_gpu, which is the CUDA backend if there is a compiler for
# it, and otherwise a stub that says why not.
quantd_library(quantd_no_gpu no_cuda.cc)
target_link_libraries(quantd_no_gpu PUBLIC quantd_kernels)

set(kernel_sources block_codecs.cu columns.cu fast_dequantize.cu fast_quantize.cu histogram.cu
                   matrices.cu observe.cu quantize.cu restore.cu sums.cu)
set(host_sources backend.cc device.cc stream.cc)
# The tests compile the same files for their emulator.
list(TRANSFORM kernel_sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/ OUTPUT_VARIABLE kernel_paths)
list(TRANSFORM host_sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/ OUTPUT_VARIABLE host_paths)
set_property(GLOBAL PROPERTY QUANTD_CUDA_KERNELS ${kernel_paths})
set_property(GLOBAL PROPERTY QUANTD_CUDA_HOST ${host_paths})

if(NOT QUANTD_HAS_CUDA)
  add_library(quantd_gpu ALIAS quantd_no_gpu)
  return()
endif()

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS nvcc.flags)
file(STRINGS nvcc.flags nvcc_flags REGEX "^-")
if(QUANTD_WERROR)
  list(APPEND nvcc_flags -Xptxas=-warn-spills -Xptxas=-warn-lmem-usage -Xptxas=-Werror)
endif()
add_library(quantd_gpu STATIC ${kernel_sources} ${host_sources} libraries.cc library_search.cc)
quantd_settings(quantd_gpu)
target_compile_options(quantd_gpu PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_flags}>")
target_link_libraries(quantd_gpu PUBLIC quantd_kernels PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
