// Users' text and figures, made fit for messages.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace quantd {

bool IsUtf8(absl::string_view text);

// `text` with control characters and broken UTF-8 written as \xNN.
std::string Printable(absl::string_view text);

// At most `limit` bytes of `text`, cut between characters, then "..." if cut.
std::string Abridge(absl::string_view text, size_t limit);

// `text`, abridged and printable, in double quotes.
std::string Quote(absl::string_view text);

// `layer "name"`, which starts every message about a layer.
std::string LayerLabel(absl::string_view name);

// The first few of `items`, and how many more there are.
std::string Listed(const std::vector<std::string>& items, const char* separator = ", ");

// "1 layer", "2 layers".
std::string Counted(int64_t count, const char* one, const char* many = nullptr);

// "1.5 MiB".
std::string ByteString(int64_t bytes);

}  // namespace quantd
