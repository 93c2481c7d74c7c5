// What the host must know of each format's decoder to plan for the Hopper kernels.
#pragma once

#include "formats/traits.h"

namespace turnout::gpu::sm90 {

struct DecoderFacts {
  /// As in `DecoderTraits`.
  int staged_scale_bytes;
  /// Prefill promotes all of a tile's slots at once, from a second set of accumulators.
  bool promoted;
  bool takes_fp8_inputs;
};

constexpr DecoderFacts decoder_facts(Format format) {
  switch (format) {
    case Format::dense:
    case Format::int4:
    case Format::int4_zeros:
      return {0, false, false};
    case Format::mxfp4:
      return {4, false, true};
    case Format::fp8:
      return {0, true, true};
    case Format::nvfp4:
      return {8, false, false};
  }
  return {};
}

}  // namespace turnout::gpu::sm90
