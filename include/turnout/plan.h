#pragma once

#include <cstddef>
#include <string>

namespace turnout {

/// What a call will run, and why.
struct Plan {
  std::string kernel;
  /// Serves the call with these options, for this many tokens or fewer.
  std::size_t workspace_bytes = 0;
  /// For people: the launches, the workspace layout, and why each other kernel was passed over.
  std::string description;
};

}  // namespace turnout
