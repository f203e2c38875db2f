// JSON as people and other programs write it, and its mapping to messages.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "google/protobuf/message.h"

namespace quantd::formats {

struct JsonLimits {
  int64_t bytes = int64_t{100} << 20;
  // Each takes tens of bytes once parsed, however short its text.
  int64_t values = int64_t{1} << 22;
};

// InvalidArgument for bad syntax (with the line), a repeated key, deep nesting, or size.
absl::StatusOr<nlohmann::json> ParseJson(const std::string& text, bool comments,
                                         JsonLimits limits = {});
// Allows comments, and names the file in errors.
absl::StatusOr<nlohmann::json> ReadJsonFile(const std::string& path, JsonLimits limits = {});

// On one line. Bytes that are not UTF-8 become U+FFFD.
inline std::string JsonText(const nlohmann::json& json) {
  return json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

// Follows protobuf's JSON mapping, but takes names in any case and enum values
// without their prefix.
absl::Status ToMessage(const nlohmann::json& json, google::protobuf::Message& message);
// Follows it too, but writes 64-bit integers as numbers.
nlohmann::ordered_json FromMessage(const google::protobuf::Message& message, bool defaults);

// Whether the two differ only in case, hyphens and underscores.
bool SameName(const std::string& a, const std::string& b);
// "did you mean ...?" if one of `choices` is near, else a list of them.
std::string Suggest(const std::string& given, const std::vector<std::string>& choices);

}  // namespace quantd::formats
