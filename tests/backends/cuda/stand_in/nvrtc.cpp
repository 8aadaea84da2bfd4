// An NVRTC whose cubins hold only its major version. A test copies it, into a folder named for what it should
// claim: in "12.4-80-90/lib64" it is version 12.4, for sm_80 and sm_90.
#include <dlfcn.h>

#include <algorithm>
#include <filesystem>
#include <sstream>
#include <vector>

namespace {

std::vector<int> claims() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&claims), &self);
  std::istringstream name(std::filesystem::path(self.dli_fname).parent_path().parent_path().filename());
  std::vector<int> numbers;
  for (int number = 0; name >> number; name.ignore()) numbers.push_back(number);
  return numbers;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
int nvrtcVersion(int* major, int* minor) { return *major = claims()[0], *minor = claims()[1], 0; }
int nvrtcGetNumSupportedArchs(int* count) { return *count = static_cast<int>(claims().size()) - 2, 0; }
int nvrtcGetSupportedArchs(int* targets) {
  const std::vector<int> numbers = claims();
  std::copy(numbers.begin() + 2, numbers.end(), targets);
  return 0;
}
int nvrtcCreateProgram() { return 0; }
int nvrtcDestroyProgram() { return 0; }
int nvrtcCompileProgram() { return 0; }
int nvrtcGetProgramLogSize() { return 0; }
int nvrtcGetProgramLog() { return 0; }
int nvrtcGetCUBINSize(void*, std::size_t* size) { return *size = 1, 0; }
int nvrtcGetCUBIN(void*, char* cubin) { return *cubin = static_cast<char>(claims()[0]), 0; }
}
// NOLINTEND(readability-identifier-naming)
