// A layer's weight as it is stored: n output features by k inputs, in one of the formats.
#pragma once

#include "core/matrix.h"

namespace fastgemm {

// A row of formats/table.h. The numbers are never stored.
enum class FormatId : int32_t { dense };

struct Weight {
  FormatId format = FormatId::dense;
  Matrix stored;  // of any format but dense, only the address
  int64_t n = 0, k = 0;
  // The corner of the part that a product reads.
  int64_t first_feature = 0, first_input = 0;
};

}  // namespace fastgemm
