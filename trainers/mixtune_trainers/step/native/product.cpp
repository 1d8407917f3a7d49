// One sum of matrix products.

#include "blocks.h"

namespace {

template <class T, class Out>
void one_sum(long threads, const Term<T>* terms, long count, long rows, long columns, Out* output, bool adds) {
    Sums sums(threads);
    sums.add(Sum<T, Out>{{terms, terms + count}, rows, columns, {output, columns}, adds});
    sums.run();
}

template <class T>
void product(long threads, const Term<T>* terms, long count, long rows, long columns, T* output) {
    one_sum(threads, terms, count, rows, columns, output, false);
}

template <class T>
void add_product(long threads, const Term<T>* terms, long count, long rows, long columns, float* total) {
    one_sum(threads, terms, count, rows, columns, total, true);
}

}  // namespace

EXPORT(product)
EXPORT(add_product)
