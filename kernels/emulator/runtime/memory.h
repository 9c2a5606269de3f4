// Global memory: allocations set far apart, which read as 0xff until written and cost nothing until touched.
#pragma once
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "runtime.h"

namespace emulator {

// All ones is a NaN in every float format, and a wild index.
constexpr u8 POISON = 0xff;

[[noreturn]] inline void give_up(const char* what) {
  std::perror(what);
  std::abort();
}

// Zeroed address space that takes memory only where it is touched.
class Mapping {
 public:
  explicit Mapping(size_t bytes) : bytes(bytes) {
    void* at = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (at == MAP_FAILED) give_up("the emulator cannot reserve address space");
    start = static_cast<u8*>(at);
  }
  Mapping(const Mapping&) = delete;
  ~Mapping() { munmap(start, bytes); }

  // Huge for an address below the start.
  size_t offset(const void* address) const { return uintptr_t(address) - uintptr_t(start); }

  u8* start;
  const size_t bytes;
};

class GlobalMemory {
 public:
  explicit GlobalMemory(size_t bytes)
      : space(round_up(bytes) + ROOM_FOR_GAPS), writers(space.bytes), ends(space.bytes / GRANULE) {}

  // Null when the address space is used up.
  u8* allocate(size_t bytes) {
    size_t start = used + GRANULE, length = round_up(bytes);
    if (start + length + GRANULE > space.bytes) return nullptr;
    used = start + length;
    for (size_t at = start; at < used; at += POISON_FILE_BYTES) {
      size_t piece = std::min(POISON_FILE_BYTES, used - at);
      int flags = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE;
      if (mmap(space.start + at, piece, PROT_READ | PROT_WRITE, flags, poison_file(), 0) == MAP_FAILED) return nullptr;
    }
    std::fill(&ends[start / GRANULE], &ends[used / GRANULE], start + bytes);
    allocations.push_back({start, bytes});
    return space.start + start;
  }

  bool is_near(const void* address) const { return space.offset(address) < space.bytes; }

  bool holds(const void* address, size_t bytes) const {
    return is_near(address) && space.offset(address) + bytes <= ends[space.offset(address) / GRANULE];
  }

  // The number of the launch that last wrote the word at this address, or 0.
  u32& writer(const void* address) { return reinterpret_cast<u32*>(writers.start)[space.offset(address) / 4]; }

  // Where an address lies, in terms of the allocation that it was most likely meant for.
  struct Place {
    size_t allocation, bytes;
    long long offset;
  };
  Place place(const void* address) const {
    size_t at = space.offset(address), index = 0;
    while (index + 1 < allocations.size() && allocations[index + 1].start - GRANULE / 2 <= at) index++;
    if (allocations.empty()) return {0, 0, (long long)at};
    return {index, allocations[index].bytes, (long long)(at - allocations[index].start)};
  }

 private:
  // An allocation starts at a multiple of this, with at least as much unused space on either side.
  static constexpr size_t GRANULE = 1 << 20;
  static constexpr size_t ROOM_FOR_GAPS = 32768 * 2 * GRANULE;
  static constexpr size_t POISON_FILE_BYTES = 8 << 20;

  static size_t round_up(size_t bytes) { return (bytes + GRANULE - 1) / GRANULE * GRANULE; }

  // Fresh memory is this file, mapped over and over and copied on write.
  static int poison_file() {
    static const int descriptor = [] {
      std::vector<u8> poison(POISON_FILE_BYTES, POISON);
      FILE* file = std::tmpfile();
      if (!file || std::fwrite(poison.data(), poison.size(), 1, file) != 1 || std::fflush(file))
        give_up("the emulator cannot write a temporary file");
      return fileno(file);
    }();
    return descriptor;
  }

  struct Allocation {
    size_t start, bytes;
  };

  Mapping space, writers;
  // For each granule, the offset at which the allocation that covers it ends, or 0.
  std::vector<size_t> ends;
  std::vector<Allocation> allocations;
  size_t used = 0;
};

}  // namespace emulator
