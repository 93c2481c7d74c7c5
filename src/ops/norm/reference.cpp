#include <cmath>

#include "base/calls/norm.h"
#include "formats/codes.h"

namespace turnout::reference {

void rms_norm(const NormCall& call, int token, double* out) {
  double squares = 0;
  for (int i = 0; i < call.columns; ++i) {
    float value = load_float(call.x.row(token), call.dtype, i);
    if (call.residual.data != nullptr)
      value = rounded_to(call.dtype, value + load_float(call.residual.row(token), call.dtype, i));
    out[i] = value;
    squares += out[i] * out[i];
  }
  const double factor = 1 / std::sqrt(squares / call.columns + call.epsilon);
  for (int i = 0; i < call.columns; ++i) out[i] *= factor * load_float(call.weight, call.dtype, i);
}

}  // namespace turnout::reference
