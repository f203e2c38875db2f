#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

namespace quantd::server {

// One T for each key, which lasts while any call uses it. Thread-safe; it must outlive those calls.
template <class T>
class SharedByKey {
 public:
  std::shared_ptr<T> Get(const std::string& key) {
    const std::lock_guard lock(mutex_);
    const auto place = items_.try_emplace(key).first;
    ++place->second.users;
    return {&place->second.item, [this, place](T* /*item*/) { Release(place); }};
  }

 private:
  struct Shared {
    T item;
    int users = 0;
  };
  using Items = std::map<std::string, Shared>;

  void Release(typename Items::iterator place) {
    const std::lock_guard lock(mutex_);
    if (--place->second.users == 0) items_.erase(place);
  }

  std::mutex mutex_;
  Items items_;
};

}  // namespace quantd::server
