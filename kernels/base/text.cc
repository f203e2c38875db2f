#include "kernels/base/text.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace quantd {
namespace {

bool IsContinuation(char c) { return (static_cast<uint8_t>(c) & 0xC0) == 0x80; }

struct Character {
  size_t length = 0;  // 0 if the bytes are not well-formed.
  uint32_t point = 0;
};

Character FirstCharacter(absl::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return {1, lead};
  const size_t length = lead >= 0xF0 ? 4 : lead >= 0xE0 ? 3 : 2;
  if (lead < 0xC0 || lead > 0xF4 || text.size() < length) return {};
  uint32_t point = lead & (0x7FU >> length);
  for (size_t i = 1; i < length; ++i) {
    if (!IsContinuation(text[i])) return {};
    point = point << 6 | (static_cast<uint8_t>(text[i]) & 0x3FU);
  }
  constexpr uint32_t kShortest[] = {0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = point >= 0xD800 && point < 0xE000;
  if (point < kShortest[length] || point > 0x10FFFF || surrogate) return {};
  return {length, point};
}

}  // namespace

bool IsUtf8(absl::string_view text) {
  while (!text.empty()) {
    const size_t length = FirstCharacter(text).length;
    if (length == 0) return false;
    text.remove_prefix(length);
  }
  return true;
}

std::string Printable(absl::string_view text) {
  std::string out;
  while (!text.empty()) {
    auto [length, point] = FirstCharacter(text);
    // These reorder the text around them, or break its line.
    if (point == 0x061C || point == 0x200E || point == 0x200F ||
        (point >= 0x2028 && point <= 0x202E) || (point >= 0x2066 && point <= 0x2069)) {
      absl::StrAppendFormat(&out, "\\u%04x", point);
    } else if (point < 0x20 || (point >= 0x7F && point < 0xA0)) {
      absl::StrAppendFormat(&out, "\\x%02x", static_cast<uint8_t>(text[0]));
      length = 1;
    } else {
      out.append(text.data(), length);
    }
    text.remove_prefix(length);
  }
  return out;
}

std::string Abridge(absl::string_view text, size_t limit) {
  if (text.size() <= limit) return std::string(text);
  while (limit > 0 && IsContinuation(text[limit])) --limit;
  return absl::StrCat(text.substr(0, limit), "...");
}

std::string Quote(absl::string_view text) {
  return absl::StrCat("\"", Printable(Abridge(text, 200)), "\"");
}

std::string LayerLabel(absl::string_view name) { return "layer " + Quote(name); }

std::string Listed(const std::vector<std::string>& items, const char* separator) {
  const auto shown = std::min<ptrdiff_t>(std::ssize(items), 20);
  std::string text = absl::StrJoin(items.begin(), items.begin() + shown, separator);
  if (shown < std::ssize(items))
    absl::StrAppend(&text, separator, "and ", std::ssize(items) - shown, " more");
  return text;
}

std::string Counted(int64_t count, const char* one, const char* many) {
  return absl::StrCat(count, " ",
                      count == 1        ? one
                      : many != nullptr ? many
                                        : absl::StrCat(one, "s"));
}

std::string ByteString(int64_t bytes) {
  if (bytes < 1024) return absl::StrCat(bytes, " B");
  auto size = static_cast<double>(bytes) / 1024;
  for (const char* unit : {"KiB", "MiB", "GiB"}) {
    if (size < 1024) return absl::StrFormat("%.1f %s", size, unit);
    size /= 1024;
  }
  return absl::StrFormat("%.1f TiB", size);
}

}  // namespace quantd
