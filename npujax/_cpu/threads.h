// A parallel loop whose results do not depend on how many threads run it.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <thread>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace npujax {

// While one lives, its thread treats subnormal numbers as zero, as XLA's own code does.
class FlushSubnormals {
 public:
  FlushSubnormals() : before_(Mode()) { SetMode(before_ | kFlush); }
  ~FlushSubnormals() { SetMode(before_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlush = 0x8040;  // MXCSR's flush-to-zero and denormals-are-zero.
  static uint64_t Mode() { return _mm_getcsr(); }
  static void SetMode(uint64_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlush = 1 << 24;  // FPCR's flush-to-zero.
  static uint64_t Mode() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void SetMode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#error "The kernels need x86-64 or AArch64."
#endif
  uint64_t before_;
};

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// How many items of `cost` values each make a chunk that is worth handing to another thread.
constexpr int64_t ItemsPerChunk(int64_t cost) { return CeilDiv(1 << 16, cost); }

struct Threads {
  int64_t count;                                     // At least 1.
  std::function<void(std::function<void()>)> start;  // Runs a task on another thread.

  // Calls `body(begin, end)` for each `chunk` items of [0, size), and returns when all are done.
  //
  // The caller takes chunks too, and waits only for those that a helper is already running. So it
  // cannot deadlock on a pool that is too busy to start the helpers: a late one finds nothing left.
  void ForChunks(int64_t size, int64_t chunk,
                 const std::function<void(int64_t, int64_t)>& body) const {
    struct Progress {
      std::atomic<int64_t> taken{0}, finished{0};
      std::atomic<bool> failed{false};
      std::exception_ptr error;
    };
    const int64_t chunks = CeilDiv(size, chunk);
    const auto progress = std::make_shared<Progress>();
    const auto work = [=, &body] {
      const FlushSubnormals flush;
      for (int64_t i = progress->taken++; i < chunks; i = progress->taken++) {
        try {
          body(i * chunk, std::min(size, (i + 1) * chunk));
        } catch (...) {
          if (!progress->failed.exchange(true)) progress->error = std::current_exception();
        }
        ++progress->finished;
      }
    };
    for (int64_t helper = 1; helper < std::min(count, chunks); ++helper) start(work);
    work();
    while (progress->finished < chunks) std::this_thread::yield();
    if (progress->failed) std::rethrow_exception(progress->error);
  }

  // Calls `body(scratch, task)` for each task of [0, size). A thread's tasks share one `scratch`,
  // which it gets from `make_scratch()`.
  template <class MakeScratch, class Body>
  void ForTasks(int64_t size, MakeScratch make_scratch, Body body) const {
    std::atomic<int64_t> taken{0};
    ForChunks(std::min(count, size), 1, [&](int64_t, int64_t) {
      if (taken >= size) return;
      auto scratch = make_scratch();
      for (int64_t task = taken++; task < size; task = taken++) body(scratch, task);
    });
  }
};

}  // namespace npujax
