// Loops that do nothing but multiply, or nothing but read. Each returns the work it has done.
#include <cstdint>
#include <cstring>

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX2__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
#if defined(__x86_64__)
#define VECTOR "v"
#else
#define VECTOR "w"
#endif

using Vec = float __attribute__((vector_size(kBytes)));

// Twelve independent chains hide the latency of two multipliers.
template <class Step>
static int64_t repeat(int threads, Step step) {
  constexpr int kChains = 12, kSteps = 200000;
#pragma omp parallel num_threads(threads)
  {
    Vec sums[kChains] = {}, factor{};
    asm volatile("" : "+" VECTOR(factor));
    for (int i = 0; i < kSteps; ++i) {
#pragma GCC unroll 12
      for (Vec& sum : sums) {
        step(sum, factor);
        asm volatile("" : "+" VECTOR(sum));
      }
    }
  }
  return int64_t{threads} * kSteps * kChains * kBytes / 4 * 2;
}

extern "C" int64_t fma_operations(int threads) {
  return repeat(threads, [](Vec& sum, Vec factor) { sum = sum * factor + factor; });
}

// 0 before AVX2, and off x86.
extern "C" int64_t int16_operations(int threads) {
#if defined(__AVX512VNNI__)
  return 2 * repeat(threads, [](Vec& sum, Vec x) {
           asm("vpdpwssd %1, %1, %0" : "+v"(sum) : "v"(x));
         });
#elif defined(__AVXVNNI__)
  return 2 * repeat(threads, [](Vec& sum, Vec x) {
           asm("%{vex%} vpdpwssd %1, %1, %0" : "+x"(sum) : "x"(x));
         });
#elif defined(__AVX2__)
  return 2 * repeat(threads, [](Vec& sum, Vec x) {
           Vec products;
           asm volatile("vpmaddwd %2, %2, %1; vpaddd %1, %0, %0"
                        : "+v"(sum), "=&v"(products)
                        : "v"(x));
         });
#else
  return 0;
#endif
}

// vpdpbusd has the rate of vpdpwssd.
extern "C" int64_t int8_operations(int threads) {
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
  return 2 * int16_operations(threads);
#elif defined(__AVX2__)
  return 4 * repeat(threads, [](Vec& sum, Vec x) {
           Vec pairs;
           asm volatile("vpmaddubsw %2, %2, %1; vpmaddwd %2, %1, %1; vpaddd %1, %0, %0"
                        : "+v"(sum), "=&v"(pairs)
                        : "v"(x));
         });
#else
  return 0;
#endif
}

extern "C" int64_t bf16_operations(int threads) {
#if defined(__AVX512BF16__)
  return 2 * repeat(threads, [](Vec& sum, Vec x) {
           asm("vdpbf16ps %1, %1, %0" : "+v"(sum) : "v"(x));
         });
#else
  return fma_operations(threads);
#endif
}

// Four streams a thread read faster than one.
extern "C" int64_t read_bytes(int threads, const char* data, int64_t bytes) {
  constexpr int kStreams = 4;
  const int64_t length = bytes / threads / kStreams / 64 * 64 - 64;
#pragma omp parallel for num_threads(threads)
  for (int thread = 0; thread < threads; ++thread) {
    for (int64_t offset = 0; offset < length; offset += kBytes) {
#pragma GCC unroll 4
      for (int stream = 0; stream < kStreams; ++stream) {
        const char* at = data + (thread * kStreams + stream) * length + offset;
        __builtin_prefetch(at + 2048);
        Vec value;
        std::memcpy(&value, at, kBytes);
        asm volatile("" : : VECTOR(value));
      }
    }
  }
  return threads * kStreams * length;
}
