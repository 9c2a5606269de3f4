// Switches between stacks, saving only what a function call must preserve.
#pragma once
#include <cstdint>

namespace emulator {

// Suspends the caller into `*from`, and resumes what was suspended as `to`.
void switch_stack(void** from, void* to) asm("emulator_switch_stack") __attribute__((visibility("hidden")));

#if defined(__x86_64__)
// Six registers, the address to resume at, and room for the return address that a function expects to find.
constexpr int FRAME_WORDS = 8, RESUME_WORD = 6;
asm(R"(
  .text
  .p2align 4
emulator_switch_stack:
  push %rbp
  push %rbx
  push %r12
  push %r13
  push %r14
  push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15
  pop %r14
  pop %r13
  pop %r12
  pop %rbx
  pop %rbp
  ret
)");
#elif defined(__aarch64__)
constexpr int FRAME_WORDS = 20, RESUME_WORD = 11;
asm(R"(
  .text
  .p2align 4
emulator_switch_stack:
  sub sp, sp, #160
  stp x19, x20, [sp, #0]
  stp x21, x22, [sp, #16]
  stp x23, x24, [sp, #32]
  stp x25, x26, [sp, #48]
  stp x27, x28, [sp, #64]
  stp x29, x30, [sp, #80]
  stp d8, d9, [sp, #96]
  stp d10, d11, [sp, #112]
  stp d12, d13, [sp, #128]
  stp d14, d15, [sp, #144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp, #0]
  ldp x21, x22, [sp, #16]
  ldp x23, x24, [sp, #32]
  ldp x25, x26, [sp, #48]
  ldp x27, x28, [sp, #64]
  ldp x29, x30, [sp, #80]
  ldp d8, d9, [sp, #96]
  ldp d10, d11, [sp, #112]
  ldp d12, d13, [sp, #128]
  ldp d14, d15, [sp, #144]
  add sp, sp, #160
  ret
)");
#else
#error "the emulator runs on x86-64 and aarch64"
#endif

// Makes a stack that, once resumed, calls `start`, which must not return. `top` is aligned to 16 bytes.
inline void* new_stack(void* top, void (*start)()) {
  uintptr_t* frame = static_cast<uintptr_t*>(top) - FRAME_WORDS;
  for (int word = 0; word < FRAME_WORDS; word++) frame[word] = 0;
  frame[RESUME_WORD] = reinterpret_cast<uintptr_t>(start);
  return frame;
}

}  // namespace emulator
