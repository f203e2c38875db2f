#include "server/tokens.h"

#include <openssl/sha.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/limits.h"
#include "proto/transport/security.h"

namespace quantd::server {
namespace {

constexpr size_t kMaxTenantBytes = 128;
constexpr const char* kForm = R"(write {"tenants": [{"name": "NAME", "tokens": ["TOKEN"]}]})";

std::string Digest(absl::string_view text) {
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(),
         reinterpret_cast<unsigned char*>(digest.data()));
  return digest;
}

absl::StatusOr<nlohmann::json> ParseSecretJson(const std::string& text) {
  if (text.find('\0') != std::string::npos) return Invalid("it is not UTF-8; save it as that");
  using Event = nlohmann::json::parse_event_t;
  std::vector<std::set<std::string>> keys;  // Of each object that is open.
  bool repeats = false;
  const auto watch = [&](int /*depth*/, Event event, const nlohmann::json& parsed) {
    if (event == Event::object_start) keys.emplace_back();
    if (event == Event::object_end) keys.pop_back();
    if (event == Event::key) repeats |= !keys.back().insert(parsed.get<std::string>()).second;
    return true;
  };
  try {
    auto json =
        nlohmann::json::parse(text, watch, /*allow_exceptions=*/true, /*ignore_comments=*/true);
    if (repeats) return Invalid("an object has a field twice; join the two");
    return json;
  } catch (const nlohmann::json::parse_error& error) {
    // The library's message quotes the text.
    const auto before = absl::string_view(text).substr(0, error.byte - 1);
    return Invalid("line %d is not JSON; %s", 1 + std::ranges::count(before, '\n'), kForm);
  } catch (const nlohmann::json::exception&) {
    return Invalid("it holds a number that is out of range; correct it");
  }
}

// Names in the file are not quoted either, in case a token is where one should be.
absl::StatusOr<Tenant> ParseTenant(const nlohmann::json& json) {
  if (!json.contains("name") || !json["name"].is_string() || !json.contains("tokens") ||
      !json["tokens"].is_array()) {
    return Invalid("it needs a name and a list of tokens; %s", kForm);
  }
  Tenant tenant{json["name"].get<std::string>()};
  const auto plain = [](char c) { return absl::ascii_isalnum(c) || absl::StrContains("._-@", c); };
  if (tenant.name.empty() || tenant.name.size() > kMaxTenantBytes ||
      !std::ranges::all_of(tenant.name, plain)) {
    return Invalid("its name must be up to %d letters, digits and any of ._-@", kMaxTenantBytes);
  }
  size_t known = 2;
  for (const auto& [field, quota] : {std::pair{"max_sessions", &tenant.max_sessions},
                                     {"max_statistics_bytes", &tenant.max_statistics_bytes},
                                     {"max_calls", &tenant.max_calls}}) {
    if (!json.contains(field)) continue;
    if (!json[field].is_number_unsigned() || json[field].get<int64_t>() < 0)
      return Invalid("%s must be a whole number, 0 or more; leave it out for no limit", field);
    *quota = json[field].get<int64_t>();
    ++known;
  }
  if (known == json.size()) return tenant;
  return Invalid(
      "it has a field other than name, tokens, max_sessions, max_statistics_bytes and max_calls");
}

absl::StatusOr<std::map<std::string, Tenant>> ParseTokens(const std::string& text) {
  ASSIGN_OR_RETURN(const nlohmann::json json, ParseSecretJson(text));
  if (json.size() != 1 || !json.contains("tenants") || !json["tenants"].is_array())
    return Invalid("it must hold just a list of tenants; %s", kForm);
  std::map<std::string, Tenant> tenants;
  std::set<std::string> names;
  for (const nlohmann::json& entry : json["tenants"]) {
    const std::string label = absl::StrCat("tenant ", names.size() + 1);
    ASSIGN_OR_RETURN(const Tenant tenant, Within(label, ParseTenant(entry)));
    if (!names.insert(tenant.name).second)
      return Invalid("%s has an earlier one's name; list all its tokens in one place", label);
    for (const nlohmann::json& given : entry["tokens"]) {
      const std::string token = given.is_string() ? given.get<std::string>() : "";
      RETURN_IF_ERROR(Within(label, wire::CheckToken(token)));
      if (!tenants.emplace(Digest(token), tenant).second)
        return Invalid("%s has a token that is listed before; give each its own", label);
    }
  }
  return tenants;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Tokens>> Tokens::Open(const std::string& path) {
  std::unique_ptr<Tokens> tokens(new Tokens(path));
  if (path.empty()) tokens->tenants_[""] = {};
  RETURN_IF_ERROR(tokens->Reload().status());
  return tokens;
}

absl::StatusOr<bool> Tokens::Reload() {
  if (path_.empty()) return false;
  ASSIGN_OR_RETURN(const std::string text, wire::ReadSecret("tenants file", path_));
  const std::string digest = Digest(text);
  if (digest == file_digest_) return false;
  ASSIGN_OR_RETURN(auto tenants, Within("the tenants file " + Quote(path_), ParseTokens(text)));
  file_digest_ = digest;
  const std::lock_guard lock(mutex_);
  tenants_ = std::move(tenants);
  return true;
}

absl::StatusOr<Tenant> Tokens::Enter(absl::string_view authorization, bool limited) {
  constexpr absl::string_view kScheme = "Bearer ";
  if (!path_.empty() && !absl::StartsWithIgnoreCase(authorization, kScheme)) {
    return absl::UnauthenticatedError(
        "this server needs a bearer token; set QUANTD_TOKEN, or name a file that holds one");
  }
  const std::string digest =
      path_.empty() ? "" : Digest(absl::StripAsciiWhitespace(authorization.substr(kScheme.size())));
  const std::lock_guard lock(mutex_);
  const auto found = tenants_.find(digest);
  if (found == tenants_.end())
    return absl::UnauthenticatedError("the token is not known; ask the service's operator for one");
  const Tenant& tenant = found->second;
  const int64_t quota = tenant.max_calls.value_or(wire::kMaxCalls);
  if (calls_[tenant.name] >= (limited ? quota : std::max(quota, wire::kMaxCalls))) {
    return Error(absl::StatusCode::kUnavailable,
                 "tenant %s has the %d calls that its quota allows at once; try again",
                 Quote(tenant.name), quota);
  }
  ++calls_[tenant.name];
  return tenant;
}

void Tokens::Leave(const Tenant& tenant) {
  const std::lock_guard lock(mutex_);
  if (--calls_[tenant.name] == 0) calls_.erase(tenant.name);
}

}  // namespace quantd::server
