#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "turnout/tensor.h"

namespace turnout {

enum class Format : std::uint8_t { dense, mxfp4, fp8, nvfp4, int4, int4_zeros };

struct WeightData;

/// One [rows, columns] matrix per expert, borrowed as the checkpoint stores it: nothing is copied, so the
/// memory must outlive the Weight. Kernels read the bytes afresh on every run.
///
/// Below, E is experts, N rows and K columns. The last dimension of a packed tensor or of its scales must
/// have stride 1; every other stride is honoured. In 4-bit formats the even column is the low nibble.
class Weight {
 public:
  /// `values`: bf16, fp16 or fp32 [E, N, K], with any strides.
  static Weight dense(const TensorView& values);

  /// `blocks`: uint8 [E, N, K/32, 16] or [E, N, K/2]. `scales`: uint8 or e8m0 [E, N, K/32].
  static Weight mxfp4(const TensorView& blocks, const TensorView& scales);

  /// `values`: e4m3 or e4m3fnuz [E, N, K]. `scales`: fp32, bf16, fp16 or e8m0
  /// [E, ceil(N / block_rows), ceil(K / block_columns)]. `block_columns` is a multiple of 32.
  static Weight fp8(const TensorView& values, const TensorView& scales, std::int64_t block_rows = 128,
                    std::int64_t block_columns = 128);

  /// `blocks`: uint8 [E, N, K/2]. `scales`: e4m3 [E, N, K/16]. `global_scale`: fp32 [E], or [E, 2] for the
  /// first and the second half of the rows. Both scales multiply.
  static Weight nvfp4(const TensorView& blocks, const TensorView& scales, const TensorView& global_scale);

  /// `packed`: int32 [E, N, K/8], value j in bits 4j to 4j+3, stored as q + 8. `scales`: fp32, bf16 or fp16
  /// [E, N, K/group], the group a multiple of 32. With `zeros`, uint8 in the shape of `scales`, a group's
  /// zero point replaces the 8, and the format is `int4_zeros`. Only a zero point's low four bits are read.
  static Weight int4(const TensorView& packed, const TensorView& scales,
                     const std::optional<TensorView>& zeros = {});

  [[nodiscard]] Format format() const;
  [[nodiscard]] Device device() const;
  [[nodiscard]] std::int64_t experts() const;
  [[nodiscard]] std::int64_t rows() const;
  [[nodiscard]] std::int64_t columns() const;

 private:
  friend struct Access;
  Weight(const WeightData& data, std::vector<TensorView> tensors);
  std::shared_ptr<const WeightData> data_;
  std::vector<TensorView> tensors_;
};

}  // namespace turnout
