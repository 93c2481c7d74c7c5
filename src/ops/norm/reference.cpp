#include <cmath>

#include "base/calls/norm.h"
#include "formats/codes.h"

namespace turnout::reference {

void rms_norm(const NormCall& call, int token, double* out) {
  double squares = 0;
  for (int i = 0; i < call.columns; ++i) {
    out[i] = 0;
    for (const TokenRows& rows : {call.residual, call.pending, call.x})
      if (rows.data != nullptr) out[i] += load_float(rows.row(token), call.dtype, i);
    squares += out[i] * out[i];
  }
  const double factor = 1 / std::sqrt(squares / call.columns + call.epsilon);
  for (int i = 0; i < call.columns; ++i) out[i] *= factor * load_float(call.weight, call.dtype, i);
}

}  // namespace turnout::reference
