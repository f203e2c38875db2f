#include "client/model/formats/compressed_tensors/targets.h"

#include <re2/re2.h>

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"

namespace quantd::formats {
namespace {

// For Python's `re`, which has no use for RE2::QuoteMeta's escapes of bytes.
std::string Escaped(const std::string& name) {
  static const LazyRE2 kSpecial = {R"([\\.^$*+?()[\]{}|])", RE2::Latin1};
  std::string escaped = name;
  RE2::GlobalReplace(&escaped, *kSpecial, R"(\\\0)");
  return absl::StrReplaceAll(escaped, {{"#", R"(\d+)"}});
}

class Entries {
 public:
  Entries(const Architecture& architecture, const NameSet& others) : architecture_(architecture) {
    const auto add = [&](NameSet& set, const std::string& name) {
      store_.KeepIn(set, name);
      store_.KeepIn(set, PatternOf(name));
    };
    for (const absl::string_view each : others) {
      const std::string other(each);
      std::vector<std::string> names = architecture.LoaderNames(other);
      for (const std::string& name : names) add(taken_, name);
      names.push_back(other);
      for (const std::string& name : names) {
        for (size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', dot + 1))
          add(endings_, name.substr(dot + 1));
      }
      if (std::string tower = architecture.TowerOf(other); !tower.empty())
        mixed_towers_.insert(tower);
    }
  }

  // Its name must outlive this.
  void AddLayer(absl::string_view own_name) {
    const std::string layer(own_name);
    const std::string experts = ExpertsOf(layer);
    if (experts.empty()) exact_.insert(own_name);
    // Loaders look up a layer's experts by names of their own.
    if (!experts.empty()) AddPattern("", experts, R"(\..*)");
    // The modules of a tower vary with its type, and vLLM fuses some.
    if (const std::string tower = architecture_.TowerOf(layer);
        !tower.empty() && !mixed_towers_.contains(tower) && whole_towers_ && !IsInOther(tower)) {
      return AddPattern(R"((.*\.)?)", tower, R"((\..*)?$)");
    }
    for (const std::string& name : architecture_.LoaderNames(layer)) {
      if (experts.empty()) AddLoaderName(name);
      if (!ExpertsOf(name).empty()) AddPattern(PrefixFor(name), ExpertsOf(name), R"(\..*)");
    }
  }

  void AddLoaderName(const std::string& name) {
    if (!taken_.contains(name)) AddPattern(PrefixFor(name), name, "$");
  }

  void set_whole_towers() { whole_towers_ = true; }

  std::vector<std::string> List() const {
    std::vector<std::string> entries(exact_.begin(), exact_.end());
    for (const auto& [ends, numbers] : patterns_) {
      const std::string choice = absl::StrJoin(numbers, "|");
      entries.push_back(absl::StrCat(
          "re:", ends.first, numbers.size() > 1 ? "(" + choice + ")" : choice, ends.second));
    }
    return entries;
  }

 private:
  // Whether some other layer is in a module of that name too.
  bool IsInOther(const std::string& module) const {
    const auto next = endings_.lower_bound(module + ".");
    return next != endings_.end() && absl::StartsWith(*next, module + ".");
  }

  // A loader may put anything before the name, unless another layer's name ends so.
  std::string PrefixFor(const std::string& name) const {
    if (!endings_.contains(name)) return R"((.*\.)?)";
    std::string bases;
    for (const std::string& base : architecture_.base_prefixes())
      absl::StrAppend(&bases, "(", Escaped(base), R"(\.)?)");
    return bases;
  }

  void AddPattern(const std::string& prefix, const std::string& name, const char* suffix) {
    static const LazyRE2 kFirstNumber = {R"((?s)(|.*?\.)(\d+)(|\..*))", RE2::Latin1};
    std::string before = name, number, after;
    RE2::FullMatch(name, *kFirstNumber, &before, &number, &after);
    store_.KeepIn(patterns_[{prefix + Escaped(before), Escaped(after) + suffix}], number);
  }

  const Architecture& architecture_;
  NameStore store_;
  NameSet taken_;    // The loader's names for the other layers,
  NameSet endings_;  // and what follows each dot in any of their names.
  std::set<std::string> mixed_towers_;
  bool whole_towers_ = false;
  NameSet exact_;
  std::map<std::pair<std::string, std::string>, NameSet>
      patterns_;  // The numbers between two ends.
};

}  // namespace

std::vector<std::string> TargetsFor(const Architecture& architecture, const NameSet& layers,
                                    const NameSet& others) {
  Entries entries(architecture, others);
  for (const absl::string_view layer : layers) entries.AddLayer(layer);
  return entries.List();
}

std::vector<std::string> IgnoreListFor(const Architecture& architecture, const NameSet& layers,
                                       const NameSet& quantized) {
  Entries entries(architecture, quantized);
  entries.set_whole_towers();
  for (const absl::string_view layer : layers) entries.AddLayer(layer);
  for (const std::string& pattern : architecture.optional_layers()) entries.AddLoaderName(pattern);
  return entries.List();
}

}  // namespace quantd::formats
