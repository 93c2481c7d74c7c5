// RMSNorm.
#include <cmath>

#include "base/calls/norm.h"
#include "cpu/threads/team.h"
#include "formats/codes.h"

namespace turnout::cpu {

void rms_norm(const NormCall& call) {
  parallel_rows(call.tokens, call.columns, [&](int token) {
    const auto summed = [&](int i) {
      const float x = load_float(call.x.row(token), call.dtype, i);
      if (call.residual.data == nullptr) return x;
      return rounded_to(call.dtype, x + load_float(call.residual.row(token), call.dtype, i));
    };
    double squares = 0;
    for (int i = 0; i < call.columns; ++i) squares += double{summed(i)} * summed(i);
    const auto factor = static_cast<float>(1 / std::sqrt(squares / call.columns + call.epsilon));
    for (int i = 0; i < call.columns; ++i) {
      const float sum = summed(i);
      if (call.summed.data != nullptr) call.summed.row(token)[i] = half_code(sum, call.dtype);
      call.out.row(token)[i] = half_code(sum * factor * load_float(call.weight, call.dtype, i), call.dtype);
    }
  });
}

}  // namespace turnout::cpu
