// Divides sums of matrix products into blocks, which the threads take as they become free. No thread sums another's
// part of the depth, so the result does not depend on their number.
#pragma once

#include <unistd.h>

#include <type_traits>

#include "product.h"

// A block takes the depth in parts. Short parts leave room in the cache for a wide block, which copies the left factor
// less often and reads longer stretches of the right one.
constexpr long LONG_PART = 1024, SHORT_PART = 256;
constexpr long MOST_ROWS = 1024, FEW_ROWS = 400;
const long PANELS_BYTES = std::clamp(sysconf(_SC_LEVEL2_CACHE_SIZE) / 2, 256L << 10, 512L << 10);

// Steps `first` to `end` of the terms, laid end to end.
template <class T>
std::vector<Term<T>> part_of(const std::vector<Term<T>>& terms, long first, long end) {
    std::vector<Term<T>> part;
    for (size_t at = 0; at < terms.size(); at++) {
        Term<T> term = terms[at];
        const long start = steps_of(terms.data(), at), skipped = std::max(first - start, 0L) * PER_STEP<T>;
        term.depth = std::min(term.depth, (end - start) * PER_STEP<T>) - skipped;
        term.left += skipped * term.left_depth;
        term.right += skipped * term.right_depth;
        if (term.depth > 0) part.push_back(term);
    }
    return part;
}

// The size of the fewest equal parts of at most about `most`, in whole units.
inline long even_size(long count, long most, long unit) {
    return divide_up(divide_up(count, divide_up(count, std::max(most, unit))), unit) * unit;
}

// Sums that do not depend on each other. The threads are woken once for all of them.
template <class T, class Out>
class Sums {
  public:
    explicit Sums(long threads) : threads(threads) {}

    // Only an output in fp32 can be added to.
    void add(std::vector<Term<T>> terms, long rows, long columns, Output<Out> output, bool adds = false) {
        const long steps = steps_of(terms.data(), terms.size());
        const bool copies_much = terms[0].left_depth != 1 || (rows < FEW_ROWS && terms[0].right_column == 1);
        const long part_steps = even_size(steps, copies_much ? SHORT_PART : LONG_PART, 1);
        long width = even_size(columns, PANELS_BYTES / (4 * part_steps) / PANEL * PANEL, PANEL);
        long height = even_size(rows, MOST_ROWS, TILE_ROWS);
        auto count = [&] { return divide_up(rows, height) * divide_up(columns, width); };
        // A few blocks must come out even among the threads.
        while (count() < 4 * threads && count() % threads && (height > BAND || width > PANEL)) {
            if (height > BAND && (height >= width || width <= PANEL))
                height = even_size(rows, height - TILE_ROWS, TILE_ROWS);
            else
                width = even_size(columns, width - PANEL, PANEL);
        }
        for (long column = 0; column < columns; column += width)
            for (long row = 0; row < rows; row += height)
                tasks.push_back(
                    {sums.size(), {row, std::min(height, rows - row), column, std::min(width, columns - column)}});
        sums.push_back({std::move(terms), output, steps, part_steps, adds});
        work += rows * columns * steps;
    }

    void run() const {
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (work > 1 << 18)
        for (size_t at = 0; at < tasks.size(); at++) compute(sums[tasks[at].sum], tasks[at].block);
    }

  private:
    struct Sum {
        std::vector<Term<T>> terms;
        Output<Out> output;
        long steps, part_steps;
        bool adds;
    };

    struct Task {
        size_t sum;
        Block block;
    };

    static void compute(const Sum& sum, Block block) {
        static thread_local Scratch for_totals;
        const Output<Out> own = sum.output.from(block.row, block.column);
        Output<float> totals{}, before{};
        if constexpr (std::is_same_v<Out, float>)
            totals = own;
        else if (sum.part_steps < sum.steps)
            totals = {for_totals.of<float>(block.rows * block.columns), block.columns};
        if (sum.adds) before = totals;
        for (long first = 0; first < sum.steps; first += sum.part_steps, before = totals) {
            const auto part = part_of(sum.terms, first, first + sum.part_steps);
            if (first + sum.part_steps < sum.steps)
                multiply(part.data(), part.size(), block, before, totals);
            else
                multiply(part.data(), part.size(), block, before, own);
        }
    }

    long threads, work = 0;
    std::vector<Sum> sums;
    std::vector<Task> tasks;
};
