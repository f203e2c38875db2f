#pragma once

#include <ucontext.h>

#include <cstddef>
#include <functional>
#include <memory>

namespace quantd::server {

// A function on a stack of its own, which can leave it and be entered again from any thread.
class Stack {
 public:
  // Null if there is no memory. Only the pages that are touched take any.
  static std::unique_ptr<Stack> Create(std::function<void()> body);
  ~Stack();

  // Runs the body until it leaves or ends.
  void Enter();
  // For the body: returns from `Enter`, and itself returns with the next one.
  void Leave();
  bool has_ended() const { return has_ended_; }

 private:
  Stack(std::byte* memory, std::function<void()> body);
  static void Main(unsigned high, unsigned low);

  std::byte* const memory_;
  const std::function<void()> body_;
  ucontext_t inside_{};
  ucontext_t outside_{};
  bool has_ended_ = false;

  // What the sanitizers need, to follow a switch.
  [[maybe_unused]] const void* outer_bottom_ = nullptr;
  [[maybe_unused]] size_t outer_bytes_ = 0;
  [[maybe_unused]] void* inner_fiber_ = nullptr;
  [[maybe_unused]] void* outer_fiber_ = nullptr;
};

}  // namespace quantd::server
