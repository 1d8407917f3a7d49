// Causal attention over a pack. Scores never leave the cache: the backward pass makes them again from each row's lse.
//
// The query heads that share a key head are rows of one product. Scores are held as [keys, rows], so that a row is a
// lane and the softmax needs no sum across a vector. Its powers and the lse are to the base 2.
#pragma once

#include <cstring>
#include <type_traits>

#include "product.h"

namespace {

constexpr long ROWS = 48, KEYS = 96, ROW_VECTORS = ROWS / LANES;

// Every `parts`-th block of one run's rows, from block `part` on. Each key head does it as a task of its own.
struct Share {
    long first_query, queries, first_key, keys, part, parts;
    long first_sum;  // where its keys' gradients begin among those of all shares
};

struct Sizes {
    long shares, key_heads, group, dim, value_dim;
};

template <class T>
void one_product(Left left, long rows, Panels right, long columns, float* output, long stride, bool adds = false) {
    all_tiles<T, true, float>(&left, 1, rows, right, columns, {adds ? output : nullptr, stride}, {output, stride});
}

// [depth, columns] as a right factor.
template <class T>
Panels packed(Scratch& scratch, const T* from, long depth_stride, long stride, long depth, long columns) {
    const Panels panels = panels_in(scratch, divide_up(depth, PER_STEP<T>), columns);
    pack(panels, from, depth_stride, stride, depth, columns);
    return panels;
}

// [keys, ROWS] as a left factor whose depth is the keys. They are in the cache, so fp32 needs no copy.
template <class T>
Left over_keys(Scratch& scratch, const T* from, long keys, long rows) {
    if constexpr (std::is_same_v<T, float>) return {(const char*)from, 4 * TILE_ROWS, 4, 4 * ROWS, keys};
    return in_tiles(scratch.of<float>(words_a_tile(keys) * ROWS / TILE_ROWS), from, ROWS, keys, rows);
}

// `work` gets each key's place in a vector's column of scores, and its scaled scores, with -inf where it is not seen.
template <class Work>
inline void for_keys(const float* scores, float scale, Ints horizon, long start, long count, Work work) {
    const long seen_by_all = std::clamp(horizon[0] + 1 - start, 0L, count);
    for (long key = 0; key < seen_by_all; key++) work(key * ROWS, load(scores + key * ROWS) * scale);
    for (long key = seen_by_all; key < count; key++)
        work(key * ROWS, horizon < int(start + key) ? all(-INFINITY) : load(scores + key * ROWS) * scale);
}

// One share and one key head.
template <class T>
struct HeadTask {
    const Share& share;
    const Sizes& sizes;
    long key_head;

    long rows() const { return share.queries * sizes.group; }
    long rows_from(long first) const { return std::min(ROWS, rows() - first); }

    // Among the pack's [queries, heads].
    long place(long row) const {
        return ((share.first_query + row / sizes.group) * sizes.key_heads + key_head) * sizes.group + row % sizes.group;
    }

    long last_seen(long row) const { return share.keys - share.queries + row / sizes.group; }

    T* gather_keys(Scratch& scratch, const T* from, const long* key_rows, long dim) const {
        T* own = scratch.of<T>(share.keys * dim);
        for (long key = 0; key < share.keys; key++) {
            const long row = key_rows ? key_rows[share.first_key + key] : share.first_key + key;
            std::memcpy(own + key * dim, from + (row * sizes.key_heads + key_head) * dim, dim * sizeof(T));
        }
        return own;
    }

    // A block's rows, with zeros behind the last.
    void gather_rows(T* to, const T* from, long first, long dim) const {
        const long count = rows_from(first);
        for (long row = 0; row < count; row++)
            std::memcpy(to + row * dim, from + place(first + row) * dim, dim * sizeof(T));
        std::memset(to + count * dim, 0, (ROWS - count) * dim * sizeof(T));
    }

    void scatter_row(T* to, const float* from, long row, long dim, float factor) const {
        for (long at = 0; at < dim; at += LANES)
            store(to + place(row) * dim + at, load(from + at, dim - at) * factor, dim - at);
    }

    // The last key that each lane sees.
    Ints horizon(long first) const {
        Ints last;
        for (long lane = 0; lane < LANES; lane++) last[lane] = last_seen(first + lane);
        return last;
    }
};

template <class T, class Work>
void for_tasks(long threads, const Share* shares, const Sizes& sizes, Work work) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (long at = 0; at < sizes.shares * sizes.key_heads; at++)
        work(HeadTask<T>{shares[at / sizes.key_heads], sizes, at % sizes.key_heads});
}

