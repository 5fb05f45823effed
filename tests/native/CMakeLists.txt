# The CPU kernels without Python or XLA, for an emulator or a sanitizer.
cmake_minimum_required(VERSION 3.25)
project(jaxq_check LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(root "${PROJECT_SOURCE_DIR}/../..")
find_package(Threads REQUIRED)
execute_process(
  COMMAND python3 "${root}/cmake/write_dictionary.py" "${root}/jaxq/_src/formats/dictionary.py"
    "${PROJECT_BINARY_DIR}/sub1_dictionary.inc"
  COMMAND_ERROR_IS_FATAL ANY)
include_directories("${PROJECT_BINARY_DIR}")

add_subdirectory("${root}/cc/cpu" cpu)
add_executable(check check.cc)
target_link_libraries(check PRIVATE jaxq_cpu Threads::Threads)
