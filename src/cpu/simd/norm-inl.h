// RMSNorm of one token, in two passes over tiles on the stack. Part of kernels-inl.h.

constexpr int norm_tile_columns = 512;
using NormTile = std::array<float, norm_tile_columns>;

/// Some columns of x, or of its sum with the residual stream.
template <DType Type>
TURNOUT_INLINE void read_norm_input(const NormCall& call, int token, int first, int count, NormTile& values) {
  const bool has_residual = call.residual.data != nullptr;
  row_to_float<Type>(as<uint8_t>((has_residual ? call.residual : call.x).row(token) + first), count, 1,
                     values.data());
  for (const TokenRows& rows : {call.pending, call.x}) {
    if (!has_residual || rows.data == nullptr) continue;
    alignas(cache_line) NormTile addend;
    row_to_float<Type>(as<uint8_t>(rows.row(token) + first), count, 1, addend.data());
    for (int i = 0; i < count; i += lanes) store(&values[i], load(&values[i]) + load(&addend[i]));
  }
}

template <DType Type>
void rms_norm_row_of(const NormCall& call, int token) {
  alignas(cache_line) NormTile values;
  // In double, since the square of a bf16 may overflow fp32. Their number does not follow the vector's width,
  // so every instruction set gives the same bits.
  std::array<double, block_columns> squares{};
  for (int first = 0; first < call.columns; first += norm_tile_columns) {
    const int count = std::min(norm_tile_columns, call.columns - first);
    read_norm_input<Type>(call, token, first, count, values);
    for (int block = 0; block < count; block += block_columns) {
#pragma omp simd
      for (int i = 0; i < block_columns; ++i) squares[i] += double{values[block + i]} * values[block + i];
    }
  }
  double total = 0;
  for (const double part : squares) total += part;
  const auto factor = static_cast<float>(1 / std::sqrt(total / call.columns + call.epsilon));

  // Only this pass writes, each tile after it is read, so an output may be an input.
  alignas(cache_line) NormTile weights;
  for (int first = 0; first < call.columns; first += norm_tile_columns) {
    const int count = std::min(norm_tile_columns, call.columns - first);
    read_norm_input<Type>(call, token, first, count, values);
    if (call.summed.data != nullptr) {
      row_from_float<Type>(values.data(), {Type, count},
                           reinterpret_cast<uint8_t*>(call.summed.row(token) + first));
    }
    row_to_float<Type>(as<uint8_t>(call.weight + first), count, 1, weights.data());
    for (int i = 0; i < count; i += lanes) store(&values[i], load(&values[i]) * factor * load(&weights[i]));
    row_from_float<Type>(values.data(), {Type, count},
                         reinterpret_cast<uint8_t*>(call.out.row(token) + first));
  }
}

inline void rms_norm_row(const NormCall& call, int token) {
  if (call.dtype == DType::bf16) return rms_norm_row_of<DType::bf16>(call, token);
  rms_norm_row_of<DType::fp16>(call, token);
}
