#pragma once

#include <stdexcept>

namespace kiln {

/// Every failure that the library reports.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A failure caused by a model, a setting or an input, rather than by the machine.
class ValueError : public Error {
 public:
  using Error::Error;
};

}  // namespace kiln
