// A whole decoder layer of Llama's form, forward and backward, from the other kernels:
//
//     middle = x + attention(norm(x));    output = middle + mlp(norm(middle))
//
// The gated activation and the residual sums are made as a product's results come, and cost no pass over memory.

#include "attention.cpp"
#include "elementwise.cpp"
#include "linear.cpp"

namespace {

// Tensors are contiguous. layer.py lists them in this order.
template <class T>
struct DecoderLayer {
    const T *x, *cos, *sin;
    const float *first_gain, *second_gain;
    // What the forward pass keeps for the backward pass.
    T *first_normed, *query, *key, *value, *attended, *middle, *second_normed, *gate, *up;
    T *qkv_low, *o_low, *gate_up_low, *down_low;
    float *first_inverse_rms, *second_inverse_rms, *lse;
};

// `work` takes a place in `output`, and a number of values. It also uses `others` at those places.
template <class T, class Work>
Finish<T> finishing(T* output, std::initializer_list<const T*> others, Work work) {
    Finish<T> finish{[=](T* first, long count) { work(first - output, count); }};
    for (const T* other : others) finish.distances.push_back(intptr_t(other) - intptr_t(output));
    return finish;
}

template <class T>
Finish<T> adding(T* output, const T* residual) {
    return finishing(output, {residual}, [=](long start, long width) {
        for_vectors(width, [=](long at, long count) {
            store(output + start + at, load(output + start + at, count) + load(residual + start + at, count), count);
        });
    });
}

template <class T>
void rotate_both(long threads, const DecoderLayer<T>& layer, const Sizes& sizes, long rows, T* query, T* key,
                 float direction) {
    const long dim = sizes.dim, heads = sizes.key_heads * sizes.group;
    for_rows(threads, rows, heads * dim, [&](long row, long start) {
        const T *cos = layer.cos + row * dim, *sin = layer.sin + row * dim;
        T* own_key = key + row * sizes.key_heads * dim;
        rotate_row(query + start, cos, sin, query + start, heads, dim, direction);
        rotate_row(own_key, cos, sin, own_key, sizes.key_heads, dim, direction);
    });
}

template <class T>
using Group = const Layers<T>*;

template <class T>
void layer_forward(long threads, const DecoderLayer<T>* tensors, Group<T> qkv, Group<T> o, Group<T> gate_up,
                   Group<T> down, const Share* shares, const Sizes* sizes, const long* key_rows, double scale,
                   long is_gelu, double first_eps, double second_eps, T* output) {
    const DecoderLayer<T>& layer = *tensors;
    const long rows = qkv->rows, width = qkv->inputs;
    Sums sums(threads);

    T* const projected[] = {layer.query, layer.key, layer.value};
    norm(threads, layer.x, layer.first_gain, layer.first_normed, layer.first_inverse_rms, rows, width, first_eps);
    qkv->add_outputs(sums, layer.first_normed, layer.qkv_low, projected);
    sums.run();
    rotate_both(threads, layer, *sizes, rows, layer.query, layer.key, 1);
    attend(threads, shares, sizes, key_rows, layer.query, layer.key, layer.value, layer.attended, layer.lse, scale);
    o->add_outputs(sums, layer.attended, layer.o_low, &layer.middle, adding(layer.middle, layer.x));
    sums.run();

    T *const wide[] = {layer.gate, layer.up}, *product = sums.memory<T>(rows * down->inputs);
    const auto gate = gating(layer.gate, layer.up, product, Activation(is_gelu));
    norm(threads, layer.middle, layer.second_gain, layer.second_normed, layer.second_inverse_rms, rows, width,
         second_eps);
    gate_up->add_outputs(sums, layer.second_normed, layer.gate_up_low, wide,
                         finishing(layer.up, {layer.gate, product}, gate));
    sums.run();
    down->add_outputs(sums, product, layer.down_low, &output, adding(output, layer.middle));
    sums.run();
}

// From the gradient of the MLP's output to that of its input.
template <class T>
void mlp_backward(long threads, const DecoderLayer<T>& layer, Group<T> gate_up, Group<T> down, Activation activation,
                  const T* grad, T* grad_normed) {
    Sums sums(threads);
    const long rows = down->rows, size = rows * down->inputs;
    T *product = sums.memory<T>(size), *const wide[] = {sums.memory<T>(size), sums.memory<T>(size)};
    T *down_low = sums.memory<T>(rows * down->ranks), *gate_up_low = sums.memory<T>(rows * gate_up->ranks);
    const auto gate = gating_backward(product, layer.gate, layer.up, wide[0], wide[1], activation);
    down->add_input_gradient(sums, &grad, product, down_low,
                             finishing(product, {layer.gate, layer.up, wide[0], wide[1]}, gate));
    sums.run();
    gate_up->add_input_gradient(sums, wide, grad_normed, gate_up_low);
    gate_up->add_weight_gradients(sums, wide, layer.second_normed, layer.gate_up_low, gate_up_low);
    down->add_weight_gradients(sums, &grad, product, layer.down_low, down_low);
    sums.run();
}

// Without `grad_x`, the first norm gets no gradient either. `all_keys` is of all shares.
template <class T>
void layer_backward(long threads, const DecoderLayer<T>* tensors, Group<T> qkv, Group<T> o, Group<T> gate_up,
                    Group<T> down, const Share* shares, const Sizes* sizes, const long* key_rows, double scale,
                    long is_gelu, long all_keys, const T* grad, T* grad_x, float* first_grad_gains,
                    float* second_grad_gains, long together) {
    const DecoderLayer<T>& layer = *tensors;
    const long rows = qkv->rows, width = qkv->inputs, key_width = sizes->key_heads * sizes->dim;
    Sums sums(threads);

    T* grad_middle = sums.memory<T>(rows * width);
    mlp_backward(threads, layer, gate_up, down, Activation(is_gelu), grad, grad_middle);
    norm_backward(threads, grad_middle, layer.middle, layer.second_gain, layer.second_inverse_rms, grad_middle,
                  second_grad_gains, rows, width, together, grad);

    T *grad_attended = sums.memory<T>(rows * o->inputs), *o_low = sums.memory<T>(rows * o->ranks);
    o->add_input_gradient(sums, &grad_middle, grad_attended, o_low);
    o->add_weight_gradients(sums, &grad_middle, layer.attended, layer.o_low, o_low);
    sums.run();

    T* const projected[] = {sums.memory<T>(rows * o->inputs), sums.memory<T>(rows * key_width),
                            sums.memory<T>(rows * key_width)};
    float *of_keys = sums.memory<float>(all_keys * key_width), *of_values = sums.memory<float>(all_keys * key_width);
    attend_backward(threads, shares, sizes, key_rows, layer.query, layer.key, layer.value, layer.attended, layer.lse,
                    grad_attended, projected[0], of_keys, of_values, all_keys, scale);
    sum_shares(threads, shares, sizes, key_rows, of_keys, projected[1], rows, all_keys, sizes->dim);
    sum_shares(threads, shares, sizes, key_rows, of_values, projected[2], rows, all_keys, sizes->dim);
    rotate_both(threads, layer, *sizes, rows, projected[0], projected[1], -1);

    T* qkv_low = sums.memory<T>(rows * qkv->ranks);
    qkv->add_input_gradient(sums, projected, grad_x, qkv_low);
    qkv->add_weight_gradients(sums, projected, layer.first_normed, layer.qkv_low, qkv_low);
    sums.run();
    if (grad_x)
        norm_backward(threads, grad_x, layer.x, layer.first_gain, layer.first_inverse_rms, grad_x, first_grad_gains,
                      rows, width, together, grad_middle);
}

}  // namespace

EXPORT(layer_forward)
EXPORT(layer_backward)
