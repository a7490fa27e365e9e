// Makes, reads and measures stored weights, in any format.
#pragma once

#include "cpu/machine.h"

namespace fastgemm::cpu {

// Throws std::invalid_argument for an unknown name.
FormatId find_format(std::string_view name);

// `to` has the shape of `source`, and memory for it.
void encode(const Source& source, const Weight& to, const Machine& machine, const Threads& threads);

// Row i of `out`, whose rows are contiguous, becomes row rows[i] of the weight.
void decode_rows(const Weight& weight, std::span<const int64_t> rows, const Matrix& out,
                 const Machine& machine, const Threads& threads);

// The most that any row or column of `given` moves in `kept`, relative to its norm. It is NaN if
// `given` is not finite, and infinity if only `kept` is not.
double rounding_error(const Weight& given, const Weight& kept, const Machine& machine,
                      const Threads& threads);

// Makes the weight, or its transpose unless `backward`, the B of a problem that has its sizes.
void use_weight(const Weight& weight, bool backward, const Machine& machine, Problem& problem);

}  // namespace fastgemm::cpu
