// A parallel loop for jobs of some tens of microseconds. A decode step is over a hundred of them
// in a row, and waking a sleeping thread takes as long as one, so workers spin between jobs.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace tidar {

class ThreadPool {
 public:
  using Task = std::function<void(int64_t)>;

  // The workers run until the process ends, so a pool is never destroyed.
  explicit ThreadPool(int threads) : shares_(threads) {
    for (int i = 1; i < threads; ++i) std::thread([this, i] { Work(i); }).detach();
  }

  int64_t threads() const { return shares_.size(); }

  // Calls task(0) ... task(count - 1). The caller works too, and never waits for a worker to wake.
  // `cost` is a rough count of multiply-adds. A cheap job runs on the calling thread alone.
  void ForEach(int64_t count, int64_t cost, const Task& task) {
    std::unique_lock<std::mutex> turn(one_job_, std::defer_lock);
    if (cost < kWorthSharing || !turn.try_lock()) {
      for (int64_t i = 0; i < count; ++i) task(i);
      return;
    }
    task_ = &task;
    unfinished_ = count;
    for (int64_t i = 0; i < threads(); ++i) {
      shares_[i].end = count * (i + 1) / threads();
      shares_[i].left = shares_[i].end - count * i / threads();
    }
    ++jobs_;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    Drain(0);
    while (unfinished_ > 0) std::this_thread::yield();
  }

 private:
  static constexpr int64_t kWorthSharing = 1 << 17;
  static constexpr std::chrono::microseconds kSpin{500};

  // Each thread starts on a run of neighbouring tasks, so that it reads memory in one stream.
  struct alignas(128) Share {
    std::atomic<int64_t> left{0};
    int64_t end = 0;
  };

  // A job cannot end while a claimed task is unfinished, so `task_` and `end` are safe to read
  // after the claim.
  void Drain(size_t thread) {
    int64_t finished = 0;
    for (size_t i = 0; i < shares_.size(); ++i) {
      Share& share = shares_[(thread + i) % shares_.size()];
      for (int64_t left; (left = share.left.fetch_sub(1)) > 0; ++finished) {
        (*task_)(share.end - left);
      }
    }
    unfinished_ -= finished;
  }

  void Work(size_t thread) {
    for (uint64_t seen = 0;; Drain(thread)) {
      const auto stop_spinning = std::chrono::steady_clock::now() + kSpin;
      while (jobs_ == seen && std::chrono::steady_clock::now() < stop_spinning) {
        std::this_thread::yield();
      }
      if (jobs_ == seen) {
        std::unique_lock<std::mutex> lock(sleep_);
        ++sleepers_;
        wake_.wait(lock, [&] { return jobs_ != seen; });
        --sleepers_;
      }
      seen = jobs_;
    }
  }

  std::vector<Share> shares_;
  const Task* task_ = nullptr;
  std::atomic<int64_t> unfinished_{0};
  std::atomic<uint64_t> jobs_{0};
  std::atomic<int> sleepers_{0};
  std::mutex one_job_, sleep_;
  std::condition_variable wake_;
};

}  // namespace tidar
