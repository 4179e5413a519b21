#include "partial_sums.cuh"

namespace kstgp::gpu {
namespace {

template <class T>
struct SumJob {
  const T* partials;  // [count, result.rows, result.columns]
  int count;
  int lanes;  // A block takes so many elements, and its other threads take further partials.
  Region<T> result;
};

// Computes result[e] = sum over p of partials[p, e], in float64. Each thread adds every groups-th
// partial sum of one element, and the element's first thread then adds those sums in order.
template <class T>
KSTGP_KERNEL(8)
sum_partials_kernel(SumJob<T> job) {
  auto& sums = hardware::shared<double[kThreads]>();
  const int groups = kThreads / job.lanes, group = threadIdx.x / job.lanes;
  const Index size = job.result.size();
  const unsigned element = blockIdx.x * job.lanes + threadIdx.x % job.lanes;
  double sum = 0;
  if (element < size) {
    for (int partial = group; partial < job.count; partial += groups) {
      sum += job.partials[partial * size + element];
    }
  }
  if (groups > 1) {
    sums[threadIdx.x] = sum;
    __syncthreads();
  }
  if (group > 0 || element >= size) return;
  for (int other = 1; other < groups; ++other) sum += sums[threadIdx.x + other * job.lanes];
  const unsigned columns = job.result.columns;  // The workspace has fewer than 2^31 elements.
  job.result.write(element / columns * job.result.pitch + element % columns, sum);
}

}  // namespace

template <class T>
void sum_partials(const T* partials, int count, const Region<T>& result, const Context& context) {
  const int lanes = count <= 16 ? kThreads : count <= 128 ? kWarp : 8;
  const SumJob<T> job{partials, count, lanes, result};
  launch(sum_partials_kernel<T>, "sum_partials", ceil_div(result.size(), lanes), job, context);
}

template void sum_partials(const float*, int, const Region<float>&, const Context&);
template void sum_partials(const double*, int, const Region<double>&, const Context&);

}  // namespace kstgp::gpu
