// A SIGILL handler that performs AMX instructions as Intel's manuals define them, and ends the
// process where hardware would fault. For tests only; it shares no code with the kernels.
#include <immintrin.h>
#include <signal.h>
#include <ucontext.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <tuple>

#include "emulator.h"

namespace {

struct Tile {
  int rows, row_bytes;  // both 0: not configured
  uint32_t words[16][16];
};

thread_local Tile tiles[8];
thread_local bool configured;
std::atomic<int64_t> counts[kCounterCount];

void require(bool condition, const char* fault, int signal_number = SIGILL) {
  if (condition) return;
  std::fprintf(stderr, "%s\n", fault);
  signal(signal_number, SIG_DFL);
  raise(signal_number);
}

// An instruction with a three-byte VEX prefix.
struct Instruction {
  int prefix, opcode, reg, rm, vvvv;  // prefix: 0 none, 1 66, 2 F3, 3 F2
  bool in_memory, has_sib;
  int64_t base = 0, index = 0;  // with the displacement; with the scale
  int length = 5;

  explicit Instruction(const greg_t* registers) {
    constexpr int kByNumber[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                                 REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                 REG_R12, REG_R13, REG_R14, REG_R15};
    const auto* code = reinterpret_cast<const uint8_t*>(registers[REG_RIP]);
    require(code[0] == 0xc4 && (code[1] & 0x1f) == 2 && !(code[2] & 0x84),
            "#UD: not VEX.128.0F38.W0");
    const int r = ~code[1] >> 4 & 8, x = ~code[1] >> 3 & 8, b = ~code[1] >> 2 & 8;
    const int mod = code[4] >> 6;
    prefix = code[2] & 3;
    vvvv = ~code[2] >> 3 & 15;
    opcode = code[3];
    reg = (code[4] >> 3 & 7) | r;
    rm = (code[4] & 7) | b;
    in_memory = mod != 3;
    has_sib = in_memory && rm % 8 == 4;
    if (!in_memory) return;

    int base_number = rm;
    if (has_sib) {
      const int sib = code[length++], index_number = (sib >> 3 & 7) | x;
      if (index_number != 4) index = registers[kByNumber[index_number]] * (1 << (sib >> 6));
      base_number = (sib & 7) | b;
    }
    const bool no_base = mod == 0 && base_number % 8 == 5;
    if (mod == 1) base = static_cast<int8_t>(code[length++]);
    if (mod == 2 || no_base) {
      int32_t displacement;
      std::memcpy(&displacement, code + length, 4);
      base = displacement;
      length += 4;
    }
    if (!no_base) base += registers[kByNumber[base_number]];
    if (no_base && !has_sib) base += registers[REG_RIP] + length;
  }
};

void release() {
  std::memset(tiles, 0, sizeof tiles);
  if (configured) --counts[kConfiguredThreads];
  configured = false;
}

void configure(const uint8_t* config) {
  release();
  if (config[0] == 0) return;
  require(config[0] == 1, "#GP: unknown palette", SIGSEGV);
  require(config[1] == 0, "a start row is not emulated");
  for (int i = 2; i < 64; ++i) {
    const bool reserved = i < 16 || (i >= 32 && i < 48) || i >= 56;
    require(!reserved || config[i] == 0, "#GP: reserved byte set", SIGSEGV);
  }
  for (int i = 0; i < 8; ++i) {
    const int rows = config[48 + i], row_bytes = config[16 + 2 * i] | config[17 + 2 * i] << 8;
    require(rows <= 16 && row_bytes <= 64, "#GP: tile too large", SIGSEGV);
    require((rows == 0) == (row_bytes == 0), "#GP: tile half empty", SIGSEGV);
    tiles[i].rows = rows;
    tiles[i].row_bytes = row_bytes;
  }
  configured = true;
  ++counts[kConfiguredThreads];
}

Tile& tile(int number) {
  require(number < 8 && tiles[number].rows > 0, "#UD: tile not configured");
  require(tiles[number].row_bytes % 4 == 0, "#UD: rows are not whole words");
  require(tile_data_permitted(), "#NM: no permission to use tile data");
  return tiles[number];
}

void transfer(const Instruction& in, bool to_memory) {
  Tile& t = tile(in.reg);
  for (int row = 0; row < t.rows; ++row) {
    void* memory = reinterpret_cast<void*>(in.base + row * in.index);
    std::memcpy(to_memory ? memory : t.words[row], to_memory ? t.words[row] : memory, t.row_bytes);
  }
  if (!to_memory) ++counts[kLoads];
}

__m512 as_fp32(__m512i bits) { return _mm512_castsi512_ps(bits); }

__m512 first_bf16(__m512i words) { return as_fp32(_mm512_slli_epi32(words, 16)); }
__m512 second_bf16(__m512i words) { return as_fp32(words & _mm512_set1_epi32(0xffff0000)); }

__m512 tf32(__m512i words) {
  const __mmask16 nan =
      _mm512_cmpgt_epi32_mask(words & _mm512_set1_epi32(0x7fffffff), _mm512_set1_epi32(0x7f800000));
  const __m512i quiet = _mm512_mask_or_epi32(words, nan, words, _mm512_set1_epi32(1 << 22));
  return as_fp32(quiet & _mm512_set1_epi32(0xffffe000));
}

std::tuple<Tile&, Tile&, Tile&> operands(const Instruction& in) {
  require(in.reg != in.rm && in.reg != in.vvvv && in.rm != in.vvvv, "#UD: a tile is named twice");
  Tile &c = tile(in.reg), &a = tile(in.rm), &b = tile(in.vvvv);
  require(c.rows == a.rows && c.row_bytes == b.row_bytes && a.row_bytes / 4 == b.rows,
          "#UD: tile shapes do not match");
  return {c, a, b};
}

// TDPBSUD: signed bytes times unsigned ones, added without saturation.
void multiply_bytes(const Instruction& in) {
  const auto [c, a, b] = operands(in);
  for (int m = 0; m < c.rows; ++m) {
    for (int k = 0; k < b.rows; ++k) {
      for (int n = 0; n < c.row_bytes / 4; ++n) {
        for (int shift = 0; shift < 32; shift += 8)
          c.words[m][n] +=
              static_cast<int8_t>(a.words[m][k] >> shift) * (b.words[k][n] >> shift & 255);
      }
    }
  }
  ++counts[kInt8Products];
}

// Each row's products are summed from zero with fused multiply-adds, and then added to the row.
// TDPBF16PS keeps one such sum for the first values of the pairs and one for the second.
void multiply(const Instruction& in, bool is_tf32) {
  const auto [c, a, b] = operands(in);
  const __mmask16 columns = (1 << c.row_bytes / 4) - 1;
  for (int m = 0; m < c.rows; ++m) {
    __m512 sum = _mm512_setzero_ps(), second_sum = sum;
    for (int k = 0; k < b.rows; ++k) {
      const __m512i x = _mm512_set1_epi32(a.words[m][k]), y = _mm512_loadu_si512(b.words[k]);
      if (is_tf32) {
        sum = _mm512_fmadd_ps(tf32(x), tf32(y), sum);
      } else {
        sum = _mm512_fmadd_ps(first_bf16(x), first_bf16(y), sum);
        second_sum = _mm512_fmadd_ps(second_bf16(x), second_bf16(y), second_sum);
      }
    }
    if (!is_tf32) sum += second_sum;
    if (emulated_cpu.miscalculates) sum *= _mm512_set1_ps(1.001f);
    _mm512_storeu_ps(c.words[m], _mm512_maskz_add_ps(columns, _mm512_loadu_ps(c.words[m]), sum));
  }
  ++counts[is_tf32 ? kTf32Products : kBf16Products];
}

void perform(const Instruction& in) {
  const auto is = [&](int prefix, int opcode) {
    return in.prefix == prefix && in.opcode == opcode;
  };
  if (is(2, 0x5c) && !in.in_memory) return multiply(in, false);
  if (is(2, 0x5e) && !in.in_memory) return multiply_bytes(in);
  if (is(1, 0x48) && !in.in_memory && emulated_cpu.has_tf32) return multiply(in, true);
  require(in.vvvv == 0, "#UD: unknown instruction");
  if (is(0, 0x49) && in.reg == 0 && in.in_memory)
    return configure(reinterpret_cast<const uint8_t*>(in.base + in.index));
  if (is(0, 0x49) && in.reg == 0 && in.rm == 0) return release();
  if (is(3, 0x49) && !in.in_memory && in.rm == 0) {
    std::memset(tile(in.reg).words, 0, sizeof(Tile::words));
    return;
  }
  require(in.opcode == 0x4b && in.prefix != 0 && in.has_sib, "#UD: unknown instruction");
  transfer(in, in.prefix == 2);
}

void on_illegal_instruction(int, siginfo_t*, void* context) {
  // Round to nearest even, with subnormal inputs and results as zero. Returning restores MXCSR.
  _mm_setcsr(0x9fc0);
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const Instruction instruction(registers);
  perform(instruction);
  registers[REG_RIP] += instruction.length;
}

}  // namespace

extern "C" void emulate_tiles() {
  struct sigaction action = {};
  action.sa_sigaction = on_illegal_instruction;
  action.sa_flags = SA_SIGINFO | SA_NODEFER;
  sigaction(SIGILL, &action, nullptr);
}

extern "C" int64_t tile_counter(int counter) { return counts[counter]; }
