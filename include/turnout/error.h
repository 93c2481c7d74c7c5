#pragma once

#include <stdexcept>
#include <string>

namespace turnout {

/// The one exception the library throws. Its message names the argument, what came and what was expected.
class Error : public std::runtime_error {
 public:
  enum class Kind {
    value,   ///< a wrong shape, device or option (Python: ValueError)
    type,    ///< a wrong dtype (Python: TypeError)
    device,  ///< the GPU runtime failed (Python: RuntimeError)
  };

  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  [[nodiscard]] Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

}  // namespace turnout
