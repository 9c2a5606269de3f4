// The emulator's runtime library: the instructions that kernels call, then the functions that the tests call.
#include <utility>

#include "access.h"

namespace emulator {

u32 emulator_thread_index() { return running.thread->index; }
u32 emulator_block_threads() { return running.machine->launch.threads; }
u32 emulator_block_index(int axis) { return running.block->index[axis]; }
u32 emulator_grid_blocks(int axis) { return running.machine->launch.grid[axis]; }
u8* emulator_shared_memory() { return running.shared; }

void emulator_sync_block(int line) { running.machine->barrier(line); }

void emulator_sync_warp(int line) {
  running.machine->meet("__syncwarp", line, [] {});
}

u32 emulator_shuffle(u32 value, u32 source_lane, int line) {
  Warp& warp = *running.thread->warp;
  warp.offered[running.thread->lane] = value;
  running.machine->meet("a shuffle", line, [&] { std::memcpy(warp.shuffled, warp.offered, sizeof warp.offered); });
  return warp.shuffled[source_lane % WARP];
}

template <class Format>
Registers mma(const char* name, Registers c, Registers a, u32 b0, u32 b1, int line) {
  Tiles& tiles = running.thread->warp->tiles;
  u32 lane = running.thread->lane;
  tiles.put(lane, c, a, b0, b1);
  running.machine->meet(name, line, [&] { tiles.multiply<Format>(); });
  return tiles.take(lane);
}

Registers emulator_mma_bf16(Registers c, Registers a, u32 b0, u32 b1, int line) {
  return mma<Bf16>("mma_bf16", c, a, b0, b1, line);
}

Registers emulator_mma_f16(Registers c, Registers a, u32 b0, u32 b1, int line) {
  return mma<F16>("mma_f16", c, a, b0, b1, line);
}

Registers emulator_mma_u8_s8(Registers c, Registers a, u32 b0, u32 b1, int line) {
  return mma<U8S8>("mma_u8_s8", c, a, b0, b1, line);
}

// The worst that a copy may do: it reads at once, spoils its target at once, and lands as late as it can.
void emulator_copy_async(void* shared, const void* global, u32 bytes) {
  check_aligned(READ, global, bytes, CALLER);
  check_global(READ, global, bytes, CALLER);
  check_aligned(WRITE, shared, bytes, CALLER);
  if (!is_shared(shared, bytes)) refuse("out of bounds", WRITE, shared, bytes, CALLER);
  PendingCopy copy{{}, shared, bytes, running.thread->committed_groups};
  std::memcpy(copy.data, global, bytes);
  running.thread->copies.push_back(copy);
  std::memset(shared, POISON, bytes);
}

void emulator_copy_async_commit() { running.thread->committed_groups++; }

void emulator_copy_async_wait(u32 pending) {
  std::vector<PendingCopy>& copies = running.thread->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group + pending < running.thread->committed_groups; ++copy)
    std::memcpy(copy->target, copy->data, copy->bytes);
  copies.erase(copies.begin(), copy);
}

Registers emulator_load_global(const void* global) {
  check_aligned(READ, global, sizeof(Registers), CALLER);
  check_global(READ, global, sizeof(Registers), CALLER);
  return *static_cast<const Registers*>(global);
}

void emulator_prefetch(const void* global, u32 bytes) {
  if ((uintptr_t(global) | bytes) % 16) refuse("misaligned", PREFETCH, global, bytes, CALLER);
  if (bytes) check_global(PREFETCH, global, bytes, CALLER);
}

u32 emulator_arrive(u32* counter, u32 amount) {
  check_aligned(WRITE, counter, sizeof *counter, CALLER);
  check_global(WRITE, counter, sizeof *counter, CALLER);
  if (amount) running.machine->fruitless_polls = 0;
  return std::exchange(*counter, *counter + amount);
}

u32 emulator_load_acquire(const u32* counter) {
  check_aligned(READ, counter, sizeof *counter, CALLER);
  check_global(READ, counter, sizeof *counter, CALLER);
  running.machine->poll(CALLER);
  return *counter;
}

void emulator_wait_for_earlier_kernels() {
  running.thread->ahead = false;
  running.machine->some_thread_waited = true;
}

u32 emulator_pack_bf16(float low, float high) { return to_bf16(low) | to_bf16(high) << 16; }
u32 emulator_pack_f16(float low, float high) { return to_f16(low) | to_f16(high) << 16; }
float emulator_f16_to_float(u16 bits) { return from_f16(bits); }
u32 emulator_fma_bf16(u32 a, u32 b, u32 c) { return fused_bf16_pair(a, b, c); }

// ---- For tests/integration/emulator/runtime.rs ----

EXPORT Machine* emulator_open(size_t memory_bytes, u64 seed) { return new Machine(memory_bytes, seed); }
EXPORT void emulator_close(Machine* machine) { delete machine; }
EXPORT u8* emulator_allocate(Machine* machine, size_t bytes) { return machine->memory.allocate(bytes); }
EXPORT bool emulator_holds(Machine* machine, const u8* address, size_t bytes) {
  return machine->memory.holds(address, bytes);
}

// Null, or what went wrong. Then `code_offset` is the place in the kernel's library, if that is known.
EXPORT const char* emulator_launch(Machine* machine, const Launch* launch, size_t* code_offset) {
  if (machine->run(*launch)) return nullptr;
  Dl_info library;
  // A return address belongs to the line after the call.
  if (machine->fault_code && dladdr(machine->fault_code, &library))
    *code_offset = uintptr_t(machine->fault_code) - uintptr_t(library.dli_fbase) - 1;
  return machine->fault;
}

}  // namespace emulator
