// A parallel loop whose results do not depend on how many threads run it.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>

namespace npujax {

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// How many items of `cost` values each make a chunk that is worth handing to another thread.
constexpr int64_t ItemsPerChunk(int64_t cost) { return CeilDiv(1 << 16, cost); }

struct Threads {
  int64_t count;                                     // At least 1.
  std::function<void(std::function<void()>)> start;  // Runs a task on another thread.

  // Calls `body(begin, end)` for each `chunk` items of [0, size), and returns when all are done.
  // In `body` subnormal numbers are zero, as they are in XLA's own code.
  //
  // The caller takes chunks too, and waits only for those that a helper is already running. So it
  // cannot deadlock on a pool that is too busy to start the helpers: a late one finds nothing left.
  void ForChunks(int64_t size, int64_t chunk,
                 const std::function<void(int64_t, int64_t)>& body) const;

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
