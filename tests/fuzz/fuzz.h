// What the fuzzers' targets share. A target aborts when the product breaks a promise.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "google/protobuf/message.h"
#include "quantd/tensor.h"

namespace quantd::fuzz {

void Require(bool holds, absl::string_view promise);

// Bad input may be refused, but only in text that can be shown, and never as our own fault.
// Returns whether it was accepted.
bool Accepted(const absl::Status& status);
template <class T>
bool Accepted(const absl::StatusOr<T>& result) {
  return Accepted(result.status());
}

// The path of `name` in a folder that goes when the process ends.
std::string Scratch(const std::string& name);
std::string WriteScratch(const std::string& name, absl::string_view content);

// Tensors larger than this are cut off.
inline constexpr int64_t kMaxDataBytes = 300 << 10;
// `values` over and over: in the type if it is one that is quantized, else as their bits.
std::string Filling(DType dtype, int64_t bytes, std::span<const float> values);

// Reads protobuf's text format. False too for what could not have come over the wire.
bool ParseText(const std::string& text, google::protobuf::Message& message);
// Changes, adds or removes one field, at any depth.
void Mutate(google::protobuf::Message& message, uint32_t seed);

void FuzzRecipe(const std::string& input);
void FuzzUnits(const std::string& input);
void FuzzSafetensors(const std::string& input);
void FuzzGguf(const std::string& input);
void FuzzIndex(const std::string& input);
void FuzzConfig(const std::string& input);
void FuzzNet(const std::string& input);
void FuzzTenants(const std::string& input);
void FuzzText(const std::string& input);
void FuzzStreams(const std::string& input);
void FuzzJobs(const std::string& input);

}  // namespace quantd::fuzz
