// The three passes of `step/products.py` over linear layers that read one input, with their adapters.
//
// Tensors are contiguous. Adapters and their gradients are in fp32. `low` and `grad_low` are [rows, sum of ranks].

#include <utility>

#include "blocks.h"

namespace {

// weight: [outputs, inputs]; a: [rank, inputs]; b: [outputs, rank]; states: [rows, outputs], the layer's output or
// its gradient. A layer without an adapter has rank 0, and a gradient that is not needed has no memory.
template <class T>
struct Layer {
    long outputs, rank, first_rank;
    double scale;
    const T* weight;
    const float *a, *b;
    T *states, *grad_weight;
    float *grad_a, *grad_b;
};

template <class T>
void copy_scaled(T* to, const float* from, long count, float scale) {
    for (long at = 0; at < count; at += LANES) store(to + at, load(from + at, count - at) * scale, count - at);
}

// from: [rows, columns].
void copy_transposed(float* to, const float* from, long rows, long columns) {
    for (long column = 0; column < columns; column += LANES)
        for (long row = 0; row < rows; row += LANES) {
            Floats square[LANES];
#pragma GCC unroll 16
            for (long at = 0; at < LANES; at++)
                square[at] = load(from + (row + at) * columns + column, row + at < rows ? columns - column : 0);
            transpose(square);
#pragma GCC unroll 16
            for (long at = 0; at < LANES; at++)
                if (column + at < columns) store(to + (column + at) * rows + row, square[at], rows - row);
        }
}

template <class T>
struct Layers {
    long rows, inputs, ranks, count;
    Layer<T> first[];

    const Layer<T>* begin() const { return first; }
    const Layer<T>* end() const { return first + count; }

    // [ranks, inputs], scaled.
    const T* stacked_a(Scratch& scratch) const {
        T* stacked = scratch.of<T>(ranks * inputs);
        for (const Layer<T>& layer : *this)
            copy_scaled(stacked + layer.first_rank * inputs, layer.a, layer.rank * inputs, layer.scale);
        return stacked;
    }

    // Each layer's b, as T.
    std::vector<const T*> each_b(Scratch& scratch) const {
        std::vector<const T*> each;
        if constexpr (std::is_same_v<T, float>) {
            for (const Layer<T>& layer : *this) each.push_back(layer.b);
        } else {
            T* copy = scratch.of<T>(size_of_b());
            for (const Layer<T>& layer : *this) {
                copy_scaled(copy, layer.b, layer.outputs * layer.rank, 1);
                each.push_back(std::exchange(copy, copy + layer.outputs * layer.rank));
            }
        }
        return each;
    }

    long size_of_b() const {
        long size = 0;
        for (const Layer<T>& layer : *this) size += layer.outputs * layer.rank;
        return size;
    }
};

thread_local Scratch for_a, for_b;

template <class T>
void linear_outputs(long threads, const Layers<T>* given, const T* x, T* low) {
    const Layers<T>& layers = *given;
    const long rows = layers.rows, inputs = layers.inputs, ranks = layers.ranks;
    Sums<T, T> lows(threads), outputs(threads);
    if (ranks) lows.add({{x, inputs, 1, layers.stacked_a(for_a), 1, inputs, inputs}}, rows, ranks, {low, ranks});
    const auto each_b = layers.each_b(for_b);
    for (const Layer<T>& layer : layers) {
        std::vector<Term<T>> terms{{x, inputs, 1, layer.weight, 1, inputs, inputs}};
        if (layer.rank)
            terms.push_back(
                {low + layer.first_rank, ranks, 1, each_b[&layer - layers.first], 1, layer.rank, layer.rank});
        outputs.add(terms, rows, layer.outputs, {layer.states, layer.outputs});
    }
    lows.run();
    outputs.run();
}

// Without `grad_x`, only `grad_low`.
template <class T>
void linear_input_gradient(long threads, const Layers<T>* given, T* grad_x, T* grad_low) {
    const Layers<T>& layers = *given;
    const long rows = layers.rows, inputs = layers.inputs, ranks = layers.ranks;
    Sums<T, T> lows(threads), input(threads);
    std::vector<Term<T>> terms;
    const auto each_b = layers.each_b(for_b);
    for (const Layer<T>& layer : layers) {
        terms.push_back({layer.states, layer.outputs, 1, layer.weight, inputs, 1, layer.outputs});
        if (layer.rank)
            lows.add({{layer.states, layer.outputs, 1, each_b[&layer - layers.first], layer.rank, 1, layer.outputs}},
                     rows, layer.rank, {grad_low + layer.first_rank, ranks});
    }
    if (ranks) terms.push_back({grad_low, ranks, 1, layers.stacked_a(for_a), inputs, 1, ranks});
    if (grad_x) input.add(terms, rows, inputs, {grad_x, inputs});
    lows.run();
    input.run();
}

template <class T>
void linear_weight_gradients(long threads, const Layers<T>* given, const T* x, const T* low, const T* grad_low) {
    const Layers<T>& layers = *given;
    const long rows = layers.rows, inputs = layers.inputs, ranks = layers.ranks;
    float *of_a = for_a.of<float>(ranks * inputs), *of_b = for_b.of<float>(layers.size_of_b());
    Sums<T, T> weights(threads);
    Sums<T, float> adapters(threads);
    if (ranks) adapters.add({{grad_low, 1, ranks, x, inputs, 1, rows}}, ranks, inputs, {of_a, inputs});
    float* next = of_b;
    for (const Layer<T>& layer : layers) {
        if (layer.grad_weight)
            weights.add({{layer.states, 1, layer.outputs, x, inputs, 1, rows}}, layer.outputs, inputs,
                        {layer.grad_weight, inputs});
        if (layer.grad_b)
            adapters.add({{low + layer.first_rank, 1, ranks, layer.states, layer.outputs, 1, rows}}, layer.rank,
                         layer.outputs, {std::exchange(next, next + layer.outputs * layer.rank), layer.outputs});
    }
    weights.run();
    adapters.run();
    for (const Layer<T>& layer : layers) {
        if (layer.grad_a) copy_scaled(layer.grad_a, of_a + layer.first_rank * inputs, layer.rank * inputs, layer.scale);
        if (layer.grad_b)
            copy_transposed(layer.grad_b, std::exchange(of_b, of_b + layer.outputs * layer.rank), layer.rank,
                            layer.outputs);
    }
}

}  // namespace

EXPORT(linear_outputs)
EXPORT(linear_input_gradient)
EXPORT(linear_weight_gradients)
