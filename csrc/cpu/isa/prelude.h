// What a file of kernels includes before it switches instruction set.
//
// An inline function that was compiled under a target pragma could be the copy that the linker
// keeps for the whole library. So everything shared is included here, first, and everything after
// FASTGEMM_TARGET_BEGIN lives in an unnamed namespace.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <memory>
#include <new>
#include <type_traits>
#include <utility>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>

#include "cpu/isa/vex.h"
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "cpu/guard/guard.h"
#include "cpu/routes/list.h"
#include "cpu/scratch.h"

#define FASTGEMM_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define FASTGEMM_TARGET_BEGIN(features) \
  FASTGEMM_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define FASTGEMM_TARGET_END FASTGEMM_PRAGMA(clang attribute pop)
#define FASTGEMM_UNROLL FASTGEMM_PRAGMA(clang loop unroll(full))
#else
#define FASTGEMM_TARGET_BEGIN(features) \
  FASTGEMM_PRAGMA(GCC push_options) FASTGEMM_PRAGMA(GCC target(features))
#define FASTGEMM_TARGET_END FASTGEMM_PRAGMA(GCC pop_options)
// A tile stays in registers only if every loop over it is unrolled before registers are assigned.
#define FASTGEMM_UNROLL FASTGEMM_PRAGMA(GCC unroll 32)
#endif

#define FASTGEMM_INLINE inline __attribute__((always_inline))
#define FASTGEMM_NOINLINE __attribute__((noinline))
