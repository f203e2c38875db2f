set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
file(GLOB protos CONFIGURE_DEPENDS quantd/v1/*.proto)

set(headers "")
set(sources ${generated}/quantd/v1/service.grpc.pb.cc)
foreach(proto ${protos})
  get_filename_component(name ${proto} NAME_WE)
  list(APPEND headers ${generated}/quantd/v1/${name}.pb.h)
  list(APPEND sources ${generated}/quantd/v1/${name}.pb.cc)
endforeach()
add_custom_command(
  OUTPUT ${headers} ${sources} ${generated}/quantd/v1/service.grpc.pb.h
  COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=${generated} ${protos}
  COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --grpc_out=${generated}
          --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>
          ${CMAKE_CURRENT_SOURCE_DIR}/quantd/v1/service.proto
  DEPENDS ${protos}
  COMMENT "Generating the protocol's code")
add_custom_target(quantd_generate DEPENDS ${headers})
# Generated files share static names, and are not ours to warn about.
set_source_files_properties(${sources} PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS "-w;-O1;$<$<BOOL:${QUANTD_FUZZ}>:-fno-sanitize=undefined,fuzzer-no-link>")

quantd_library(quantd_proto bounds.cc scheme.cc statistics.cc units.cc wire.cc transport/chunk_reader.cc
  transport/payloads.cc transport/security.cc ${sources} ${headers})
target_include_directories(quantd_proto SYSTEM PUBLIC $<BUILD_INTERFACE:${generated}>)
target_link_libraries(quantd_proto PUBLIC quantd_kernels absl::time protobuf::libprotobuf
                                          gRPC::grpc++
                                   PRIVATE OpenSSL::Crypto)

install(FILES ${headers} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/quantd/v1)
install(FILES ${protos} DESTINATION ${CMAKE_INSTALL_DATADIR}/quantd/proto/quantd/v1)
