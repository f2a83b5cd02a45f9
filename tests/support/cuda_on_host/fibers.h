// A cooperative scheduler that runs hundreds of fibers on the calling thread. OS threads would
// spend nearly all their time in context switches. ThreadSanitizer is told that a switch between
// fibers does not synchronize them.
#pragma once

#include <dlfcn.h>
#include <ucontext.h>

#include <functional>
#include <memory>
#include <vector>

#if defined(__SANITIZE_THREAD__)
#include <sanitizer/tsan_interface.h>
#else
inline void* __tsan_get_current_fiber() { return nullptr; }
inline void* __tsan_create_fiber(unsigned) { return nullptr; }
inline void __tsan_acquire(void*) {}
inline void __tsan_release(void*) {}
inline void __tsan_destroy_fiber(void*) {}
inline void __tsan_switch_to_fiber(void*, unsigned) {}
constexpr unsigned __tsan_switch_to_fiber_no_sync = 1;
#endif

#define HOST_NO_SANITIZE __attribute__((no_sanitize("thread", "address"), noinline))

namespace host {

class FiberScheduler {
 public:
  // Runs body(0) to body(fiber_count - 1) concurrently, and returns when all have finished.
  HOST_NO_SANITIZE static void run(std::size_t fiber_count,
                                   const std::function<void(unsigned)>& body) {
    constexpr std::size_t kStackBytes = 1 << 18;
    const auto stacks = std::make_unique_for_overwrite<char[]>(fiber_count * kStackBytes);
    std::vector<Fiber> fibers(fiber_count + 1);  // The last entry is the caller's context.
    fibers_ = fibers.data(), body_ = &body;
    current_index_ = fiber_count_ = running_count_ = fiber_count;
    fibers_[fiber_count].tsan_fiber = __tsan_get_current_fiber();
    for (std::size_t index = 0; index < fiber_count; ++index) {
      init_fiber(fibers_[index], &stacks[index * kStackBytes], kStackBytes);
    }
    switch_to(0);
    __tsan_acquire(&running_count_);
    for (std::size_t index = 0; index < fiber_count; ++index) {
      __tsan_destroy_fiber(fibers_[index].tsan_fiber);
    }
  }

  // Switches to the next fiber. Most barriers are within a warp, so the scheduler makes eight
  // rounds through a warp before it continues with the next one.
  HOST_NO_SANITIZE static void yield() {
    std::size_t next_index = current_index_ + 1;
    if (next_index % 32 == 0 && ++round_count_ % 8) next_index -= 32;
    while (fibers_[next_index %= fiber_count_].is_finished) ++next_index;
    switch_to(next_index);
  }

  HOST_NO_SANITIZE static void*& get_local_storage() {
    return fibers_[current_index_].local_storage;
  }

 private:
  struct Fiber {
    ucontext_t context;
    void *tsan_fiber, *local_storage;
    bool is_finished;
  };

  HOST_NO_SANITIZE static void init_fiber(Fiber& fiber, char* stack, std::size_t stack_bytes) {
    getcontext(&fiber.context);
    fiber.context.uc_stack = {stack, 0, stack_bytes};
    makecontext(&fiber.context, run_current_fiber, 0);
    fiber.tsan_fiber = __tsan_create_fiber(0);
  }

  HOST_NO_SANITIZE static void run_current_fiber() {
    (*body_)(unsigned(current_index_));
    __tsan_release(&running_count_);
    fibers_[current_index_].is_finished = true;
    --running_count_ ? yield() : switch_to(fiber_count_);
  }

  HOST_NO_SANITIZE static void switch_to(std::size_t next_index) {
    ucontext_t* const previous_context = &fibers_[current_index_].context;
    __tsan_switch_to_fiber(fibers_[current_index_ = next_index].tsan_fiber,
                           __tsan_switch_to_fiber_no_sync);
    libc_swapcontext_(previous_context, &fibers_[next_index].context);
  }

  // AddressSanitizer's interceptor would clear the shadow memory of a whole stack at each switch.
  static inline const auto libc_swapcontext_ =
      reinterpret_cast<decltype(&swapcontext)>(dlsym(dlopen("libc.so.6", RTLD_NOW), "swapcontext"));
  static inline Fiber* fibers_;
  static inline const std::function<void(unsigned)>* body_;
  static inline std::size_t current_index_, fiber_count_, running_count_, round_count_;
};

}  // namespace host
