// Partial loads and stores for instruction sets that cannot mask 16-bit elements.
#pragma once

namespace fastgemm::cpu {
namespace {

// Copies fewer than 2 * kRun bytes, an even number, without calling memcpy: a call would make the
// caller save its whole register tile.
template <int kRun>
FASTGEMM_INLINE void copy_short(char* to, const char* from, int64_t bytes) {
  if (bytes >= kRun) {
    std::memcpy(to, from, kRun);
    std::memcpy(to + bytes - kRun, from + bytes - kRun, kRun);
  } else if constexpr (kRun > 2) {
    copy_short<kRun / 2>(to, from, bytes);
  }
}

// Up to 8 bytes, an even number, then zeros.
FASTGEMM_INLINE uint64_t load_short(const char* from, int64_t bytes) {
  const auto piece = [&](auto bits, int64_t offset) {
    std::memcpy(&bits, from + offset, sizeof bits);
    return uint64_t{bits} << offset * 8;
  };
  if (bytes >= 8) return piece(uint64_t{}, 0);
  if (bytes >= 4) return piece(uint32_t{}, 0) | piece(uint32_t{}, bytes - 4);
  return bytes > 0 ? piece(uint16_t{}, 0) : 0;
}

// Touches only the first `bytes` bytes, fewer than a whole V; the rest of the result is zero. It is
// put together in registers, since a load waits long for several smaller stores.
template <class V>
  requires(sizeof(V) <= 16)
FASTGEMM_INLINE V load_first(const void* from, int64_t bytes) {
  using Pair = uint64_t __attribute__((vector_size(16)));
  const char* const first = static_cast<const char*>(from);
  if constexpr (sizeof(V) == 8) {
    return V(load_short(first, bytes));
  } else {
    return V(Pair{load_short(first, bytes), bytes > 8 ? load_short(first + 8, bytes - 8) : 0});
  }
}

template <class V>
FASTGEMM_INLINE void store_first(void* to, V v, int64_t bytes) {
  copy_short<sizeof(V) / 2>(static_cast<char*>(to), reinterpret_cast<const char*>(&v), bytes);
}

}  // namespace
}  // namespace fastgemm::cpu
