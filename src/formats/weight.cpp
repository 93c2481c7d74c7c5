#include "turnout/weight.h"

#include <algorithm>
#include <utility>

#include "base/checks.h"

namespace turnout {
namespace {

/// Starts a weight from the tensor `name` that holds its values, whose rank is already checked.
WeightData make_weight(const char* function, const char* name, Format format, const TensorView& values,
                       int64_t columns) {
  const int column_multiple = traits_of(format).column_multiple;
  if (values.shape[0] > max_experts || values.shape[1] > int64_t{2} * max_channels ||
      columns > max_channels) {
    fail(function, name, " holds ", values.shape[0], " experts of ", values.shape[1], " x ", columns,
         "; expected at most ", max_experts, " of ", 2 * max_channels, " x ", max_channels, '.');
  }
  if (columns % column_multiple != 0) {
    fail(function, name, " holds rows of ", columns, " values; expected a multiple of ", column_multiple,
         '.');
  }
  WeightData data;
  data.format = format;
  data.device = values.device;
  data.experts = static_cast<int>(values.shape[0]);
  data.rows = static_cast<int>(values.shape[1]);
  data.columns = static_cast<int>(columns);
  data.values = Argument(function, name, values).byte_rows();
  return data;
}

/// Only a format whose traits leave the block's size open passes one.
void add_scales(WeightData& data, const Argument& scales, const char* beside, int64_t block_rows = 1,
                int64_t block_columns = 0) {
  if (block_columns == 0) block_columns = traits_of(data.format).block_columns;
  scales
      .shape({data.experts, ceil_div(int64_t{data.rows}, block_rows),
              ceil_div(int64_t{data.columns}, block_columns)})
      .on(data.device, beside)
      .contiguous_rows();
  data.scales = scales.byte_rows();
  data.block_rows = static_cast<int>(block_rows);
  data.block_columns = static_cast<int>(block_columns);
}

}  // namespace

Weight::Weight(const WeightData& data, std::vector<TensorView> tensors)
    : data_(std::make_shared<const WeightData>(data)), tensors_(std::move(tensors)) {}

Weight Weight::dense(const TensorView& values) {
  constexpr const char* function = "Weight.dense";
  Argument(function, "values", values).floating().shape({"experts", "rows", "columns"});
  WeightData data = make_weight(function, "values", Format::dense, values, values.shape[2]);
  data.column_stride = values.strides[2];
  return {data, {values}};
}

Weight Weight::mxfp4(const TensorView& blocks, const TensorView& scales) {
  constexpr const char* function = "Weight.mxfp4";
  const Argument packed(function, "blocks", blocks);
  packed.dtype({DType::uint8});
  int64_t row_bytes = blocks.shape[2];
  if (blocks.rank == 4) {
    packed.shape({"experts", "rows", "columns / 32", 16});
    if (!packed.empty() && blocks.shape[2] > 1 && blocks.strides[2] != 16) {
      fail(function, "blocks has strides ", list_of(blocks.strides),
           "; expected the last two to be 16 and 1.");
    }
    row_bytes *= 16;
  } else {
    packed.shape({"experts", "rows", "columns / 2"}, "[experts, rows, columns / 32, 16] will do too.");
  }
  packed.contiguous_rows();
  WeightData data = make_weight(function, "blocks", Format::mxfp4, blocks, 2 * row_bytes);
  add_scales(data, Argument(function, "scales", scales).dtype({DType::uint8, DType::e8m0}), "blocks");
  data.scales.dtype = DType::e8m0;
  return {data, {blocks, scales}};
}

Weight Weight::fp8(const TensorView& values, const TensorView& scales, int64_t block_rows,
                   int64_t block_columns) {
  constexpr const char* function = "Weight.fp8";
  Argument(function, "values", values)
      .dtype({DType::e4m3, DType::e4m3fnuz})
      .shape({"experts", "rows", "columns"})
      .contiguous_rows();
  WeightData data = make_weight(function, "values", Format::fp8, values, values.shape[2]);
  if (block_rows < 1 || block_columns < 1 || block_columns % 32 != 0) {
    fail(function, "block is (", block_rows, ", ", block_columns,
         "); expected at least 1 row, and a multiple of 32 columns.");
  }
  add_scales(data,
             Argument(function, "scales", scales).dtype({DType::fp32, DType::bf16, DType::fp16, DType::e8m0}),
             "values", std::min<int64_t>(block_rows, 2 * max_channels),
             std::min<int64_t>(block_columns, max_channels));
  return {data, {values, scales}};
}

Weight Weight::nvfp4(const TensorView& blocks, const TensorView& scales, const TensorView& global_scale) {
  constexpr const char* function = "Weight.nvfp4";
  Argument(function, "blocks", blocks)
      .dtype({DType::uint8})
      .shape({"experts", "rows", "columns / 2"})
      .contiguous_rows();
  WeightData data = make_weight(function, "blocks", Format::nvfp4, blocks, 2 * blocks.shape[2]);
  add_scales(data, Argument(function, "scales", scales).dtype({DType::e4m3}), "blocks");
  const Argument global(function, "global_scale", global_scale);
  global.dtype({DType::fp32}).on(data.device, "blocks");
  if (global_scale.rank == 2) {
    data.global_scale = global.shape({data.experts, 2}).array();
  } else {
    data.global_scale = global.shape({data.experts}, "[experts, 2], for gate and up, will do too.").array();
    data.global_scale.column_stride = 0;
  }
  return {data, {blocks, scales, global_scale}};
}

Weight Weight::int4(const TensorView& packed, const TensorView& scales,
                    const std::optional<TensorView>& zeros) {
  constexpr const char* function = "Weight.int4";
  Argument(function, "packed", packed)
      .dtype({DType::int32})
      .shape({"experts", "rows", "columns / 8"})
      .contiguous_rows();
  WeightData data =
      make_weight(function, "packed", zeros ? Format::int4_zeros : Format::int4, packed, 8 * packed.shape[2]);
  const Argument grouped(function, "scales", scales);
  grouped.floating().shape({data.experts, data.rows, "columns / group"});
  const int64_t groups = scales.shape[2];
  if (data.columns > 0 && (groups == 0 || data.columns % (32 * groups) != 0)) {
    fail(function, "scales has ", groups, " groups for ", data.columns,
         " columns; expected equal groups of a multiple of 32 columns.");
  }
  add_scales(data, grouped, "packed", 1, data.columns > 0 ? data.columns / groups : 32);
  if (!zeros) return {data, {packed, scales}};
  data.zeros = Argument(function, "zeros", *zeros)
                   .dtype({DType::uint8})
                   .shape({data.experts, data.rows, groups})
                   .on(data.device, "packed")
                   .contiguous_rows()
                   .byte_rows();
  return {data, {packed, scales, *zeros}};
}

Format Weight::format() const { return data_->format; }
Device Weight::device() const { return data_->device; }
int64_t Weight::experts() const { return data_->experts; }
int64_t Weight::rows() const { return data_->rows; }
int64_t Weight::columns() const { return data_->columns; }

}  // namespace turnout