template <class T>
void attend(long threads, const Share* shares, const Sizes* sizes, const long* key_rows, const T* query, const T* key,
            const T* value, T* output, float* lse, double by) {
    const long dim = sizes->dim, value_dim = sizes->value_dim;
    const float scale = by * M_LOG2E;
    for_tasks<T>(threads, shares, *sizes, [=](const HeadTask<T>& task) {
        static thread_local Scratch scratch[9];
        const T* keys = task.gather_keys(scratch[0], key, key_rows, dim);
        const Panels values = packed(scratch[6], task.gather_keys(scratch[1], value, key_rows, value_dim), value_dim, 1,
                                     task.share.keys, value_dim);
        T *queries = scratch[2].of<T>(ROWS * dim), *powers = scratch[3].of<T>(KEYS * ROWS);
        float *scores = scratch[4].of<float>(KEYS * ROWS), *sums = scratch[5].of<float>(ROWS * value_dim);
        for (long first = task.share.part * ROWS; first < task.rows(); first += task.share.parts * ROWS) {
            const long rows = task.rows_from(first), vectors = divide_up(rows, LANES);
            const long seen = task.last_seen(first + rows - 1) + 1;
            task.gather_rows(queries, query, first, dim);
            const Panels by_dim = packed(scratch[7], queries, 1, dim, dim, vectors * LANES);
            Floats tops[ROW_VECTORS], totals[ROW_VECTORS] = {};
            Ints horizons[ROW_VECTORS];
            for (long at = 0; at < vectors; at++)
                tops[at] = all(-INFINITY), horizons[at] = task.horizon(first + at * LANES);
            for (long start = 0; start < seen; start += KEYS) {
                const long count = std::min(KEYS, seen - start);
                one_product<T>(in_place(keys + start * dim, dim, dim), count, by_dim, vectors * LANES, scores, ROWS);
                for (long at = 0; at < vectors; at++) {
                    Floats top = tops[at], total{};
                    for_keys(scores + at * LANES, scale, horizons[at], start, count,
                             [&](long, Floats score) { top = larger(top, score); });
                    for_keys(scores + at * LANES, scale, horizons[at], start, count, [&](long place, Floats score) {
                        const Floats power = power_of_two(score - top);
                        store(powers + place + at * LANES, power);
                        total += power;
                    });
                    const Floats kept = power_of_two(tops[at] - top);
                    tops[at] = top, totals[at] = totals[at] * kept + total;
                    for (long lane = 0; start && lane < LANES; lane++)
                        for (long column = 0; kept[lane] != 1 && column < value_dim; column += LANES) {
                            float* sum = sums + (at * LANES + lane) * value_dim + column;
                            store(sum, load(sum, value_dim - column) * kept[lane], value_dim - column);
                        }
                }
                one_product<T>(over_keys(scratch[8], powers, count, rows), rows, values.from_step(start / PER_STEP<T>),
                               value_dim, sums, value_dim, start);
            }
            for (long row = 0; row < rows; row++) {
                const float total = totals[row / LANES][row % LANES];
                task.scatter_row(output, sums + row * value_dim, first + row, value_dim, 1 / total);
                lse[task.place(first + row)] = tops[row / LANES][row % LANES] + std::log2(total);
            }
        }
    });
}

