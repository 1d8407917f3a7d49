// Divides sums of matrix products into blocks, which the threads take as they become free. No thread sums another's
// part of the depth, so the result does not depend on their number.
#pragma once

#include <unistd.h>

#include <deque>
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

// A block of a sum. A thread that finds no block left helps with the last part of another's, which may have been
// interrupted.
struct Task {
    Task(size_t sum, Block block) : sum(sum), block(block) {}
    bool needs_help() const { return in_last_part && block.rows - next_row > BAND; }

    size_t sum;
    Block block;
    Output<float> before{};
    std::atomic<bool> in_last_part{false};
    std::atomic<long> next_row{0};  // of the last part
};

template <class T, class Out>
struct Sum {
    std::vector<Term<T>> terms;
    long rows, columns;
    Output<Out> output;
    bool adds = false;  // Only an output in fp32 can be added to.
    Finish<Out> finish = {};

    void compute(Task& task, long part_steps) const {
        static thread_local Scratch for_totals;
        const long steps = steps_of(terms.data(), terms.size()), last = (steps - 1) / part_steps * part_steps;
        const Block block = task.block;
        const Output<Out> own = output.from(block.row, block.column);
        if (!task.in_last_part) {
            Output<float> totals{};
            if constexpr (std::is_same_v<Out, float>)
                totals = own;
            else if (last)
                totals = {for_totals.of<float>(block.rows * block.columns), block.columns};
            if (adds) task.before = totals;
            for (long first = 0; first < last; first += part_steps, task.before = totals) {
                std::atomic<long> next_row{0};
                const auto part = part_of(terms, first, first + part_steps);
                multiply(part.data(), part.size(), block, next_row, task.before, totals);
            }
            task.in_last_part = true;
        }
        const auto part = part_of(terms, last, steps);
        multiply(part.data(), part.size(), block, task.next_row, task.before, own, finish.work ? &finish : nullptr);
    }
};

// Sums that do not depend on each other. The threads are woken once for all of them, and take them in order, so that
// small ones at the end fill the time in which another thread ends a large one.
class Sums {
  public:
    explicit Sums(long threads) : threads(threads) {}

    template <class T, class Out>
    void add(Sum<T, Out> sum) {
        const long rows = sum.rows, columns = sum.columns, steps = steps_of(sum.terms.data(), sum.terms.size());
        const Term<T>& term = sum.terms[0];
        const bool copies_much = term.left_depth != 1 || (rows < FEW_ROWS && term.right_column == 1);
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
                tasks.emplace_back(sums.size(),
                                   Block{row, std::min(height, rows - row), column, std::min(width, columns - column)});
        sums.push_back([sum = std::move(sum), part_steps](Task& task) { sum.compute(task, part_steps); });
        work += rows * columns * steps;
    }

    // For when the sums are made.
    void then(std::function<void()> action) { actions.push_back(std::move(action)); }

    // It lasts as long as this object.
    template <class T>
    T* memory(long count) {
        return scratch.emplace_back().of<T>(count);
    }

    // Makes what was added since the last time.
    void run() {
        std::atomic<size_t> next{0};
#pragma omp parallel num_threads(threads) if (work > 1 << 18)
        {
            for (size_t at; (at = next++) < tasks.size();) sums[tasks[at].sum](tasks[at]);
            for (Task& task : tasks)
                if (task.needs_help()) sums[task.sum](task);
        }
        for (const auto& action : actions) action();
        tasks.clear(), sums.clear(), actions.clear(), work = 0;
    }

  private:
    long threads, work = 0;
    std::vector<std::function<void(Task&)>> sums;
    std::deque<Task> tasks;
    std::vector<std::function<void()>> actions;
    std::deque<Scratch> scratch;
};
