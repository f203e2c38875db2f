// libFuzzer's entry points. QUANTD_FUZZ names the target.
#include "tests/fuzz/fuzz.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>

#include "google/protobuf/stubs/logging.h"
#include "google/protobuf/text_format.h"
#include "kernels/base/text.h"
#include "kernels/codecs/elements.h"
#include "proto/wire.h"
#include "script.pb.h"
#include "server/server.h"

namespace quantd::fuzz {
namespace {

struct Target {
  absl::string_view name;
  void (*run)(const std::string&);
  const google::protobuf::Message* form = nullptr;  // If its inputs are messages, as text.
};

Target& Chosen() {
  static Target target;
  return target;
}

const std::filesystem::path& ScratchFolder() {
  static const auto* const folder = new std::filesystem::path(
      std::filesystem::temp_directory_path() / ("quantd-fuzz-" + wire::RandomName()));
  return *folder;
}

}  // namespace

void Require(bool holds, absl::string_view promise) {
  if (holds) return;
  std::cerr << "Broken: " << Printable(promise) << '\n';
  std::abort();
}

bool Accepted(const absl::Status& status) {
  if (status.ok()) return true;
  if (std::getenv("QUANTD_FUZZ_VERBOSE") != nullptr) std::cerr << status << '\n';
  Require(!absl::IsInternal(status) && !absl::IsUnknown(status) && !absl::IsDataLoss(status),
          status.ToString());
  std::string message(status.message());
  std::erase(message, '\n');
  Require(!message.empty() && Printable(message) == message, "unprintable: " + message);
  return false;
}

std::string Scratch(const std::string& name) { return (ScratchFolder() / name).string(); }

std::string WriteScratch(const std::string& name, absl::string_view content) {
  std::string path = Scratch(name);
  // Truncating a file would make the file system flush it.
  unlink(path.c_str());
  std::ofstream(path, std::ios::binary) << content;
  return path;
}

std::string Filling(DType dtype, int64_t bytes, std::span<const float> values) {
  std::string data(std::min(bytes, kMaxDataBytes), '\0');
  if (values.empty()) return data;
  if (!IsQuantizable(dtype)) {
    const absl::string_view bits = wire::AsText(std::as_bytes(values));
    for (size_t i = 0; i < data.size(); ++i) data[i] = bits[i % bits.size()];
    return data;
  }
  for (int64_t i = 0; i < std::ssize(data) / kernels::ElementBytes(dtype); ++i)
    kernels::StoreBits(kernels::Narrow(values[i % values.size()], dtype), data.data(), dtype, i);
  return data;
}

bool ParseText(const std::string& text, google::protobuf::Message& message) {
  const google::protobuf::LogSilencer quiet;
  return google::protobuf::TextFormat::ParseFromString(text, &message) &&
         message.ParseFromString(message.SerializeAsString());
}

// NOLINTBEGIN(readability-identifier-naming): the names are libFuzzer's.
extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** /*arguments*/) {
  const Target targets[] = {{"recipe", FuzzRecipe},
                            {"units", FuzzUnits},
                            {"safetensors", FuzzSafetensors},
                            {"gguf", FuzzGguf},
                            {"index", FuzzIndex},
                            {"config", FuzzConfig},
                            {"net", FuzzNet},
                            {"tenants", FuzzTenants},
                            {"text", FuzzText},
                            {"streams", FuzzStreams, &Script::default_instance()},
                            {"jobs", FuzzJobs, &Job::default_instance()}};
  const char* name = std::getenv("QUANTD_FUZZ");
  for (const Target& target : targets) {
    if (name != nullptr && target.name == name) Chosen() = target;
  }
  Require(Chosen().run != nullptr, "QUANTD_FUZZ must name a folder of tests/fuzz/seeds");
  server::TuneProcess(/*arenas=*/4);
  std::filesystem::create_directory(ScratchFolder());
  return std::atexit([] { std::filesystem::remove_all(ScratchFolder()); });
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Chosen().run({reinterpret_cast<const char*>(data), size});
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  if (Chosen().form == nullptr) return LLVMFuzzerMutate(data, size, max_size);
  const std::unique_ptr<google::protobuf::Message> message(Chosen().form->New());
  std::string text(reinterpret_cast<const char*>(data), size);
  if (!ParseText(text, *message)) message->Clear();
  Mutate(*message, seed);
  text.clear();
  google::protobuf::TextFormat::Printer printer;
  printer.SetSingleLineMode(true);
  printer.SetUseShortRepeatedPrimitives(true);
  if (!printer.PrintToString(*message, &text) || text.size() > max_size) return size;
  std::ranges::copy(text, data);
  return text.size();
}
// NOLINTEND(readability-identifier-naming)

}  // namespace quantd::fuzz
