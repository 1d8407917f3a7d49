// The functions of `step/kernels.py`, each in one pass over memory and in fp32 throughout. Tensors are contiguous.
#pragma once

#include "vectors.h"

namespace {

constexpr long VALUES_AT_ONCE = 1 << 15;

template <class Work>
void for_rows(long threads, long rows, long width, Work work) {
    const long together = divide_up(VALUES_AT_ONCE, width);
#pragma omp parallel for schedule(guided, together) num_threads(threads) if (rows > together)
    for (long row = 0; row < rows; row++) work(row, row * width);
}

// `work` gets the place of each vector, and how many values are left from there on.
template <class Work>
inline void for_vectors(long width, Work work) {
    long at = 0;
    for (; at + LANES <= width; at += LANES) work(at, LANES);
    if (at < width) work(at, width - at);
}

// A `direction` of -1 gives the gradient. `output` may be `states`.
template <class T>
void rotate_row(const T* states, const T* cos, const T* sin, T* output, long heads, long dim, float direction) {
    const long half = dim / 2;
    for (long head = 0; head < heads; head++, states += dim, output += dim)
        for_vectors(half, [=](long at, long count) {
            const Floats low = load(states + at, count), high = load(states + half + at, count);
            const Floats sine = load(sin + at, count) * direction;
            store(output + at, low * load(cos + at, count) - high * sine, count);
            store(output + half + at, high * load(cos + half + at, count) + low * sine, count);
        });
}

template <class T>
void rotate(long threads, const T* states, const T* cos, const T* sin, T* output, long rows, long heads, long dim) {
    for_rows(threads, rows, heads * dim, [=](long row, long start) {
        rotate_row(states + start, cos + row * dim, sin + row * dim / 2, output + start, heads, dim, 1);
    });
}

// Both activations are x sigmoid(a x + b x^3).
struct Activation {
    float a, b;

    explicit Activation(bool is_gelu) : a(is_gelu ? 1.5957691216f : 1), b(is_gelu ? 0.044715f * a : 0) {}
    Floats sigmoid(Floats x) const {
        return 1 / (1 + power_of_two(smaller(all(128), x * (-LOG2_E * a - LOG2_E * b * (x * x)))));
    }
    Floats slope(Floats x, Floats sigmoid) const { return sigmoid * (1 + x * (1 - sigmoid) * (a + 3 * b * x * x)); }
};

// This and the next give work on `width` values from `start` on.
template <class T>
auto gating(const T* gate, const T* up, T* output, Activation activation) {
    return [=](long start, long width) {
        for_vectors(width, [=](long at, long count) {
            const Floats x = load(gate + start + at, count);
            store(output + start + at, x * activation.sigmoid(x) * load(up + start + at, count), count);
        });
    };
}

// The product takes the place of `grad`.
template <class T>
auto gating_backward(T* grad, const T* gate, const T* up, T* grad_gate, T* grad_up, Activation activation) {
    return [=](long start, long width) {
        for_vectors(width, [=](long at, long count) {
            at += start;
            const Floats x = load(gate + at, count), factor = load(up + at, count), outer = load(grad + at, count);
            const Floats sigmoid = activation.sigmoid(x), activated = x * sigmoid;
            store(grad_gate + at, outer * factor * activation.slope(x, sigmoid), count);
            store(grad_up + at, outer * activated, count);
            store(grad + at, activated * factor, count);
        });
    };
}

template <class T>
void gated(long threads, const T* gate, const T* up, T* output, long rows, long width, long is_gelu) {
    const auto work = gating(gate, up, output, Activation(is_gelu));
    for_rows(threads, rows, width, [=](long, long start) { work(start, width); });
}

template <class T>
void gated_backward(long threads, T* grad, const T* gate, const T* up, T* grad_gate, T* grad_up, long rows, long width,
                    long is_gelu) {
    const auto work = gating_backward(grad, gate, up, grad_gate, grad_up, Activation(is_gelu));
    for_rows(threads, rows, width, [=](long, long start) { work(start, width); });
}

template <class T>
void norm(long threads, const T* x, const float* gain, T* output, float* inverse_rms, long rows, long width,
          double eps) {
    for_rows(threads, rows, width, [=](long row, long start) {
        Floats squares{};
        for_vectors(width,
                    [&](long at, long count) { squares += load(x + start + at, count) * load(x + start + at, count); });
        const float inverse = inverse_rms[row] = 1 / std::sqrt(sum_of(squares) / width + float(eps));
        for_vectors(width, [=](long at, long count) {
            store(output + start + at, load(x + start + at, count) * inverse * load(gain + at, count), count);
        });
    });
}

// Each `together` rows add the gain's gradient to their own row of `grad_gains`, if there is one. `residual` is
// added to the result, if there is one. `grad_x` may be `grad`.
template <class T>
void norm_backward(long threads, const T* grad, const T* x, const float* gain, const float* inverse_rms, T* grad_x,
                   float* grad_gains, long rows, long width, long together, const T* residual) {
    for_rows(threads, divide_up(rows, together), together * width, [=](long part, long) {
        for (long row = part * together; row < std::min(rows, (part + 1) * together); row++) {
            const long start = row * width;
            const float inverse = inverse_rms[row];
            Floats products{};
            for_vectors(width, [&](long at, long count) {
                const Floats product = load(grad + start + at, count) * load(x + start + at, count);
                products += product * load(gain + at, count);
                if (!grad_gains) return;
                float* own = grad_gains + part * width + at;
                store(own, load(own, count) + product * inverse, count);
            });
            const float correction = sum_of(products) * inverse * inverse * inverse / width;
            for_vectors(width, [=](long at, long count) {
                Floats direct = load(grad + start + at, count) * load(gain + at, count) * inverse;
                if (residual) direct += load(residual + start + at, count);
                store(grad_x + start + at, direct - load(x + start + at, count) * correction, count);
            });
        }
    });
}

// The gradient takes the place of the logits.
template <class T>
void cross_entropy(long threads, T* logits, const long* labels, float* losses, long rows, long width, double by) {
    const float scale = by;
    for_rows(threads, rows, width, [=](long row, long start) {
        static thread_local Scratch for_powers;
        float* powers = for_powers.of<float>(width + LANES);
        auto scores = [=](long at, long count) {
            const Floats scaled = load(logits + start + at, count) * scale;
            return count < LANES ? lanes_below(count) ? scaled : all(-INFINITY) : scaled;
        };
        Floats tops = all(-INFINITY);
        for_vectors(width, [&](long at, long count) { tops = larger(tops, scores(at, count)); });
        float top = -INFINITY;
        for (long lane = 0; lane < LANES; lane++) top = std::max(top, tops[lane]);
        double total = 0;
        for (long first = 0; first < width; first += 1024) {  // In fp32 a long sum would lose its small terms.
            Floats sums{};
            for_vectors(std::min(1024L, width - first), [&](long at, long count) {
                const Floats power = power_of_two((scores(first + at, count) - top) * LOG2_E);
                store(powers + first + at, power);
                sums += power;
            });
            total += sum_of(sums);
        }
        losses[row] = std::log(total) - (scores(labels[row], 1)[0] - top);
        powers[labels[row]] -= total;
        const float factor = scale / total;
        for_vectors(width, [=](long at, long count) { store(logits + start + at, load(powers + at) * factor, count); });
    });
}

}  // namespace

EXPORT(rotate)
EXPORT(gated)
EXPORT(gated_backward)
EXPORT(norm)
EXPORT(norm_backward)
EXPORT(cross_entropy)
