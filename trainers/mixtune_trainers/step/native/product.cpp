// Divides a sum of matrix products into blocks, which the threads take as they become free. No thread sums another's
// part of the depth, so the result does not depend on their number.

#include "product.h"

#include <unistd.h>

#include <type_traits>

namespace {

// A block takes the depth in parts. Short parts leave room in the cache for a wide block, which copies the left factor
// less often and reads longer stretches of the right one.
constexpr long LONG_PART = 1024, SHORT_PART = 256;
constexpr long MOST_ROWS = 1024, FEW_ROWS = 400;
const long PANELS_BYTES = std::clamp(sysconf(_SC_LEVEL2_CACHE_SIZE) / 2, 256L << 10, 512L << 10);

// Steps `first` to `end` of the terms, laid end to end.
template <class T>
std::vector<Term<T>> part_of(const Term<T>* terms, long count, long first, long end) {
    std::vector<Term<T>> part;
    for (long at = 0; at < count; at++) {
        Term<T> term = terms[at];
        const long start = steps_of(terms, at), skipped = std::max(first - start, 0L) * PER_STEP<T>;
        term.depth = std::min(term.depth, (end - start) * PER_STEP<T>) - skipped;
        term.left += skipped * term.left_depth;
        term.right += skipped * term.right_depth;
        if (term.depth > 0) part.push_back(term);
    }
    return part;
}

// The size of the fewest equal parts of at most about `most`, in whole units.
long even_size(long count, long most, long unit) {
    return divide_up(divide_up(count, divide_up(count, std::max(most, unit))), unit) * unit;
}

template <class T, class Out>
void in_blocks(long threads, const Term<T>* terms, long count, long rows, long columns, Out* output, bool adds) {
    const long steps = steps_of(terms, count);
    const bool copies_much = terms[0].left_depth != 1 || (rows < FEW_ROWS && terms[0].right_column == 1);
    const long part_steps = even_size(steps, copies_much ? SHORT_PART : LONG_PART, 1);
    long width = even_size(columns, PANELS_BYTES / (4 * part_steps) / PANEL * PANEL, PANEL);
    long height = even_size(rows, MOST_ROWS, TILE_ROWS);
    auto blocks = [&] { return divide_up(rows, height) * divide_up(columns, width); };
    // A few blocks must come out even among the threads.
    while (blocks() < 4 * threads && blocks() % threads && (height > BAND || width > PANEL)) {
        if (height > BAND && (height >= width || width <= PANEL))
            height = even_size(rows, height - TILE_ROWS, TILE_ROWS);
        else
            width = even_size(columns, width - PANEL, PANEL);
    }
    const long down = divide_up(rows, height), total = blocks();
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (rows * columns * steps > 1 << 18)
    for (long number = 0; number < total; number++) {
        static thread_local Scratch for_sums;
        const long row = number % down * height, column = number / down * width;
        const Block block{row, std::min(height, rows - row), column, std::min(width, columns - column)};
        const Output<Out> own{output + row * columns + column, columns};
        Output<float> sums{}, before{};
        if constexpr (std::is_same_v<Out, float>)
            sums = own;
        else if (part_steps < steps)
            sums = {for_sums.of<float>(height * width), width};
        if (adds) before = sums;
        for (long first = 0; first < steps; first += part_steps, before = sums) {
            const auto part = part_of(terms, count, first, first + part_steps);
            if (first + part_steps < steps)
                multiply(part.data(), part.size(), block, before, sums);
            else
                multiply(part.data(), part.size(), block, before, own);
        }
    }
}

template <class T>
void product(long threads, const Term<T>* terms, long count, long rows, long columns, T* output) {
    in_blocks(threads, terms, count, rows, columns, output, false);
}

template <class T>
void add_product(long threads, const Term<T>* terms, long count, long rows, long columns, float* total) {
    in_blocks(threads, terms, count, rows, columns, total, true);
}

}  // namespace

EXPORT(product)
EXPORT(add_product)
