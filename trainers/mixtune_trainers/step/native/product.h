// A sum of matrix products on one thread. The sum stays in fp32, and in registers from one term to the next.
//
// A step is one 32-bit word along the depth of a product: one fp32 value, or two in bf16. The right factor is copied
// into panels of [step][PANEL columns], which stay in the L2 cache while every row of the left factor passes them.
#pragma once

#include <vector>

#include "vectors.h"

constexpr long TILE_ROWS = 6, TILE_VECTORS = LANES / 4, PANEL = TILE_VECTORS * LANES;
constexpr long BAND_VECTORS = 3, BAND = BAND_VECTORS * LANES;  // The rows of a transposed left factor copied at once.

template <class T>
constexpr long PER_STEP = 4 / sizeof(T);

// left: [rows, depth]; right: [depth, columns]. One stride of each is 1. A left factor whose depth is contiguous is
// read in place, so its depth is a whole number of steps.
template <class T>
struct Term {
    const T* left;
    long left_row, left_depth;
    const T* right;
    long right_depth, right_column;
    long depth;
};

template <class T>
struct Output {
    T* data;
    long stride;
};

struct Block {
    long row, rows, column, columns;
};

inline Floats steps_along(const float* from, long count) { return load(from, count); }
inline Floats step_across(const float* from, long, long count, long) { return load(from, count); }
inline Floats multiply_add(float, Floats sum, Floats left, Floats right) { return sum + left * right; }

#ifdef __AVX512BF16__
inline Floats steps_along(const bf16* from, long count) {
    return Floats(_mm512_maskz_loadu_epi16(mask_of(count), from));
}

inline Floats step_across(const bf16* from, long stride, long count, long depth) {
    __m512i first = _mm512_srli_epi32(__m512i(load(from, count)), 16);
    return Floats(first | __m512i(load(from + stride, depth > 1 ? count : 0)));
}

inline Floats multiply_add(bf16, Floats sum, Floats left, Floats right) {
    return _mm512_dpbf16_ps(sum, __m512bh(left), __m512bh(right));
}
#endif

// Interleaving the two halves of a square log2(LANES) times transposes it.
inline void transpose(Floats (&square)[LANES]) {
    const Ints low = lane_numbers() / 2 + lane_numbers() % 2 * int(LANES), high = low + int(LANES / 2);
#pragma GCC unroll 4
    for (long round = 1; round < LANES; round *= 2) {
        Floats mixed[LANES];
#pragma GCC unroll 8
        for (long at = 0; at < LANES / 2; at++) {
            mixed[2 * at] = __builtin_shuffle(square[at], square[at + LANES / 2], low);
            mixed[2 * at + 1] = __builtin_shuffle(square[at], square[at + LANES / 2], high);
        }
#pragma GCC unroll 16
        for (long at = 0; at < LANES; at++) square[at] = mixed[at];
    }
}

// Copies [depth, count] into panels of [step][VECTORS], which lie `room` steps apart.
template <long VECTORS, class T>
void pack(Floats* to, long room, const T* from, long depth_stride, long stride, long depth, long count) {
    const long steps = divide_up(depth, PER_STEP<T>), vectors = divide_up(count, LANES);
    auto place = [&](long step, long vector) {
        return to + (vector / VECTORS * room + step) * VECTORS + vector % VECTORS;
    };
    if (stride == 1) {
        for (long step = 0, at = 0; step < steps; step++, at += PER_STEP<T>)
            for (long vector = 0; vector < vectors; vector++) {
                const T* source = from + at * depth_stride + vector * LANES;
                for (long ahead = 8; ahead < 8 + PER_STEP<T>; ahead++)
                    __builtin_prefetch(source + ahead * depth_stride);
                *place(step, vector) = step_across(source, depth_stride, count - vector * LANES, depth - at);
            }
        return;
    }
    for (long vector = 0; vector < vectors; vector++)
        for (long step = 0, at = 0; step < steps; step += LANES, at += LANES * PER_STEP<T>) {
            Floats square[LANES];
#pragma GCC unroll 16
            for (long lane = 0; lane < LANES; lane++) {
                const long line = vector * LANES + lane;
                __builtin_prefetch(from + (line + LANES) * stride + at, 0, 2);
                square[lane] = steps_along(from + line * stride + at, line < count ? depth - at : 0);
            }
            transpose(square);
#pragma GCC unroll 16
            for (long lane = 0; lane < LANES; lane++)
                if (step + lane < steps) *place(step + lane, vector) = square[lane];
        }
}

// Where a tile reads one term's left factor. The strides are in bytes.
struct Left {
    const char* data;
    long row_stride, step_stride, steps;
};