// key_sums and value_sums are [key heads, all shares' keys, dim].
template <class T>
void attend_backward(long threads, const Share* shares, const Sizes* sizes, const long* key_rows, const T* query,
                     const T* key, const T* value, const T* output, const float* lse, const T* grad, T* grad_query,
                     float* key_sums, float* value_sums, long all_keys, double by) {
    const long dim = sizes->dim, value_dim = sizes->value_dim;
    const float scale = by, score_scale = by * M_LOG2E;
    for_tasks<T>(threads, shares, *sizes, [=](const HeadTask<T>& task) {
        static thread_local Scratch scratch[15];
        const T* keys = task.gather_keys(scratch[0], key, key_rows, dim);
        const T* values = task.gather_keys(scratch[1], value, key_rows, value_dim);
        T *queries = scratch[2].of<T>(ROWS * dim), *grads = scratch[3].of<T>(ROWS * value_dim);
        T *probabilities = scratch[4].of<T>(KEYS * ROWS), *grad_scores = scratch[5].of<T>(KEYS * ROWS);
        float *scores = scratch[6].of<float>(KEYS * ROWS), *grad_probabilities = scratch[7].of<float>(KEYS * ROWS);
        float* grad_queries = scratch[8].of<float>(ROWS * dim);
        const Panels key_panels = packed(scratch[9], keys, dim, 1, task.share.keys, dim);
        const long first_sum = task.key_head * all_keys + task.share.first_sum;
        float *grad_keys = key_sums + first_sum * dim, *grad_values = value_sums + first_sum * value_dim;
        std::fill_n(grad_keys, task.share.keys * dim, 0.f);
        std::fill_n(grad_values, task.share.keys * value_dim, 0.f);
        for (long first = task.share.part * ROWS; first < task.rows(); first += task.share.parts * ROWS) {
            const long rows = task.rows_from(first), vectors = divide_up(rows, LANES), padded = vectors * LANES;
            const long seen = task.last_seen(first + rows - 1) + 1;
            task.gather_rows(queries, query, first, dim);
            task.gather_rows(grads, grad, first, value_dim);
            const Panels queries_by_dim = packed(scratch[10], queries, 1, dim, dim, padded);
            const Panels queries_by_row = packed(scratch[11], queries, dim, 1, padded, dim);
            const Panels grads_by_dim = packed(scratch[12], grads, 1, value_dim, value_dim, padded);
            const Panels grads_by_row = packed(scratch[13], grads, value_dim, 1, padded, value_dim);
            Floats lses[ROW_VECTORS] = {}, means[ROW_VECTORS] = {};  // The mean of a row's grad_probabilities.
            Ints horizons[ROW_VECTORS];
            for (long at = 0; at < vectors; at++) horizons[at] = task.horizon(first + at * LANES);
            for (long row = 0; row < rows; row++) {
                const long place = task.place(first + row);
                Floats products{};
                for (long at = 0; at < value_dim; at += LANES)
                    products += load(grads + row * value_dim + at, value_dim - at) *
                                load(output + place * value_dim + at, value_dim - at);
                lses[row / LANES][row % LANES] = lse[place], means[row / LANES][row % LANES] = sum_of(products);
            }
            for (long start = 0; start < seen; start += KEYS) {
                const long count = std::min(KEYS, seen - start);
                one_product<T>(in_place(keys + start * dim, dim, dim), count, queries_by_dim, padded, scores, ROWS);
                one_product<T>(in_place(values + start * value_dim, value_dim, value_dim), count, grads_by_dim, padded,
                               grad_probabilities, ROWS);
                for (long at = 0; at < vectors; at++) {
                    const Floats own_lse = lses[at], mean = means[at];
                    for_keys(
                        scores + at * LANES, score_scale, horizons[at], start, count, [=](long place, Floats score) {
                            const Floats probability = power_of_two(score - own_lse);
                            place += at * LANES;
                            store(probabilities + place, probability);
                            store(grad_scores + place, probability * (load(grad_probabilities + place) - mean) * scale);
                        });
                }
                one_product<T>(in_place(probabilities, ROWS, padded), count, grads_by_row, value_dim,
                               grad_values + start * value_dim, value_dim, true);
                one_product<T>(in_place(grad_scores, ROWS, padded), count, queries_by_row, dim, grad_keys + start * dim,
                               dim, true);
                one_product<T>(over_keys(scratch[14], grad_scores, count, rows), rows,
                               key_panels.from_step(start / PER_STEP<T>), dim, grad_queries, dim, start);
            }
            for (long row = 0; row < rows; row++)
                task.scatter_row(grad_query, grad_queries + row * dim, first + row, dim, 1);
        }
    });
}

// Adds up what the shares found for each of the pack's `rows` keys, in the shares' order.
template <class T>
void sum_shares(long threads, const Share* shares, const Sizes* sizes, const long* key_rows, const float* sums,
                T* output, long rows, long all_keys, long dim) {
    constexpr long TOGETHER = 128;
    const long heads = sizes->key_heads;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (long first = 0; first < rows; first += TOGETHER) {
        static thread_local Scratch scratch;
        const long count = std::min(TOGETHER, rows - first), size = count * heads * dim;
        float* totals = scratch.of<float>(size);
        std::fill_n(totals, size, 0.f);
        for (const Share* share = shares; share < shares + sizes->shares; share++)
            for (long key = 0; key < share->keys; key++) {
                const long row = (key_rows ? key_rows[share->first_key + key] : share->first_key + key) - first;
                for (long head = 0; 0 <= row && row < count && head < heads; head++)
                    for (long at = 0; at < dim; at += LANES) {
                        float* total = totals + (row * heads + head) * dim + at;
                        const float* own = sums + (head * all_keys + share->first_sum + key) * dim + at;
                        store(total, load(total, dim - at) + load(own, dim - at), dim - at);
                    }
            }
        for (long at = 0; at < size; at += LANES)
            store(output + first * heads * dim + at, load(totals + at, size - at), size - at);
    }
}

}  // namespace

EXPORT(attend)
EXPORT(attend_backward)
EXPORT(sum_shares)
