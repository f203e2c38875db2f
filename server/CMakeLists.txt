# A program that links this also links quantd_gpu, or one of its stand-ins.
quantd_library(quantd_server
  backends.cc listening.cc log.cc memory_budget.cc metrics.cc server.cc timed_backend.cc tokens.cc
  methods/activations.cc methods/block_format.cc methods/dequantize.cc methods/fitter.cc
  methods/fitted_pass.cc methods/fold.cc
  methods/methods.cc methods/nnue.cc methods/pass.cc methods/per_block.cc methods/plan.cc
  methods/qdq.cc methods/qdq_range.cc methods/slabs.cc methods/smoother.cc methods/smoothquant.cc
  rpc/observe_call.cc rpc/service.cc rpc/tensor_calls.cc
  sessions/ingest.cc sessions/sessions.cc sessions/snapshot.cc
  store/commit_queue.cc store/database.cc store/documents.cc store/entries.cc
  store/gram_pieces.cc store/postgres.cc
  store/postgres_connection.cc store/schema.cc store/sessions.cc store/sqlite.cc store/writers.cc)
target_compile_definitions(quantd_server PUBLIC QUANTD_VERSION="${PROJECT_VERSION}")
target_link_libraries(quantd_server
  PUBLIC quantd_proto
  PRIVATE absl::cleanup absl::synchronization gRPC::grpc++_reflection nlohmann_json::nlohmann_json
          OpenSSL::Crypto PkgConfig::Prometheus PostgreSQL::PostgreSQL spdlog::spdlog SQLite::SQLite3)

quantd_program(quantd http.cc main.cc)
target_link_libraries(quantd PRIVATE quantd_server quantd_gpu CLI11::CLI11 httplib::httplib)
install(TARGETS quantd COMPONENT programs)
