// Waking a thread takes about as long as a small matrix product does, and a model makes hundreds of
// those for each token. So a helper that has finished a loop stays for a moment, and takes part in
// the next if one comes. Then it goes back to its pool, and an idle program runs nothing.
#include "npujax/_cpu/threads.h"

#include <chrono>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace npujax {
namespace {

constexpr std::chrono::microseconds kStay{50};

// While one lives, its thread treats subnormal numbers as zero.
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

// One call of `ForChunks`. It may outlive that call, but then has no chunk left to run `body` on.
class Loop {
 public:
  using Body = std::function<void(int64_t, int64_t)>;

  Loop(int64_t size, int64_t chunk, const Body& body)
      : size_(size), chunk_(chunk), chunks_(CeilDiv(size, chunk)), body_(&body) {}

  void TakeChunks() {
    const FlushSubnormals flush;
    for (int64_t i = taken_++; i < chunks_; i = taken_++) {
      try {
        (*body_)(i* chunk_, std::min(size_, (i + 1) * chunk_));
      } catch (...) {
        if (!has_failed_.exchange(true)) error_ = std::current_exception();
      }
      ++finished_;
    }
  }

  void Await() const {
    while (finished_ < chunks_) std::this_thread::yield();
    if (has_failed_) std::rethrow_exception(error_);
  }

 private:
  const int64_t size_, chunk_, chunks_;
  const Body* body_;
  std::atomic<int64_t> taken_{0}, finished_{0};
  std::atomic<bool> has_failed_{false};
  std::exception_ptr error_;
};

// Where helpers find the newest loop. One that is replaced there still has its caller.
class Board {
 public:
  // It is never destroyed, since a helper may still be looking as the process ends.
  static Board& OfProcess() {
    static Board& board = *new Board;
    return board;
  }

  void Post(std::shared_ptr<Loop> loop, int64_t wanted_helpers, const Threads& threads) {
    Lock();
    newest_.swap(loop);
    mutex_.unlock();
    ++posts_;
    for (int64_t helper = helpers_; helper < wanted_helpers; ++helper) {
      ++helpers_;
      // A helper is counted until this is released, even if its thread never starts.
      std::shared_ptr<Board> presence(this, [](Board* board) { --board->helpers_; });
      threads.start([this, presence = std::move(presence)]() mutable { Help(presence); });
    }
  }

 private:
  // It is held only to copy a pointer, which is no reason to sleep.
  void Lock() {
    while (!mutex_.try_lock()) std::this_thread::yield();
  }

  void Help(std::shared_ptr<Board>& presence) {
    uint64_t seen = TakeChunksOfNewest();
    while (AwaitsAnotherThan(seen)) seen = TakeChunksOfNewest();
    presence.reset();
    if (posts_ != seen) TakeChunksOfNewest();  // Its caller has counted on this helper.
  }

  // Returns the number of posts that there had been by then.
  uint64_t TakeChunksOfNewest() {
    const uint64_t seen = posts_;
    Lock();
    const std::shared_ptr<Loop> loop = newest_;
    mutex_.unlock();
    loop->TakeChunks();
    return seen;
  }

  bool AwaitsAnotherThan(uint64_t seen) const {
    const auto end = std::chrono::steady_clock::now() + kStay;
    while (posts_ == seen && std::chrono::steady_clock::now() < end) std::this_thread::yield();
    return posts_ != seen;
  }

  std::mutex mutex_;
  std::shared_ptr<Loop> newest_;
  std::atomic<uint64_t> posts_{0};
  std::atomic<int64_t> helpers_{0};
};

}  // namespace

void Threads::ForChunks(int64_t size, int64_t chunk, const Loop::Body& body) const {
  const auto loop = std::make_shared<Loop>(size, chunk, body);
  const int64_t helpers = std::min(count, CeilDiv(size, chunk)) - 1;
  if (helpers > 0) Board::OfProcess().Post(loop, helpers, *this);
  loop->TakeChunks();
  loop->Await();
}

}  // namespace npujax
