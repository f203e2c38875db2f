// What every backend must pass. Instantiate BackendTest with its subjects.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <memory>
#include <string>

#include "kernels/backend.h"

namespace quantd::testing {

struct Subject {
  std::string name;
  std::function<std::unique_ptr<kernels::Backend>()> make;
  uint32_t cycles;  // Of conformance cases.
};

inline void PrintTo(const Subject& subject, std::ostream* out) { *out << subject.name; }

class BackendTest : public ::testing::TestWithParam<Subject> {
 protected:
  const std::unique_ptr<kernels::Backend> backend_ = GetParam().make();
};

}  // namespace quantd::testing
