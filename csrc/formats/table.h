// Every format, for the instruction set whose primitives were included before this file.
#pragma once

#include "formats/dense.h"
#include "formats/int16.h"
#include "formats/int4.h"
#include "formats/int8.h"
#include "formats/panels.h"

namespace fastgemm::cpu {
namespace {

constexpr Format kFormats[] = {
    kDenseFormat,  // first, as FormatId says
    kPanelsFormat, kInt16Format, kInt8Format, kInt4Format,
};

inline const Format& format_of(const Weight& weight) {
  return kFormats[static_cast<int>(weight.format)];
}

}  // namespace
}  // namespace fastgemm::cpu
