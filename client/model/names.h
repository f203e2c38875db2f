// Names by the hundred thousand, as a large mixture of experts has them.
#pragma once

#include <deque>
#include <string>

#include "absl/container/btree_set.h"
#include "absl/strings/string_view.h"

namespace quantd {

// Of names that something else keeps. It takes a sixth of the memory of a set of strings.
using NameSet = absl::btree_set<absl::string_view>;

// Keeps names back to back. They stay in place until it is destroyed, also if it is moved.
class NameStore {
 public:
  NameStore() = default;
  NameStore(NameStore&&) noexcept = default;
  NameStore& operator=(NameStore&&) noexcept = default;

  absl::string_view Keep(absl::string_view name) {
    if (blocks_.empty() || blocks_.back().size() + name.size() > blocks_.back().capacity())
      blocks_.emplace_back().reserve(std::max(kBlockBytes, name.size()));
    std::string& block = blocks_.back().append(name.data(), name.size());
    return absl::string_view(block).substr(block.size() - name.size());
  }

  void KeepIn(NameSet& set, absl::string_view name) {
    if (!set.contains(name)) set.insert(Keep(name));
  }

 private:
  static constexpr size_t kBlockBytes = 16'384;

  std::deque<std::string> blocks_;
};

}  // namespace quantd
