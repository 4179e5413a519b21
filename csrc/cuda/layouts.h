// Each layout and pass has one launcher, and `evaluate` picks among them.
#pragma once

#include "driver.h"

namespace kstgp::gpu {

// With `neurons`, these two also run that pass of the solve.
void summed_forward(const EvaluateArgs& args, const SolveArgs* neurons, Storage storage,
                    const Context& context);
void summed_backward(const EvaluateArgs& args, const SolveArgs* neurons, Storage storage,
                     const Context& context);
void channels(const EvaluateArgs& args, Storage storage, bool backward, const Context& context);

}  // namespace kstgp::gpu
