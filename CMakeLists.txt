cmake_minimum_required(VERSION 3.30...4.5)
project(jaxq LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

include(cmake/options.cmake)

find_package(Python 3.11 REQUIRED
  COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0], end='')"
  OUTPUT_VARIABLE jaxlib_dir COMMAND_ERROR_IS_FATAL ANY)
file(TO_CMAKE_PATH "${jaxlib_dir}" jaxlib_dir)

set(dictionary "${PROJECT_SOURCE_DIR}/jaxq/_src/formats/dictionary.py")
set(generated "${PROJECT_BINARY_DIR}/generated")
file(MAKE_DIRECTORY "${generated}")
add_custom_command(OUTPUT "${generated}/sub1_dictionary.inc"
  COMMAND Python::Interpreter "${PROJECT_SOURCE_DIR}/cmake/write_dictionary.py" "${dictionary}"
    "${generated}/sub1_dictionary.inc"
  DEPENDS cmake/write_dictionary.py "${dictionary}" VERBATIM)
add_custom_target(sub1_dictionary DEPENDS "${generated}/sub1_dictionary.inc")

include_directories(cc "${generated}")
include_directories(SYSTEM "${jaxlib_dir}/include")

add_library(jaxq_shared OBJECT cc/ffi/cached.cc cc/ffi/fused.cc cc/ffi/validate.cc
  cc/cuda/plan.cc cc/cuda/decode/plan.cc cc/cuda/gemm/cost.cc cc/cuda/gemm/plan.cc)

# The Python module jaxq._<backend>, around the kernels in cc/<backend>.
function(add_backend backend)
  add_subdirectory(cc/${backend})
  add_dependencies(jaxq_${backend} sub1_dictionary)
  nanobind_add_module(_${backend} STABLE_ABI NOMINSIZE NB_DOMAIN jaxq cc/ffi/${backend}_module.cc)
  target_link_libraries(_${backend} PRIVATE jaxq_shared jaxq_${backend})
  install(TARGETS _${backend} LIBRARY DESTINATION jaxq)
endfunction()

add_backend(cpu)

if(JAXQ_CUDA)
  include(cmake/cuda.cmake)
  add_backend(cuda)
  target_sources(_cuda PRIVATE cc/ffi/attention.cc cc/ffi/experts.cc)
  target_include_directories(_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_definitions(_cuda PRIVATE JAXQ_ARCHITECTURES="${architecture_names}")
  # Keeps this copy of the CUDA runtime apart from the one that JAX loads.
  target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)
endif()
