// Instantiates everything for the instruction set whose primitives were included before this file.
#pragma once

#include "cpu/attention/softmax.h"
#include "cpu/program/rows.h"
#include "cpu/routes/dispatch.h"
#include "cpu/simd/squares.h"

namespace fastgemm::cpu {
namespace {

constexpr KernelSet kKernels{kGeometry,    kFormats,       run_route,  store_row,
                             softmax,      store_weighted, normalize,  combine,
                             rotate_pairs, add_squares,    decode_rows};

}  // namespace
}  // namespace fastgemm::cpu
