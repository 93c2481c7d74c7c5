// What the Python binding calls. Turnout's own layers use it, and it is not part of the public API.
#pragma once

#include "ops/access.h"
#include "turnout/cache.h"

namespace turnout {

struct AbsorbedMlaInputs {
  /// [tokens, heads, nope] and [tokens, heads, rope].
  const TensorView& q_nope;
  const TensorView& q_rope;
  /// As for `rope_write_mla`.
  const TensorView& latent;
  const TensorView& rope;
  const TensorView& cache;
  const TensorView& slots;
  Rope rotation;
  RopeWriteMlaOptions options;
  /// [heads, nope, latent] and [heads, value, latent], ready as under `linear`'s `weight_ready`.
  const TensorView& key_up;
  const TensorView& value_up;
  PagedBatch batch;
  float scale;
};

/// `rope_write_mla`, the product with `key_up`, `mla` and the product with `value_up`, into `out` [tokens,
/// heads, value]. Returns false, and has done nothing, where those calls are to be made one by one.
bool try_absorbed_mla(const AbsorbedMlaInputs& inputs, const TensorView& out,
                      const WorkspaceSource& workspace, Stream stream);

}  // namespace turnout
