// The int8 and int4 formats cut K into chunks. Each is rotated by itself, has scales of its own,
// and is one integer sum.
#pragma once

#include "core/matrix.h"

namespace fastgemm::cpu {

constexpr int64_t kRotationBlock = 256;
constexpr int64_t kLongestChunk = 2048;  // an int32 sum could overflow only from 65,000
constexpr int64_t kChunkUnit = 16;       // a chunk is padded with zeros to a multiple of this

// The length of every chunk but the last.
constexpr int64_t chunk_length(int64_t k) {
  return k > 0 ? round_up(ceil_div(k, ceil_div(k, kLongestChunk)), kRotationBlock) : kRotationBlock;
}

}  // namespace fastgemm::cpu
