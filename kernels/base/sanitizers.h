// For code that tells a sanitizer of what it cannot see. Each macro keeps its argument only in a
// build with that sanitizer. A file that such a build leaves uninstrumented gets QUANTD_TSAN.
#pragma once

#include "absl/base/config.h"

#ifdef ABSL_HAVE_ADDRESS_SANITIZER
#include <sanitizer/asan_interface.h>
#define QUANTD_WITH_ASAN(...) __VA_ARGS__
#else
#define QUANTD_WITH_ASAN(...)
#endif

#if defined(ABSL_HAVE_THREAD_SANITIZER) || defined(QUANTD_TSAN)
#include <sanitizer/tsan_interface.h>
#define QUANTD_WITH_TSAN(...) __VA_ARGS__
#else
#define QUANTD_WITH_TSAN(...)
#endif
