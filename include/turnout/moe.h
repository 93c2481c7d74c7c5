#pragma once

#include <cstdint>
#include <string>

#include "turnout/experts.h"
#include "turnout/plan.h"
#include "turnout/route.h"
#include "turnout/tensor.h"

namespace turnout {

struct MoeOptions {
  /// The gate scales the expert's input instead of its output.
  bool gate_input = false;
  /// A token's bits do not depend on the rest of its batch.
  bool batch_invariant = false;
  /// Forces the kernel of this name; one that does not apply is refused. Empty: the plan chooses.
  std::string kernel;
};

/// The plan serves `moe` and `moe_from_logits`.
Plan explain(const Experts& experts, std::int64_t tokens, int top_k, DType dtype = DType::bf16,
             const MoeOptions& options = {});

/// out[t] = sum over j of gates[t, j] * expert(ids[t, j], x[t]). An id out of range adds nothing.
///
/// `x`, `out`: bf16 or fp16 [tokens, hidden], rows contiguous and 16-byte aligned; `out` may be `x`.
/// `ids`: int32 or int64 [tokens, top_k]. `gates`: fp32, bf16 or fp16 [tokens, top_k].
/// `workspace`: uint8 [at least `Plan::workspace_bytes`], 16-byte aligned, holding anything.
/// On a GPU this only launches work on `stream`, so it can be captured in a graph.
void moe(const TensorView& x, const Experts& experts, const TensorView& ids, const TensorView& gates,
         const TensorView& out, const TensorView& workspace, const MoeOptions& options = {},
         Stream stream = nullptr);

/// `route`, then `moe`, in as few launches as the plan can.
void moe_from_logits(const TensorView& x, const Experts& experts, const TensorView& logits, int top_k,
                     const TensorView& out, const TensorView& workspace,
                     const RouteOptions& route_options = {}, const MoeOptions& options = {},
                     Stream stream = nullptr);

}  // namespace turnout
