// The three passes of `step/products.py` over linear layers that read one input, with their adapters.
//
// Tensors are contiguous. Adapters and their gradients are in fp32. `low` and `grad_low` are [rows, sum of ranks].
#pragma once

#include "blocks.h"

namespace {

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

// weight: [outputs, inputs]; a: [rank, inputs]; b: [outputs, rank]. A layer without an adapter has rank 0, and a
// gradient that is not needed has no memory.
template <class T>
struct Layer {
    long outputs, rank, first_rank;
    double scale;
    const T* weight;
    const float *a, *b;
    T* grad_weight;
    float *grad_a, *grad_b;

    const T* cast_b(Sums& sums) const {
        if constexpr (std::is_same_v<T, float>) {
            return b;
        } else {
            T* copy = sums.memory<T>(outputs * rank);
            copy_scaled(copy, b, outputs * rank, 1);
            return copy;
        }
    }
};

// Layers that read one input. `states` and `grads` hold a [rows, outputs] for each. A method leaves its last sums for
// the caller to run, who may add others.
template <class T>
struct Layers {
    long rows, inputs, ranks, count;
    Layer<T> first[];

    const Layer<T>* begin() const { return first; }
    const Layer<T>* end() const { return first + count; }

    // `finish` is for the last layer's output, and may read those of the others.
    void add_outputs(Sums& sums, const T* x, T* low, T* const* states, Finish<T> finish = {}) const {
        if (ranks) sums.add(Sum<T, T>{{{x, inputs, 1, stacked_a(sums), 1, inputs, inputs}}, rows, ranks, {low, ranks}});
        sums.run();
        for (const Layer<T>& layer : *this) {
            Sum<T, T> output{
                {{x, inputs, 1, layer.weight, 1, inputs, inputs}}, rows, layer.outputs, {*states++, layer.outputs}};
            if (layer.rank)
                output.terms.push_back(
                    {low + layer.first_rank, ranks, 1, layer.cast_b(sums), 1, layer.rank, layer.rank});
            if (finish.work && &layer + 1 == end()) {
                sums.run();
                output.finish = finish;
            }
            sums.add(output);
        }
    }

    // Without `grad_x`, only `grad_low`.
    void add_input_gradient(Sums& sums, const T* const* grads, T* grad_x, T* grad_low, Finish<T> finish = {}) const {
        Sum<T, T> input{{}, rows, inputs, {grad_x, inputs}, false, finish};
        for (const Layer<T>& layer : *this) {
            const T* grad = *grads++;
            input.terms.push_back({grad, layer.outputs, 1, layer.weight, inputs, 1, layer.outputs});
            if (layer.rank)
                sums.add(Sum<T, T>{{{grad, layer.outputs, 1, layer.cast_b(sums), layer.rank, 1, layer.outputs}},
                                   rows,
                                   layer.rank,
                                   {grad_low + layer.first_rank, ranks}});
        }
        sums.run();
        if (!grad_x) return;
        if (ranks) input.terms.push_back({grad_low, ranks, 1, stacked_a(sums), inputs, 1, ranks});
        sums.add(input);
    }

    void add_weight_gradients(Sums& sums, const T* const* grads, const T* x, const T* low, const T* grad_low) const {
        float* of_a = sums.memory<float>(ranks * inputs);
        if (ranks) sums.add(Sum<T, float>{{{grad_low, 1, ranks, x, inputs, 1, rows}}, ranks, inputs, {of_a, inputs}});
        for (const Layer<T>& layer : *this) {
            const T* grad = *grads++;
            if (layer.grad_weight)
                sums.add(Sum<T, T>{{{grad, 1, layer.outputs, x, inputs, 1, rows}},
                                   layer.outputs,
                                   inputs,
                                   {layer.grad_weight, inputs}});
            if (layer.grad_a)
                sums.then([this, &layer, of_a] {
                    copy_scaled(layer.grad_a, of_a + layer.first_rank * inputs, layer.rank * inputs, layer.scale);
                });
            if (layer.grad_b) {
                float* of_b = sums.memory<float>(layer.rank * layer.outputs);
                sums.add(Sum<T, float>{{{low + layer.first_rank, 1, ranks, grad, layer.outputs, 1, rows}},
                                       layer.rank,
                                       layer.outputs,
                                       {of_b, layer.outputs}});
                sums.then([&layer, of_b] { copy_transposed(layer.grad_b, of_b, layer.rank, layer.outputs); });
            }
        }
    }

    // [ranks, inputs], scaled.
    const T* stacked_a(Sums& sums) const {
        T* stacked = sums.memory<T>(ranks * inputs);
        for (const Layer<T>& layer : *this)
            copy_scaled(stacked + layer.first_rank * inputs, layer.a, layer.rank * inputs, layer.scale);
        return stacked;
    }
};

template <class T>
void linear_outputs(long threads, const Layers<T>* layers, const T* x, T* low, T* const* states) {
    Sums sums(threads);
    layers->add_outputs(sums, x, low, states);
    sums.run();
}

template <class T>
void linear_input_gradient(long threads, const Layers<T>* layers, const T* const* grads, T* grad_x, T* grad_low) {
    Sums sums(threads);
    layers->add_input_gradient(sums, grads, grad_x, grad_low);
    sums.run();
}

template <class T>
void linear_weight_gradients(long threads, const Layers<T>* layers, const T* const* grads, const T* x, const T* low,
                             const T* grad_low) {
    Sums sums(threads);
    layers->add_weight_gradients(sums, grads, x, low, grad_low);
    sums.run();
}

}  // namespace

EXPORT(linear_outputs)
EXPORT(linear_input_gradient)
EXPORT(linear_weight_gradients)
