// Runs math/solve.h over a layer, one neuron per thread.
#include "point_counts.cuh"
#include "solve_neuron.cuh"

namespace kstgp::gpu {
namespace {

// This is a thread's array in the workspace, interleaved with its neighbours'. Neurons that do not
// fit in registers live here. In local memory, the driver would reserve a 64 x 64 matrix for every
// thread that the GPU can hold, which is gigabytes.
template <class T, int>
struct Interleaved {
  T* data;
  KSTGP_INLINE T& operator[](int index) const { return data[index * kThreads]; }
};

// A thread holds the matrix, the values, and the centres and weights of the curve and its gradient.
constexpr int elements_per_thread(int points) { return points * (points + 5); }

template <class T>
struct SolveJob {
  SolveArgs args;
  int width;  // A tile is `width` outputs by kThreads / width inputs.
  Index output_tiles, tiles;
  T* workspace;  // [blocks, elements_per_thread, kThreads]
};

// Computes weights = (K + noise I)^-1 (gain control_y - line), where K[j, l] is k(control_x[j] -
// control_x[l]), and writes each neuron's curve. With Backward, it repeats the solve and turns the
// curve's gradient into the parameters'. Each thread handles one neuron at a time. SolveArgs in
// ../args.h has the arrays' shapes.
template <class Count, bool Backward>
KSTGP_KERNEL(2)
solve_kernel(SolveJob<typename Count::T> job) {
  using T = typename Count::T;
  using Own = std::conditional_t<Count::kFixed, Neuron<T, Count::kCapacity, true>,
                                 Neuron<T, Count::kCapacity, false, Interleaved>>;
  const SolveArgs& args = job.args;
  Own neuron{};
  typename Own::Fields grad;
  neuron.runtime_points = args.points;
  if constexpr (!Count::kFixed) {
    const int vector = args.points * kThreads;
    T* own = job.workspace + Index(blockIdx.x) * elements_per_thread(args.points) * kThreads +
             threadIdx.x;
    neuron.value = {own};
    neuron.curve.centre = {own + vector};
    neuron.curve.weight = {own + 2 * vector};
    grad.centre = {own + 3 * vector};
    grad.weight = {own + 4 * vector};
    neuron.matrix = {own + 5 * vector};
  }
  const int height = kThreads / job.width, level = threadIdx.x / job.width;
  if (level >= height) return;
  KSTGP_GPU_ROLLED for (Index tile = blockIdx.x; tile < job.tiles; tile += gridDim.x) {
    const Index output = tile % job.output_tiles * job.width + threadIdx.x % job.width;
    const Index input = tile / job.output_tiles * height + level;
    if (output < args.outputs && input < args.inputs) {
      solve_neuron<Backward>(args, input, output, neuron, grad);
    }
  }
}

template <class Count>
void run(const SolveArgs& args, bool backward, const Context& context) {
  using T = typename Count::T;
  // The curves run along outputs and the parameters along inputs. A tile of 8 x 16 neurons uses
  // whole sectors of both.
  const int width = smaller(args.outputs, std::max<Index>(8, kThreads / args.inputs));
  const Index output_tiles = ceil_div(args.outputs, width);
  SolveJob<T> job{args, width, output_tiles, output_tiles * ceil_div(args.inputs, kThreads / width),
                  nullptr};
  Index blocks = smaller(job.tiles, Index(context.multiprocessors) * kBlocksPerMultiprocessor);
  if (!Count::kFixed) {
    const Index each = Index(elements_per_thread(args.points)) * kThreads;
    blocks = std::clamp<Index>(context.workspace_limit / (each * Index(sizeof(T))), 1, blocks);
    job.workspace = allocate<T>(blocks * each, context);
  }
  launch(backward ? solve_kernel<Count, true> : solve_kernel<Count, false>,
         backward ? "solve_backward" : "solve", blocks, job, context);
}

}  // namespace

void solve(const SolveArgs& args, bool backward, const Context& context) {
  if (args.outputs == 0 || args.inputs == 0) return;
  for_point_count(args.dtype, args.points,
                  [&](auto count) { run<decltype(count)>(args, backward, context); });
}

}  // namespace kstgp::gpu
