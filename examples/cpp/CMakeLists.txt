# A project of its own: cmake -S examples/cpp -B build/example -DCMAKE_PREFIX_PATH=<where Tensorkiln is installed>
cmake_minimum_required(VERSION 3.16)
project(classify LANGUAGES CXX)

find_package(tensorkiln REQUIRED)
add_executable(classify classify.cpp)
target_link_libraries(classify PRIVATE tensorkiln::kiln)
