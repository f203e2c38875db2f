#include "tests/support/service.h"

namespace quantd::testing {

[[gnu::weak]] const char* LinkedBackend() { return "cpu"; }

v1::Recipe RecipeOf(const std::string& method, const std::string& match) {
  v1::Recipe recipe = Must(ParseRecipe(R"({"rules": [{"method": )" + method + "}]}"));
  recipe.mutable_rules(0)->set_match(match);
  return recipe;
}

std::vector<v1::Unit> UnitsOf(const std::string& json_list) {
  return Must(LoadUnits(TempFolder().Write("units.json", R"({"units": )" + json_list + "}")));
}

Model ModelOf(const Tensors& tensors) {
  Model model;
  for (const auto& [name, tensor] : tensors) model.Add(name, tensor.view());
  return model;
}

void ServiceTest::Restart() {
  server_.reset();
  server_ = Must(server::Server::Start(options_));
  options_.listen = server_->address();
  if (!client_) client_ = Must(Client::Connect(server_->address()));
}

Session& ServiceTest::session() {
  if (!session_) session_ = Must(client_->OpenSession("run"));
  return *session_;
}

absl::Status ServiceTest::Observe(const std::string& layer, const std::vector<Tensor>& batches,
                                  const BatchOptions& options, bool raw) {
  ASSIGN_OR_RETURN(Writer writer, session().OpenWriter({.raw = raw}));
  absl::Status status;
  for (const Tensor& batch : batches) status.Update(writer.Observe(layer, batch.view(), options));
  status.Update(writer.Finish());
  return status;
}

absl::StatusOr<Quantized> ServiceTest::Quantize(const Tensors& tensors, const v1::Recipe& recipe,
                                                const QuantizeOptions& options) {
  Quantized result{std::make_unique<MemorySink>(), {}};
  ASSIGN_OR_RETURN(result.report,
                   session().Quantize(ModelOf(tensors), recipe, *result.output, options));
  return result;
}

Quantized ServiceTest::Dequantize(const Quantized& quantized, std::optional<DType> dtype) {
  Quantized result{std::make_unique<MemorySink>(), {}};
  EXPECT_OK(client_->Dequantize(quantized.output->model(), *result.output, {.dtype = dtype}));
  return result;
}

}  // namespace quantd::testing