// Rows `row` on of the left factors, times one panel. `before` is added, unless it has no data.
template <class T, long VECTORS, class Out>
__attribute__((noinline)) void tile(const std::vector<Left>& lefts, long row, long rows, const Floats* panel,
                                    long columns, Output<float> before, Output<Out> output) {
    for (long at = 0; at < rows; at++)
        for (long column = 0; column < VECTORS * LANES; column += 16) {
            __builtin_prefetch(output.data + at * output.stride + column, 1);
            if (before.data) __builtin_prefetch(before.data + at * before.stride + column);
        }
    Floats sums[TILE_ROWS][VECTORS] = {};
    for (const Left& left : lefts) {
        const char* lines[TILE_ROWS];
#pragma GCC unroll 6
        for (long at = 0; at < TILE_ROWS; at++)
            lines[at] = left.data + (row + std::min(at, rows - 1)) * left.row_stride;
#pragma GCC unroll 2
        for (long offset = 0, end = left.steps * left.step_stride; offset != end; offset += left.step_stride) {
#pragma GCC unroll 6
            for (long at = 0; at < TILE_ROWS; at++) {
                float word;
                __builtin_memcpy(&word, lines[at] + offset, 4);
#pragma GCC unroll 4
                for (long vector = 0; vector < VECTORS; vector++)
                    sums[at][vector] = multiply_add(T{}, sums[at][vector], all(word), panel[vector]);
            }
            panel += TILE_VECTORS;
        }
    }
#pragma GCC unroll 6
    for (long at = 0; at < TILE_ROWS; at++)
#pragma GCC unroll 4
        for (long vector = 0; vector < VECTORS; vector++) {
            if (at >= rows) continue;
            const long column = vector * LANES, count = vector < VECTORS - 1 ? LANES : columns - column;
            if (before.data) sums[at][vector] += load(before.data + at * before.stride + column, count);
            store(output.data + at * output.stride + column, sums[at][vector], count);
        }
}

// The tile with the fewest vectors that hold `columns`.
template <class T, long VECTORS = TILE_VECTORS, class... Rest>
void fitting_tile(const std::vector<Left>& lefts, long row, long rows, const Floats* panel, long columns,
                  Rest... rest) {
    if constexpr (VECTORS > 1)
        if (columns <= (VECTORS - 1) * LANES)
            return fitting_tile<T, VECTORS - 1>(lefts, row, rows, panel, columns, rest...);
    tile<T, VECTORS>(lefts, row, rows, panel, columns, rest...);
}

template <class T>
long steps_of(const Term<T>* terms, long count) {
    long steps = 0;
    for (long at = 0; at < count; at++) steps += divide_up(terms[at].depth, PER_STEP<T>);
    return steps;
}

// output = before + the terms' sum, for one block of it. Both point at the block's first element.
template <class T, class Out>
void multiply(const Term<T>* terms, long count, Block block, Output<float> before, Output<Out> output) {
    static thread_local Scratch for_panels, for_band;
    static thread_local std::vector<Left> kept_lefts;
    std::vector<Left>& lefts = kept_lefts;
    const long steps = steps_of(terms, count);
    Floats* panels = for_panels.of<Floats>(divide_up(block.columns, PANEL) * steps * TILE_VECTORS);
    Floats* band = for_band.of<Floats>(steps * BAND_VECTORS);
    for (long at = 0; at < count; at++) {
        const Term<T>& term = terms[at];
        pack<TILE_VECTORS>(panels + steps_of(terms, at) * TILE_VECTORS, steps,
                           term.right + block.column * term.right_column, term.right_depth, term.right_column,
                           term.depth, block.columns);
    }
    for (long first = 0; first < block.rows; first += BAND) {
        const long rows = std::min(BAND, block.rows - first);
        lefts.clear();
        for (long at = 0; at < count; at++) {
            const Term<T>& term = terms[at];
            const T* left = term.left + (block.row + first) * term.left_row;
            if (term.left_depth == 1) {
                lefts.push_back({(const char*)left, term.left_row * long(sizeof(T)), 4, steps_of(&term, 1)});
            } else {
                Floats* copy = band + steps_of(terms, at) * BAND_VECTORS;
                pack<BAND_VECTORS>(copy, steps, left, term.left_depth, 1, term.depth, rows);
                lefts.push_back({(const char*)copy, 4, 4 * BAND, steps_of(&term, 1)});
            }
        }
        for (long row = 0; row < rows; row += TILE_ROWS)
            for (long column = 0; column < block.columns; column += PANEL) {
                float* added = before.data ? before.data + (first + row) * before.stride + column : nullptr;
                fitting_tile<T>(lefts, row, std::min(TILE_ROWS, rows - row), panels + column / LANES * steps,
                                std::min(PANEL, block.columns - column), Output<float>{added, before.stride},
                                Output<Out>{output.data + (first + row) * output.stride + column, output.stride});
            }
    }
}
