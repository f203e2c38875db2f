// The static C++ runtime calls two functions that only the newest glibc has. These
// stand in for them, so that quantd-kernel-check starts with glibc 2.34.
#include <unistd.h>

#include <cstdint>
#include <cstdlib>

// NOLINTBEGIN(readability-identifier-naming): the linker's --wrap needs these names.
extern "C" uint32_t __wrap_arc4random() {
  uint32_t value = 0;
  if (getentropy(&value, sizeof value) != 0) std::abort();
  return value;
}

// Only unwinding asks. The program catches nothing, so an exception ends it anyway.
extern "C" int __wrap__dl_find_object(void* /*address*/, void* /*result*/) { return -1; }
// NOLINTEND(readability-identifier-naming)
