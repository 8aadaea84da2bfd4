// Changes to one field of a structured file, which leave its framing whole and so reach the code behind the parser.
#pragma once

#include <random>
#include <string>

namespace kiln::fuzz {

/// Changes protobuf, JSON or CBOR by one field, and anything else as libFuzzer would.
void mutate(std::string& bytes, std::minstd_rand& random);

}  // namespace kiln::fuzz
