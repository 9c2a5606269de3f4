// Checks every access that a kernel makes to memory.
//
// Kernels are compiled with -fsanitize=thread for the call that it puts before each load and store, and with
// -fsanitize=alignment,bounds. The sanitizers' own libraries are not linked: the hooks below take their place.
#pragma once
#include <dlfcn.h>

#include "machine.h"

// The place in the kernel that called the runtime.
#define CALLER __builtin_return_address(0)

namespace emulator {

enum Use { READ, WRITE, PREFETCH };

[[noreturn]] __attribute__((cold)) inline void refuse(const char* problem, Use use, const void* address, size_t bytes,
                                                      const void* code) {
  Machine& machine = *running.machine;
  const char* verb = use == READ ? "read" : use == WRITE ? "write" : "prefetch";
  long long in_shared = running.block->shared.offset(address);
  if (std::llabs(in_shared) < (long long)running.block->shared.bytes / 2)
    machine.fail(code, "%s: %s of %zu bytes at %lld in shared memory of %zu bytes", problem, verb, bytes, in_shared,
                 running.shared_bytes);
  if (!machine.memory.is_near(address))
    machine.fail(code, "%s: %s of %zu bytes at address %p", problem, verb, bytes, address);
  GlobalMemory::Place place = machine.memory.place(address);
  machine.fail(code, "%s: %s of %zu bytes at %lld in allocation %zu of %zu bytes", problem, verb, bytes, place.offset,
               place.allocation, place.bytes);
}

inline bool is_shared(const void* address, size_t bytes) {
  size_t offset = uintptr_t(address) - uintptr_t(running.shared);
  return offset < running.shared_bytes && offset + bytes <= running.shared_bytes;
}

// Before its wait a thread may read only what no overlapping kernel writes. Reads are not recorded, so it may write
// nothing at all.
inline void check_ahead(Use use, const void* address, size_t bytes, const void* code) {
  Machine& machine = *running.machine;
  bool clash = use == WRITE;
  for (size_t at = 0; at < bytes; at += 4) {
    u32 writer = machine.memory.writer(static_cast<const u8*>(address) + at);
    clash |= writer >= machine.oldest_running_launch && writer != machine.launch_number;
  }
  if (clash) refuse("race with an earlier kernel, before wait_for_earlier_kernels", use, address, bytes, code);
}

__attribute__((always_inline)) inline void check_global(Use use, const void* address, size_t bytes, const void* code) {
  Machine& machine = *running.machine;
  if (!machine.memory.holds(address, bytes)) refuse("out of bounds", use, address, bytes, code);
  if (use != PREFETCH && running.thread->ahead) check_ahead(use, address, bytes, code);
  if (use == WRITE)
    for (size_t at = 0; at < bytes; at += 4)
      machine.memory.writer(static_cast<const u8*>(address) + at) = machine.launch_number;
}

inline void check_aligned(Use use, const void* address, size_t bytes, const void* code) {
  if (uintptr_t(address) % bytes) refuse("misaligned", use, address, bytes, code);
}

// A table of constants lies in the kernel's own library.
__attribute__((noinline)) inline bool is_constant(const void* address, const void* code) {
  Dl_info data, kernel;
  return dladdr(address, &data) && dladdr(code, &kernel) && data.dli_fbase == kernel.dli_fbase;
}

// An access through a generic pointer.
__attribute__((always_inline)) inline void check(Use use, const void* address, size_t bytes, const void* code) {
  if (is_shared(address, bytes) || uintptr_t(address) - uintptr_t(running.thread->stack) < STACK_BYTES) return;
  if (!running.machine->memory.is_near(address) && use == READ && is_constant(address, code)) return;
  check_global(use, address, bytes, code);
}

#define HOOKS(prefix, bytes)                                                              \
  EXPORT void prefix##read##bytes(void* address) { check(READ, address, bytes, CALLER); } \
  EXPORT void prefix##write##bytes(void* address) { check(WRITE, address, bytes, CALLER); }
#define HOOKS_OF_EVERY_SIZE(prefix) \
  HOOKS(prefix, 1) HOOKS(prefix, 2) HOOKS(prefix, 4) HOOKS(prefix, 8) HOOKS(prefix, 16)
HOOKS_OF_EVERY_SIZE(__tsan_)
HOOKS_OF_EVERY_SIZE(__tsan_unaligned_)

EXPORT void __tsan_read_range(void* address, size_t bytes) { check(READ, address, bytes, CALLER); }
EXPORT void __tsan_write_range(void* address, size_t bytes) { check(WRITE, address, bytes, CALLER); }
EXPORT void __tsan_init() {}
EXPORT void __tsan_func_entry(void*) {}
EXPORT void __tsan_func_exit() {}

// Clang copies and clears structs through these.
EXPORT void* __tsan_memmove(void* to, const void* from, size_t bytes) {
  check(READ, from, bytes, CALLER);
  check(WRITE, to, bytes, CALLER);
  return std::memmove(to, from, bytes);
}
EXPORT void* __tsan_memcpy(void* to, const void* from, size_t bytes) { return __tsan_memmove(to, from, bytes); }
EXPORT void* __tsan_memset(void* to, int value, size_t bytes) {
  check(WRITE, to, bytes, CALLER);
  return std::memset(to, value, bytes);
}

// The sanitizers' TypeMismatchData.
struct Misalignment {
  const char* file;
  u32 line, column;
  const void* type;
  u8 log_alignment, kind;
};

EXPORT void __ubsan_handle_type_mismatch_v1(const Misalignment* access, void* address) {
  constexpr u8 STORE = 1;
  refuse("misaligned", access->kind == STORE ? WRITE : READ, address, size_t(1) << access->log_alignment, CALLER);
}

EXPORT void __ubsan_handle_out_of_bounds(void*, uintptr_t index) {
  running.machine->fail(CALLER, "out of bounds: index %d of an array", int(index));
}

}  // namespace emulator
