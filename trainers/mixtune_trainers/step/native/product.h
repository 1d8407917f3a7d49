// A sum of matrix products on one thread. The sum stays in fp32, and in registers from one term to the next.
//
// A step is one 32-bit word along the depth of a product: one fp32 value, or two in bf16. The right factor is copied
// into panels of [step][PANEL columns], which stay in the L2 cache while every row of the left factor passes them.
#pragma once

#include <atomic>
#include <functional>
#include <vector>

#include "vectors.h"

constexpr long TILE_ROWS = 6, TILE_VECTORS = LANES / 4, PANEL = TILE_VECTORS * LANES;
constexpr long BAND = 48;  // The rows of a transposed left factor copied at once.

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

    Output from(long row, long column) const { return {data ? data + row * stride + column : nullptr, stride}; }
};

// Element-wise work on each stretch of an output, done while that is in the cache.
template <class T>
struct Finish {
    std::function<void(T* first, long count)> work;
    std::vector<long> distances;  // In bytes, from the output to the other tensors of its shape that `work` uses.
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

// A right factor in panels of [step][TILE_VECTORS], which lie `room` steps apart.
struct Panels {
    Floats* data;
    long room;

    Panels from_step(long step) const { return {data + step * TILE_VECTORS, room}; }
};

inline Panels panels_in(Scratch& scratch, long steps, long columns) {
    return {scratch.of<Floats>(divide_up(columns, PANEL) * steps * TILE_VECTORS), steps};
}

// Copies [depth, count]. One of the strides is 1.
template <class T>
void pack(Panels to, const T* from, long depth_stride, long stride, long depth, long count) {
    const long steps = divide_up(depth, PER_STEP<T>), vectors = divide_up(count, LANES);
    auto place = [&](long step, long vector) {
        return to.data + (vector / TILE_VECTORS * to.room + step) * TILE_VECTORS + vector % TILE_VECTORS;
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

// Where tiles read one term's left factor. The strides are in bytes.
struct Left {
    const char* data;
    long tile_stride, row_stride, step_stride, steps;
};

// [rows, depth], with the depth contiguous.
template <class T>
Left in_place(const T* from, long stride, long depth) {
    const long bytes = stride * sizeof(T);
    return {(const char*)from, TILE_ROWS * bytes, bytes, 4, divide_up(depth, PER_STEP<T>)};
}

// A step of a tile is copied as the 8 words of the narrowest vector. The next step overwrites the last two.
constexpr long COPIED_WORDS = 8;
inline long words_a_tile(long steps) { return steps * TILE_ROWS + COPIED_WORDS; }

// Copies [depth, rows] into tiles of [step][TILE_ROWS], so that a tile uses all of each cache line that it reads.
template <class T>
Left in_tiles(float* to, const T* from, long stride, long depth, long rows) {
    constexpr long TOGETHER = LANES / TILE_ROWS;
    const long steps = divide_up(depth, PER_STEP<T>), room = words_a_tile(steps);
    for (long step = 0, at = 0; step < steps; step++, at += PER_STEP<T>) {
        for (long ahead = 16; ahead < 16 + PER_STEP<T>; ahead++)
            for (long row = 0; row < rows; row += 64 / sizeof(T))
                __builtin_prefetch(from + (at + ahead) * stride + row);
        float* own = to + step * TILE_ROWS;
        for (long row = 0; row < rows; row += TOGETHER * TILE_ROWS) {
            const Floats words = step_across(from + at * stride + row, stride, rows - row, depth - at);
#pragma GCC unroll 2
            for (long tile = 0; tile < TOGETHER; tile++, own += room) {
                const Floats moved = __builtin_shuffle(words, lane_numbers() + int(tile * TILE_ROWS));
                __builtin_memcpy(own, &moved, 4 * COPIED_WORDS);
            }
        }
    }
    return {(const char*)to, 4 * room, 4, 4 * TILE_ROWS, steps};
}

// One tile of the left factors, times one panel. `before` is added, unless it has no data.
template <class T, long VECTORS, long HEIGHT = TILE_ROWS, class Out>
__attribute__((always_inline)) inline void tile(const Left* lefts, long count, long number, long rows,
                                                const Floats* panel, long columns, Output<float> before,
                                                Output<Out> output) {
    Floats sums[HEIGHT][VECTORS] = {};
    for (const Left* left = lefts; left < lefts + count; left++) {
        const char* lines[HEIGHT];
#pragma GCC unroll 6
        for (long at = 0; at < HEIGHT; at++)
            lines[at] = left->data + number * left->tile_stride + std::min(at, rows - 1) * left->row_stride;
#pragma GCC unroll 2
        for (long offset = 0, end = left->steps * left->step_stride; offset != end; offset += left->step_stride) {
#pragma GCC unroll 6
            for (long at = 0; at < HEIGHT; at++) {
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
    for (long at = 0; at < HEIGHT; at++)
#pragma GCC unroll 4
        for (long vector = 0; vector < VECTORS; vector++) {
            if (at >= rows) continue;
            const long column = vector * LANES, filled = vector < VECTORS - 1 ? LANES : columns - column;
            if (before.data) sums[at][vector] += load(before.data + at * before.stride + column, filled);
            store(output.data + at * output.stride + column, sums[at][vector], filled);
        }
}

// The tile with the fewest vectors that hold `columns`. A rank of 16 or 64 leaves four rows for its last.
template <class T, long VECTORS = TILE_VECTORS, class... Rest>
__attribute__((noinline)) void edge_tile(const Left* lefts, long count, long number, long rows, const Floats* panel,
                                         long columns, Rest... rest) {
    if constexpr (VECTORS > 1)
        if (columns <= (VECTORS - 1) * LANES)
            return edge_tile<T, VECTORS - 1>(lefts, count, number, rows, panel, columns, rest...);
    if (rows <= 4) return tile<T, VECTORS, 4>(lefts, count, number, rows, panel, columns, rest...);
    tile<T, VECTORS>(lefts, count, number, rows, panel, columns, rest...);
}

// output = before + lefts @ right. An output that is not `CACHED` is fetched while its tile is computed.
template <class T, bool CACHED, class Out>
__attribute__((noinline)) void all_tiles(const Left* lefts, long count, long rows, Panels right, long columns,
                                         Output<float> before, Output<Out> output,
                                         const Finish<Out>* finish = nullptr) {
    for (long row = 0, number = 0; row < rows; row += TILE_ROWS, number++) {
        const long height = std::min(TILE_ROWS, rows - row);
        for (long column = 0; column < columns; column += PANEL) {
            const Output<float> added = before.from(row, column);
            const Output<Out> own = output.from(row, column);
            const Floats* panel = right.data + column / LANES * right.room;
            const long width = std::min(PANEL, columns - column);
            for (long at = 0; !CACHED && at < height; at++)
                for (long line = 0; line < width; line += 16) {
                    __builtin_prefetch(own.data + at * own.stride + line, 1);
                    if (added.data) __builtin_prefetch(added.data + at * added.stride + line);
                    if (!finish) continue;
                    for (long distance : finish->distances)
                        __builtin_prefetch((void*)(intptr_t(own.data + at * own.stride + line) + distance), 0, 2);
                }
            if (height == TILE_ROWS && width == PANEL)
                tile<T, TILE_VECTORS>(lefts, count, number, TILE_ROWS, panel, PANEL, added, own);
            else
                edge_tile<T>(lefts, count, number, height, panel, width, added, own);
        }
        for (long at = 0; finish && at < height; at++) finish->work(output.from(row + at, 0).data, columns);
    }
}

template <class T>
long steps_of(const Term<T>* terms, long count) {
    long steps = 0;
    for (long at = 0; at < count; at++) steps += divide_up(terms[at].depth, PER_STEP<T>);
    return steps;
}

// output = before + the terms' sum, for one block of it. Both point at the block's first element. Threads
// that share `next_row` divide the block's bands.
template <class T, class Out>
void multiply(const Term<T>* terms, long count, Block block, std::atomic<long>& next_row, Output<float> before,
              Output<Out> output, const Finish<Out>* finish = nullptr) {
    static thread_local Scratch for_panels, for_band, for_lefts;
    const long steps = steps_of(terms, count);
    const Panels right = panels_in(for_panels, steps, block.columns);
    float* band = for_band.of<float>((steps * TILE_ROWS + count * COPIED_WORDS) * BAND / TILE_ROWS);
    Left* lefts = for_lefts.of<Left>(count);
    for (long at = 0; at < count; at++) {
        const Term<T>& term = terms[at];
        pack(right.from_step(steps_of(terms, at)), term.right + block.column * term.right_column, term.right_depth,
             term.right_column, term.depth, block.columns);
    }
    for (long first; (first = next_row.fetch_add(BAND)) < block.rows;) {
        const long rows = std::min(BAND, block.rows - first);
        float* copy = band;
        for (long at = 0; at < count; at++) {
            const Term<T>& term = terms[at];
            const T* left = term.left + (block.row + first) * term.left_row;
            lefts[at] = term.left_depth == 1 ? in_place(left, term.left_row, term.depth)
                                             : in_tiles(copy, left, term.left_depth, term.depth, rows);
            copy += words_a_tile(lefts[at].steps) * BAND / TILE_ROWS;
        }
        all_tiles<T, false>(lefts, count, rows, right, block.columns, before.from(first, 0), output.from(first, 0),
                            finish);
    }
}
