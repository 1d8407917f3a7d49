// Vectors of fp32 as wide as the CPU's, read from and written to fp32 or bf16. A count below LANES reads zeros for the
// other lanes, and leaves their memory alone.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <new>

#ifdef __AVX512F__
constexpr long LANES = 16;
#else
constexpr long LANES = 8;
#endif

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));

constexpr float LOG2_E = M_LOG2E;

struct bf16 {
    uint16_t bits;
};

inline long divide_up(long count, long size) { return (count + size - 1) / size; }
inline Floats all(float value) { return value - Floats{}; }
inline Floats larger(Floats one, Floats other) { return one > other ? one : other; }
inline Floats smaller(Floats one, Floats other) { return one < other ? one : other; }

inline Ints lane_numbers() {
    Ints numbers;
    for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

inline Ints lanes_below(long count) { return lane_numbers() < int(std::clamp(count, 0L, LANES)); }

inline float sum_of(Floats values) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += values[lane];
    return sum;
}

#ifdef __AVX512F__
inline uint32_t mask_of(long count) { return (1L << std::clamp(count, 0L, 32L)) - 1; }
inline Floats load(const float* from, long count = LANES) { return _mm512_maskz_loadu_ps(mask_of(count), from); }
inline void store(float* to, Floats values, long count = LANES) { _mm512_mask_storeu_ps(to, mask_of(count), values); }
#else
inline Floats load(const float* from, long count = LANES) {
    return count >= LANES ? _mm256_loadu_ps(from) : _mm256_maskload_ps(from, __m256i(lanes_below(count)));
}

inline void store(float* to, Floats values, long count = LANES) {
    count >= LANES ? _mm256_storeu_ps(to, values) : _mm256_maskstore_ps(to, __m256i(lanes_below(count)), values);
}
#endif

#ifdef __AVX512BF16__
inline Floats load(const bf16* from, long count = LANES) {
    return Floats(Ints(_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(mask_of(count), from))) << 16);
}

inline void store(bf16* to, Floats values, long count = LANES) {
    _mm256_mask_storeu_epi16(to, mask_of(count), __m256i(_mm512_cvtneps_pbh(values)));
}
#endif

// Gives Python a pointer to the function for each dtype, under the names that torch has for them.
#define EXPORT_AS(NAME, FUNCTION) \
    extern "C" {                  \
    auto NAME = &FUNCTION;        \
    }
#ifdef __AVX512BF16__
#define EXPORT(NAME) EXPORT_AS(NAME##_float32, NAME<float>) EXPORT_AS(NAME##_bfloat16, NAME<bf16>)
#else
#define EXPORT(NAME) EXPORT_AS(NAME##_float32, NAME<float>)
#endif

// 2^x for x up to 128. It is zero from -127 down, and infinite from 127.5 up.
//
// 2^x = 2^n 2^r, with r within 1/2 of zero. The polynomial is fitted for the least greatest relative error, 1e-7, and
// its terms are paired so that few instructions wait for each other.
inline Floats power_of_two(Floats x) {
    constexpr float ROUNDING = 0x1.8p23f + 127;  // Adding it leaves 2^n's exponent in the lowest bits.
    x = larger(all(-127), x);
    const Floats shifted = x + ROUNDING, r = x - (shifted - ROUNDING), square = r * r;
    const Floats high = 0.240222424f + 0.0555073358f * r + square * (0.00967151299f + 0.00132647273f * r);
    return (1 + 0.693147004f * r + square * high) * Floats(Ints(shifted) << 23);
}

// Memory that a thread keeps from call to call.
class Scratch {
  public:
    ~Scratch() { std::free(memory); }

    template <class T>
    T* of(long count) {
        if (long needed = divide_up(count * sizeof(T), 64) * 64; needed > size) {
            std::free(memory);
            memory = std::aligned_alloc(64, size = needed);
            if (!memory) throw std::bad_alloc();
        }
        return static_cast<T*>(memory);
    }

  private:
    void* memory = nullptr;
    long size = 0;
};
