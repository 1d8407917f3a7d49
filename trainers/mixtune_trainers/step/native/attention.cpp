// Causal attention over a pack. Scores never leave the cache: the backward pass makes them again from each row's lse.
//
// The query heads that share a key head are rows of one product. Scores are held as [keys, rows], so that a row is a
// lane and the softmax needs no sum across a vector.

#include <cstring>

#include "product.h"

namespace {

constexpr long ROWS = 64, KEYS = 128, ROW_VECTORS = ROWS / LANES;

// Every `parts`-th block of one run's rows, from block `part` on. Each key head does it as a task of its own.
struct Share {
    long first_query, queries, first_key, keys, part, parts;
    long first_sum;  // where its keys' gradients begin among those of all shares
};

struct Sizes {
    long shares, key_heads, group, dim, value_dim;
};

template <class T, class Out>
void one_product(Term<T> term, long rows, long columns, Out* output, long stride, float* added = nullptr) {
    multiply<T, Out>(&term, 1, {0, rows, 0, columns}, {added, stride}, {output, stride});
}

// One share and one key head.
template <class T>
struct Task {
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
        work(Task<T>{shares[at / sizes.key_heads], sizes, at % sizes.key_heads});
}

template <class T>
void attend(long threads, const Share* shares, const Sizes* sizes, const long* key_rows, const T* query, const T* key,
            const T* value, T* output, float* lse, double by) {
    const long dim = sizes->dim, value_dim = sizes->value_dim;
    const float scale = by;
    for_tasks<T>(threads, shares, *sizes, [=](const Task<T>& task) {
        static thread_local Scratch scratch[6];
        const T* keys = task.gather_keys(scratch[0], key, key_rows, dim);
        const T* values = task.gather_keys(scratch[1], value, key_rows, value_dim);
        T *queries = scratch[2].of<T>(ROWS * dim), *powers = scratch[3].of<T>(KEYS * ROWS);
        float *scores = scratch[4].of<float>(KEYS * ROWS), *sums = scratch[5].of<float>(ROWS * value_dim);
        for (long first = task.share.part * ROWS; first < task.rows(); first += task.share.parts * ROWS) {
            const long rows = task.rows_from(first), vectors = divide_up(rows, LANES);
            const long seen = task.last_seen(first + rows - 1) + 1;
            task.gather_rows(queries, query, first, dim);
            Floats tops[ROW_VECTORS], totals[ROW_VECTORS] = {};
            Ints horizons[ROW_VECTORS];
            for (long at = 0; at < vectors; at++)
                tops[at] = all(-INFINITY), horizons[at] = task.horizon(first + at * LANES);
            for (long start = 0; start < seen; start += KEYS) {
                const long count = std::min(KEYS, seen - start);
                one_product<T>({keys + start * dim, dim, 1, queries, 1, dim, dim}, count, vectors * LANES, scores,
                               ROWS);
                for (long at = 0; at < vectors; at++) {
                    auto score = [&](long key) {
                        return horizons[at] < int(start + key) ? all(-INFINITY)
                                                               : load(scores + key * ROWS + at * LANES) * scale;
                    };
                    Floats top = tops[at], total{};
                    for (long key = 0; key < count; key++) top = larger(top, score(key));
                    for (long key = 0; key < count; key++) {
                        const Floats power = exponential(score(key) - top);
                        store(powers + key * ROWS + at * LANES, power);
                        total += power;
                    }
                    const Floats kept = exponential(tops[at] - top);
                    tops[at] = top, totals[at] = totals[at] * kept + total;
                    for (long lane = 0; start && lane < LANES; lane++)
                        for (long column = 0; kept[lane] != 1 && column < value_dim; column += LANES) {
                            float* sum = sums + (at * LANES + lane) * value_dim + column;
                            store(sum, load(sum, value_dim - column) * kept[lane], value_dim - column);
                        }
                }
                const Term<T> weighted{powers, 1, ROWS, values + start * value_dim, value_dim, 1, count};
                one_product(weighted, rows, value_dim, sums, value_dim, start ? sums : nullptr);
            }
            for (long row = 0; row < rows; row++) {
                const float total = totals[row / LANES][row % LANES];
                task.scatter_row(output, sums + row * value_dim, first + row, value_dim, 1 / total);
                lse[task.place(first + row)] = tops[row / LANES][row % LANES] + std::log(total);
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
    const float scale = by;
    for_tasks<T>(threads, shares, *sizes, [=](const Task<T>& task) {
        static thread_local Scratch scratch[9];
        const T* keys = task.gather_keys(scratch[0], key, key_rows, dim);
        const T* values = task.gather_keys(scratch[1], value, key_rows, value_dim);
        T *queries = scratch[2].of<T>(ROWS * dim), *grads = scratch[3].of<T>(ROWS * value_dim);
        T *probabilities = scratch[4].of<T>(KEYS * ROWS), *grad_scores = scratch[5].of<T>(KEYS * ROWS);
        float *scores = scratch[6].of<float>(KEYS * ROWS), *grad_probabilities = scratch[7].of<float>(KEYS * ROWS);
        float* grad_queries = scratch[8].of<float>(ROWS * dim);
        const long first_sum = task.key_head * all_keys + task.share.first_sum;
        float *grad_keys = key_sums + first_sum * dim, *grad_values = value_sums + first_sum * value_dim;
        std::fill_n(grad_keys, task.share.keys * dim, 0.f);
        std::fill_n(grad_values, task.share.keys * value_dim, 0.f);
        for (long first = task.share.part * ROWS; first < task.rows(); first += task.share.parts * ROWS) {
            const long rows = task.rows_from(first), vectors = divide_up(rows, LANES), padded = vectors * LANES;
            const long seen = task.last_seen(first + rows - 1) + 1;
            task.gather_rows(queries, query, first, dim);
            task.gather_rows(grads, grad, first, value_dim);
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
                const T *own_keys = keys + start * dim, *own_values = values + start * value_dim;
                one_product<T>({own_keys, dim, 1, queries, 1, dim, dim}, count, padded, scores, ROWS);
                one_product<T>({own_values, value_dim, 1, grads, 1, value_dim, value_dim}, count, padded,
                               grad_probabilities, ROWS);
                for (long key = 0; key < count; key++)
                    for (long at = 0, place = key * ROWS; at < vectors; at++, place += LANES) {
                        const Floats power = exponential(load(scores + place) * scale - lses[at]);
                        const Floats probability = horizons[at] < int(start + key) ? Floats{} : power;
                        store(probabilities + place, probability);
                        store(grad_scores + place,
                              probability * (load(grad_probabilities + place) - means[at]) * scale);
                    }
                float *to_keys = grad_keys + start * dim, *to_values = grad_values + start * value_dim;
                one_product<T>({probabilities, ROWS, 1, grads, value_dim, 1, padded}, count, value_dim, to_values,
                               value_dim, to_values);
                one_product<T>({grad_scores, ROWS, 1, queries, dim, 1, padded}, count, dim, to_keys, dim, to_keys);
                one_product<T>({grad_scores, 1, ROWS, own_keys, dim, 1, count}, rows, dim, grad_queries, dim,
                               start ? grad_queries : nullptr);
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
