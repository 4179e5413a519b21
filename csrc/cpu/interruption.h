// Lets Ctrl-C end a long call. The kernels report their progress, and now and then the thread that
// made the call asks the interpreter whether to go on.
#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <mutex>
#include <thread>

#include "denormals.h"

namespace kstgp::cpu {

// Runs any pending signal handlers, and throws what they raise. The bindings set it.
inline void (*check_signals)() = [] {};

// What the threads of one call share: the first exception, which stops them all.
class Interruption {
 public:
  // Unwinds a kernel whose call has already failed.
  struct Stopped {};

  void fail(std::exception_ptr error) {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (!failed_.exchange(true)) error_ = error;
  }

  void rethrow() const {
    if (failed_) std::rethrow_exception(error_);
  }

  // Throws if the call should end.
  void poll() {
    if (failed_) throw Stopped{};
    if (!is_due()) return;
    const DenormalMode callers_own(callers_mode_);  // A handler is ordinary Python code.
    check_signals();
    next_check_ = Clock::now() + kInterval;
  }

  // Keeps the calling thread listening while others finish a long call. After a short one it goes
  // straight to OpenMP's barrier, which is quicker.
  void listen_until(const std::atomic<int>& unfinished) {
    if (std::this_thread::get_id() != caller_ || Clock::now() < start_ + kInterval) return;
    while (unfinished) {
      poll();
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kInterval{100};

  bool is_due() const {
    return std::this_thread::get_id() == caller_ && Clock::now() >= next_check_;
  }

  const std::thread::id caller_ = std::this_thread::get_id();
  const unsigned callers_mode_ = DenormalMode::current();
  const Clock::time_point start_ = Clock::now();
  Clock::time_point next_check_ = start_ + kInterval;
  std::atomic<bool> failed_{false};
  std::mutex mutex_;
  std::exception_ptr error_;
};

}  // namespace kstgp::cpu
