quantd_sources(sources methods pipeline rpc scheduling sessions store)
# A program that links this also links quantd_gpu, or one of its stand-ins.
quantd_library(quantd_server ${sources}
  acceptor.cc backends.cc listening.cc log.cc metrics.cc process.cc server.cc timed_backend.cc
  tokens.cc)
target_include_directories(quantd_server SYSTEM PRIVATE ${XXHASH_INCLUDE})
target_compile_definitions(quantd_server PUBLIC QUANTD_VERSION="${PROJECT_VERSION}")
target_link_libraries(quantd_server
  PUBLIC quantd_proto
  PRIVATE absl::cleanup absl::synchronization gRPC::grpc++_reflection nlohmann_json::nlohmann_json
          OpenSSL::Crypto PkgConfig::Prometheus PostgreSQL::PostgreSQL SQLite::SQLite3)

quantd_program(quantd http.cc main.cc)
target_link_libraries(quantd PRIVATE quantd_server quantd_gpu CLI11::CLI11 PkgConfig::Microhttpd)
install(TARGETS quantd COMPONENT programs)
